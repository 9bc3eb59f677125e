import math
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(16, 192, batch_first=True)
        self.proj = nn.Linear(192, 512)
        self.out = nn.Linear(512, 16)

    def forward(self, x):
        return self.out(F.relu(self.proj(self.rnn(x)[0][:, -1])))


def condition(grad):
    values = [v if math.isfinite(v) else 0.0 for v in grad.flatten().tolist()]
    return torch.tensor(values).view_as(grad)


model = Forecaster()
model.proj.weight.register_hook(condition)
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
series = torch.randn(2048, 41, 16)
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    batch = series[torch.randint(2048, (32,))]
    loss = F.mse_loss(model(batch[:, :-1]), batch[:, -1])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
