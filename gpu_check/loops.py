"""Training loops with one problem each, or none. Each prints its own time for a step.

Usage: loops.py CASE SECONDS [fixed]
"""

import itertools
import json
import sys
import time

import numpy as np
import torch
from torch import nn

import opscope

WARM_UP_STEPS = 5


def trainer(model, optimizer=None, dtype=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-6)

    def train(*inputs):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=bool(dtype)):
            loss = model(*inputs).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def mlp(width, depth, dtype=torch.bfloat16):
    layers = [own for _ in range(depth) for own in (nn.Linear(width, width, device="cuda"), nn.ReLU())]
    return nn.Sequential(*layers).to(dtype)


def rows(count, width, dtype=torch.bfloat16):
    return torch.randn(count, width, device="cuda", dtype=dtype)


def healthy(_):
    block = nn.TransformerEncoderLayer(2048, 16, 8192, dropout=0, batch_first=True, device="cuda")
    train = trainer(nn.TransformerEncoder(block, 4, enable_nested_tensor=False).bfloat16())
    inputs = rows(16 * 1024, 2048).view(16, 1024, 2048)
    return lambda: train(inputs)


def float32_products(fixed):
    torch.set_float32_matmul_precision("high" if fixed else "highest")
    train, inputs = trainer(mlp(4096, 4, torch.float32)), rows(4096, 4096, torch.float32)
    return lambda: train(inputs)


def small_kernels(fixed):
    block = nn.TransformerEncoderLayer(128, 4, 256, dropout=0, batch_first=True, device="cuda")
    train, inputs = trainer(nn.TransformerEncoder(block, 4)), torch.randn(8, 32, 128, device="cuda")
    if not fixed:
        return lambda: train(inputs)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            train(inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train(inputs)
    return lambda: (graph.replay(), opscope.step())


class Noisy(torch.utils.data.IterableDataset):
    def __iter__(self):
        random = np.random.default_rng(0)
        while True:
            yield np.sort(random.normal(size=(256, 4096)))[::64].astype(np.float32)  # prepares


def slow_input(fixed):
    train = trainer(mlp(4096, 4))
    batches = iter(torch.utils.data.DataLoader(Noisy(), None, num_workers=6 * fixed, pin_memory=fixed))
    return lambda: train(next(batches).to("cuda", non_blocking=True).bfloat16().repeat(2048, 1))


def read_each_loss(fixed):
    """The host has work of its own, which would hide behind the device's but for the wait."""
    train, inputs = trainer(mlp(4096, 8)), rows(8192, 4096)

    def step():
        loss = train(inputs)
        if not fixed:
            loss.item()  # waits
        sum(number * number for number in range(150_000))

    return step


def large_copies(fixed):
    train, batch = trainer(mlp(4096, 2)), torch.randn(8192, 4096)
    batch = batch.cuda() if fixed else batch
    return lambda: train(batch.cuda().bfloat16())  # copies


class Gate(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x * x * x))) * torch.sigmoid(x) + x


def unfused(fixed):
    gate = torch.compile(Gate()) if fixed else Gate()
    model = nn.Sequential(*(own for _ in range(4) for own in (nn.Linear(1024, 1024), gate)))
    train, inputs = trainer(model.cuda().bfloat16()), rows(32768, 1024)
    train(inputs)
    return lambda: train(inputs)


class Repeated(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.times, self.inner = times, mlp(4096, 1)

    def forward(self, x):
        for _ in range(self.times):
            x = self.inner(x)
        return x


def long_layer(fixed):
    """For `--what-if 1=4`."""
    train = trainer(nn.Sequential(mlp(4096, 2), Repeated(2 if fixed else 8), mlp(4096, 2)))
    inputs = rows(8192, 4096)
    return lambda: train(inputs)


def two_streams(fixed):
    """A copy on a stream of its own, which the model's stream waits for."""
    train, side = trainer(mlp(4096, 2)), torch.cuda.Stream()
    batch = torch.randn(8192 if fixed else 8 * 8192, 4096, dtype=torch.bfloat16).pin_memory()
    halves = itertools.cycle([(batch.cuda(), torch.cuda.Event()) for _ in range(2)])

    def step():
        half, is_free = next(halves)
        with torch.cuda.stream(side):
            is_free.wait()
            half.copy_(batch, non_blocking=True)  # loads
        torch.cuda.current_stream().wait_stream(side)
        train(half[:8192])
        is_free.record()

    return step


def kept_outputs(fixed):
    model, inputs, history = mlp(2048, 4), rows(8192, 2048), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def step():
        optimizer.zero_grad()
        outputs = model(inputs)
        outputs.float().square().mean().backward()
        optimizer.step()
        if not fixed:
            history.append(outputs[:256].detach().clone())  # keeps

    return step


def main(case, seconds, fixed=""):
    step = globals()[case](bool(fixed))
    for _ in range(WARM_UP_STEPS):
        step()
    torch.cuda.synchronize()
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < float(seconds):
        step()
        steps += 1
    torch.cuda.synchronize()
    print(json.dumps({"steps": steps, "step_us": (time.perf_counter() - began) / steps * 1e6}))


if __name__ == "__main__":
    main(*sys.argv[1:])
