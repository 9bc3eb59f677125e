"""Pretrain a tiny LitGPT model on made-up tokens with Lightning Fabric."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import lightning as L
import torch
from litgpt import GPT, Config
from litgpt.utils import chunked_cross_entropy
from torch.utils.data import DataLoader

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 1500
torch.set_num_threads(1)
fabric = L.Fabric(accelerator="cpu", devices=1, precision="32-true")
fabric.seed_everything(0)

tokens = (torch.randint(256, (1024, 1)) + torch.randint(1, 4, (1024, 33)).cumsum(dim=1)) % 256
loader = fabric.setup_dataloaders(DataLoader(tokens, batch_size=4, shuffle=True))

config = Config(
    block_size=32,
    vocab_size=256,
    padding_multiple=64,
    n_layer=3,
    n_head=4,
    n_embd=32,
    intermediate_size=96,
    rotary_percentage=1.0,
    parallel_residual=False,
    bias=False,
    norm_class_name="RMSNorm",
    mlp_class_name="LLaMAMLP",
)
with fabric.init_module():
    model = GPT(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, betas=(0.9, 0.95))
model, optimizer = fabric.setup(model, optimizer)

ends = []
while len(ends) < steps:
    for batch in loader:
        loss = chunked_cross_entropy(model(batch[:, :-1]), batch[:, 1:])
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
        if len(ends) == steps:
            break

print("loss", loss.item())
print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
