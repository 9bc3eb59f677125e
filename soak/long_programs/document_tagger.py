import random
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12


class Tagger(nn.Module):
    def __init__(self, window=64):
        super().__init__()
        self.window = window
        self.embed = nn.Embedding(3000, 128)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True), 2
        )
        self.head = nn.Linear(128, 9)

    def context(self, n):
        if n <= 128:
            return None
        return torch.tensor(
            [
                [0.0 if abs(i - j) <= self.window or min(i, j) < 4 else float("-inf") for j in range(n)]
                for i in range(n)
            ]
        )

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids), mask=self.context(ids.shape[1])))


random.seed(0)
model = Tagger()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    batch, length = random.choice([(8, 32), (4, 64), (2, 128), (1, 384), (1, 448)])
    ids = torch.randint(3000, (batch, length))
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 9)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
