import json
import os
import random
import sys
import tempfile
import threading
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

events = [{"id": i, "score": random.random(), "tags": ["a", "b"]} for i in range(30000)]
state, done = {"loss": 0.0}, threading.Event()


def companion(folder):
    while not done.wait(0.05):
        text = json.dumps({"state": state, "events": events})
        with open(os.path.join(folder, "status.json"), "w") as f:
            f.write(text)


model = nn.Sequential(nn.Linear(200, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
X, Y = torch.randn(8192, 200), torch.rand(8192, 1).round()
with tempfile.TemporaryDirectory() as folder:
    thread = threading.Thread(target=companion, args=(folder,), daemon=True)
    thread.start()
    step, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        step += 1
        idx = torch.randint(8192, (256,))
        loss = F.binary_cross_entropy_with_logits(model(X[idx]), Y[idx])
        opt.zero_grad()
        loss.backward()
        opt.step()
        state["loss"] = loss.item()
    print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
    done.set()
    thread.join()
