import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

G = nn.Sequential(
    nn.ConvTranspose2d(64, 128, 4),
    nn.BatchNorm2d(128),
    nn.ReLU(),
    nn.ConvTranspose2d(128, 64, 4, 2, 1),
    nn.BatchNorm2d(64),
    nn.ReLU(),
    nn.ConvTranspose2d(64, 3, 4, 2, 1),
    nn.Tanh(),
)
D = nn.Sequential(
    nn.Conv2d(3, 64, 4, 2, 1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(64, 128, 4, 2, 1),
    nn.BatchNorm2d(128),
    nn.LeakyReLU(0.2),
    nn.Conv2d(128, 1, 4),
    nn.Flatten(0),
)
opt_g = torch.optim.Adam(G.parameters(), 2e-4, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(D.parameters(), 2e-4, betas=(0.5, 0.999))
data = torch.rand(2048, 3, 16, 16) * 2 - 1
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    real = data[torch.randint(2048, (48,))]
    fake = G(torch.randn(48, 64, 1, 1))
    D.requires_grad_(True)
    opt_d.zero_grad()
    (F.softplus(-D(real)).mean() + F.softplus(D(fake.detach())).mean()).backward()
    opt_d.step()
    D.requires_grad_(False)
    opt_g.zero_grad()
    F.softplus(-D(fake)).mean().backward()
    opt_g.step()
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
