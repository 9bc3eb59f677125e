"""advice_programs.py KIND before|after STEPS: a program with one problem, or with the advice followed.

It prints what the advice should lower: seconds for the steps after the first, or KiB of peak memory.
"""

import gc
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset


def mlp(width: int = 256) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(6)))


def train(model: nn.Module, loss_of: Callable[[int], torch.Tensor]) -> Iterator[None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(step).backward()
        optimizer.step()
        yield


class Signals(Dataset):
    def __len__(self) -> int:
        return 16 * STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        signal = torch.rand(256, 64)
        if FIXED:
            return signal.square().mean(1)
        return torch.tensor([sum(x * x for x in row) / 64 for row in signal.tolist()])


def input_bound() -> Iterator[None]:
    """Tensor operations in place of Python loops."""
    model, batches = mlp(), iter(DataLoader(Signals(), batch_size=16))
    return train(model, lambda _: model(next(batches)).mean())


def memory_growth() -> Iterator[None]:
    """Store .item() and not the tensor."""
    model, inputs, history = mlp(), torch.randn(2048, 256), []
    for _ in train(model, lambda _: model(inputs[:256]).mean()):
        loss = model(inputs).mean()
        history.append(loss.item() if FIXED else loss)
        yield


def dispatch_bound() -> Iterator[None]:
    """Operations on whole tensors in place of the loop."""
    model, inputs = mlp(16), torch.randn(256, 16)

    def loss_of(_: int) -> torch.Tensor:
        outputs = model(inputs)
        return outputs.exp().sum(1).log().sum() if FIXED else sum(row.exp().sum().log() for row in outputs)

    return train(model, loss_of)


def dominant_layer() -> Iterator[None]:
    """A smaller kernel."""
    wide = nn.Conv2d(32, 32, 5 if FIXED else 13, padding="same")
    layers = [nn.Conv2d(32, 32, 3, padding=1) for _ in range(4)]
    model = nn.Sequential(*layers[:2], wide, *layers[2:])
    inputs = torch.randn(8, 32, 16, 16)
    return train(model, lambda _: model(inputs).mean())


def recompilation() -> Iterator[None]:
    """dynamic=True."""
    model = mlp()
    compiled = torch.compile(model, backend="eager", dynamic=FIXED)
    return train(model, lambda step: compiled(torch.randn(32 + step % 8, 256)).mean())


def gc_pause() -> Iterator[None]:
    """No gc.collect() in the loop."""
    model, inputs = mlp(), torch.randn(256, 256)
    for _ in train(model, lambda _: model(inputs).mean()):
        if not FIXED:
            gc.collect()
        yield


def thread_oversubscription() -> Iterator[None]:
    """As many threads as CPUs."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    torch.set_num_threads(len(os.sched_getaffinity(0)) * (1 if FIXED else 8))
    model, inputs = mlp(), torch.randn(512, 256)
    return train(model, lambda _: model(inputs).mean())


def straggler() -> Iterator[None]:
    """The same amount of work on every rank."""
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(mlp(128))
    inputs = torch.randn(2048 if FIXED else (256, 3840)[dist.get_rank()], 128)
    return train(model, lambda _: model(inputs).mean())


def exposed_communication() -> Iterator[None]:
    """One collective in place of many small ones."""
    dist.init_process_group("gloo")
    model, inputs = mlp(128), torch.randn(64, 128)
    for _ in train(model, lambda _: model(inputs).mean()):
        weights = nn.utils.parameters_to_vector(model.parameters()).detach() / dist.get_world_size()
        for part in weights.chunk(1 if FIXED else 48):
            dist.all_reduce(part)
        nn.utils.vector_to_parameters(weights, model.parameters())
        yield


if __name__ == "__main__":
    KIND, FIXED, STEPS = sys.argv[1], sys.argv[2] == "after", int(sys.argv[3])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ends = [time.perf_counter() for _ in globals()[KIND.replace("-", "_")]()]
    if os.environ.get("RANK", "0") == "0":
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if "memory" in KIND else ends[-1] - ends[0])
    if dist.is_initialized():
        dist.destroy_process_group()
