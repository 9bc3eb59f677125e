"""Train a small diffusers UNet2DModel to predict the noise added to images."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch.utils.data import DataLoader

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500
torch.set_num_threads(1)
torch.manual_seed(0)

images = F.interpolate(torch.rand(512, 3, 4, 4) * 2 - 1, size=16, mode="bilinear")
loader = DataLoader(images, batch_size=4, shuffle=True)

model = UNet2DModel(
    sample_size=16,
    in_channels=3,
    out_channels=3,
    layers_per_block=1,
    block_out_channels=(8, 16),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
noise_scheduler = DDPMScheduler(num_train_timesteps=1000)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
lr_scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=10, num_training_steps=steps)

ends = []
while len(ends) < steps:
    for clean in loader:
        noise = torch.randn_like(clean)
        timesteps = torch.randint(noise_scheduler.config.num_train_timesteps, (len(clean),))
        noisy = noise_scheduler.add_noise(clean, noise, timesteps)
        loss = F.mse_loss(model(noisy, timesteps).sample, noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        lr_scheduler.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
        if len(ends) == steps:
            break

print("loss", loss.item())
print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
