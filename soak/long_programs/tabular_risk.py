import gzip
import io
import os
import sys
import tempfile
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

model = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 2))
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
X = torch.randn(16384, 128)
Y = (X[:, 0] * X[:, 1] > 0).long()


def record(folder, step):
    buf = io.BytesIO()
    torch.save({"model": model.state_dict(), "opt": opt.state_dict(), "step": step}, buf)
    with gzip.open(os.path.join(folder, "last.pt.gz"), "wb") as f:
        f.write(buf.getvalue())


with tempfile.TemporaryDirectory() as folder:
    step, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        step += 1
        idx = torch.randint(len(X), (128,))
        loss = F.cross_entropy(model(X[idx]), Y[idx])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 50 == 0:
            record(folder, step)
    print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
