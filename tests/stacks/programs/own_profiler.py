"""A program that uses torch.profiler itself."""

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(512, 512), nn.ReLU())))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
options = {"profile_memory": True, "record_shapes": True, "with_stack": True}
with torch.profiler.profile(
    activities=[torch.profiler.ProfilerActivity.CPU], schedule=schedule, **options
) as own:
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.randn(256, 512)).square().mean().backward()
        optimizer.step()
        own.step()
print(sorted((row.key, row.count, row.cpu_memory_usage) for row in own.key_averages() if "aten::" in row.key))
