import sys
import time

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12


class Groups:
    def __init__(self, k):
        self.k, self.centers = k, None

    def fit_predict(self, z):
        if self.centers is None:
            self.centers = z[: self.k].copy()
        for _ in range(4):
            labels = np.linalg.norm(z[:, None, :] - self.centers[None], axis=2).argmin(1)
            for c in np.unique(labels):
                self.centers[c] = z[labels == c].mean(0)
        return labels


encoder = nn.Sequential(nn.Linear(100, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 64))
head = nn.Linear(64, 64)
opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.01, momentum=0.9)
X = torch.randn(2048, 100)
groups = Groups(64)
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    if step % 10 == 1:
        with torch.no_grad():
            z = F.normalize(encoder(X)).numpy()
        labels = torch.from_numpy(groups.fit_predict(z))
    idx = torch.randint(2048, (256,))
    loss = F.cross_entropy(head(encoder(X[idx])), labels[idx])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
