"""Train a tiny timm ResNet with Mixup, a cosine schedule and a moving average of the weights."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch.utils.data import DataLoader, TensorDataset

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 600
torch.set_num_threads(1)
torch.manual_seed(0)
np.random.seed(0)

labels = torch.randint(10, (1024,))
images = torch.randn(10, 3, 32, 32)[labels] + torch.randn(1024, 3, 32, 32)
loader = DataLoader(TensorDataset(images, labels), batch_size=16, shuffle=True, drop_last=True)

model = timm.create_model("resnet18", pretrained=False, num_classes=10, channels=(8, 16, 32, 64))
ema = ModelEmaV3(model, decay=0.99)
optimizer = create_optimizer_v2(model, opt="adamw", lr=1e-3, weight_decay=0.05)
scheduler = CosineLRScheduler(optimizer, t_initial=steps, warmup_t=5, warmup_lr_init=1e-5, t_in_epochs=False)
mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=10)
criterion = SoftTargetCrossEntropy()

ends = []
model.train()
while len(ends) < steps:
    for x, y in loader:
        x, y = mixup(x, y)
        loss = criterion(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ema.update(model)
        scheduler.step_update(len(ends) + 1)
        ends.append(time.perf_counter())
        if len(ends) == steps:
            break

print("loss", loss.item())
print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
