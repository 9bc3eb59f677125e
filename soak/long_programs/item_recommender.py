import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.EmbeddingBag(120000, 64)
        self.tower = nn.Sequential(
            nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1)
        )

    def forward(self, history):
        return self.tower(self.items(history)).squeeze(1)


model = Recommender()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
ACCUM = 4
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    history = torch.randint(120000, (192, 12))
    clicked = (history[:, 0] % 2).float()
    loss = F.binary_cross_entropy_with_logits(model(history), clicked) / ACCUM
    loss.backward()
    if step % ACCUM == 0:
        opt.step()
        opt.zero_grad()
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
