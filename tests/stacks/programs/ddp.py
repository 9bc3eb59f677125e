"""Data-parallel training, for torchrun."""

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
torch.manual_seed(distributed.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(256, 64)).square().mean().backward()
    optimizer.step()
if distributed.get_rank() == 0:
    print([parameter.sum().item() for parameter in model.parameters()])
distributed.barrier()
distributed.destroy_process_group()
