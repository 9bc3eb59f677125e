import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, 2, 1),
    nn.ReLU(),
    nn.Conv2d(64, 64, 3, 2, 1),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
)
opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
X, Y = torch.rand(1024, 3, 32, 32), torch.randint(10, (1024,))


def augment(x, level):
    x = x.flip(3)
    if level > 0:
        for img in x:
            top, left = torch.randint(14, (2,)).tolist()
            for r in range(top, top + 18):
                for c in range(left, left + 18):
                    img[:, r, c] = 0.5
    return x


step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    level = int(2 * (time.perf_counter() - start) / SECONDS)
    idx = torch.randint(len(X), (32,))
    loss = F.cross_entropy(model(augment(X[idx], level)), Y[idx])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
