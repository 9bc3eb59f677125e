import copy
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12


def mlp(a, h, b):
    return nn.Sequential(
        nn.Linear(a, h), nn.LeakyReLU(0.2), nn.Linear(h, h), nn.LeakyReLU(0.2), nn.Linear(h, b)
    )


class Shadow:
    def __init__(self, model, decay=0.999):
        self.model, self.decay = copy.deepcopy(model).requires_grad_(False), decay

    @torch.no_grad()
    def update(self, source):
        for mine, theirs in zip(self.model.parameters(), source.parameters(), strict=False):
            for i in range(mine.shape[0]):
                mine[i] = self.decay * mine[i] + (1 - self.decay) * theirs[i]


G, D = mlp(32, 256, 128), mlp(128, 384, 1)
shadow = Shadow(G)
opt_g, opt_d = torch.optim.Adam(G.parameters(), 1e-4), torch.optim.Adam(D.parameters(), 1e-4)
data = torch.randn(8192, 128)
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    real = data[torch.randint(8192, (256,))]
    fake = G(torch.randn(256, 32))
    opt_d.zero_grad()
    (F.relu(1 - D(real)).mean() + F.relu(1 + D(fake.detach())).mean()).backward()
    opt_d.step()
    opt_g.zero_grad()
    (-D(fake).mean()).backward()
    opt_g.step()
    shadow.update(G)
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
