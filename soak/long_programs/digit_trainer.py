import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

model = nn.Sequential(
    nn.Linear(256, 384), nn.LayerNorm(384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 10)
)
opt = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
X = torch.randn(17000, 256)
Y = X[:, :10].argmax(1)


@torch.no_grad()
def score():
    model.eval()
    hits = 0
    for x, y in zip(X[16200:], Y[16200:], strict=False):
        hits += int(model(x[None]).argmax() == y)
    model.train()
    return hits / 800


best = 0.0
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    idx = torch.randint(16200, (192,))
    loss = F.cross_entropy(model(X[idx]), Y[idx])
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 0:
        best = max(best, score())
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
