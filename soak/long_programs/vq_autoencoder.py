import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, book):
        idx = torch.cdist(z, book).argmin(1)
        ctx.save_for_backward(idx, book)
        return book[idx]

    @staticmethod
    def backward(ctx, grad):
        idx, book = ctx.saved_tensors
        grad_book = torch.zeros_like(book)
        for i in range(len(idx)):
            grad_book[idx[i]] += grad[i]
        return grad, grad_book


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Sequential(nn.Linear(192, 128), nn.GELU(), nn.Linear(128, 32))
        self.book = nn.Parameter(0.1 * torch.randn(128, 32))
        self.dec = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 192))

    def forward(self, x):
        return self.dec(Quantize.apply(self.enc(x), self.book))


model = Codec()
opt = torch.optim.Adam(model.parameters(), lr=3e-4)
patches = torch.randn(16384, 192)
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    x = patches[torch.randint(16384, (1024,))]
    loss = F.mse_loss(model(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
