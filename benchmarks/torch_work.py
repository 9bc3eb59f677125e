"""The PyTorch workloads, and the ways to watch them, that several benchmarks share."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
from torch import nn

import opscope

Work = Callable[[int], None]
Watcher = Callable[[], AbstractContextManager[object]]

torch.set_num_threads(1)


def add_loop() -> Work:
    left, right = torch.ones(4), torch.ones(4)

    def work(count: int) -> None:
        for _ in range(count):
            torch.add(left, right)

    return work


def training(model: nn.Module, inputs: torch.Tensor, classes: int) -> Work:
    labels = torch.randint(classes, (len(inputs),))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def work(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return work


def small_mlp() -> Work:
    hidden = [module for _ in range(3) for module in (nn.Linear(32, 32), nn.ReLU())]
    return training(nn.Sequential(*hidden, nn.Linear(32, 10)), torch.randn(16, 32), 10)


@contextlib.contextmanager
def with_opscope(**options: object) -> Iterator[opscope.profile]:
    with tempfile.TemporaryDirectory() as folder, opscope.profile(folder, **options) as recording:
        yield recording


def with_torch_profiler(**options: bool) -> torch.profiler.profile:
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def operators_in(work: Work, count: int) -> int:
    with with_opscope(only="operators") as recording:
        work(count)
        return sum(row["count"] for row in recording.stats())


def slowdowns(
    work: Work, count: int, watchers: Mapping[str, Watcher], rounds: int, warm_up: int
) -> tuple[float, dict[str, list[float]]]:
    """The work's own seconds, and the share that each watcher adds in each round.

    Each watched run is set against plain runs just before and after it, which cancels the machine's drift.
    """

    def timed(watcher: Watcher) -> float:
        with watcher():
            work(warm_up)
            began = time.perf_counter()
            work(count)
            return time.perf_counter() - began

    plain = [timed(contextlib.nullcontext)]
    added: dict[str, list[float]] = {name: [] for name in watchers}
    for _ in range(rounds):
        for name, watcher in watchers.items():
            watched = timed(watcher)
            plain.append(timed(contextlib.nullcontext))
            added[name].append(watched / statistics.mean(plain[-2:]) - 1)
    return statistics.median(plain), added


def added_seconds(
    work: Work, count: int, watchers: Mapping[str, Watcher], rounds: int, warm_up: int
) -> tuple[float, dict[str, float]]:
    plain, added = slowdowns(work, count, watchers, rounds, warm_up)
    return plain, {name: plain * statistics.median(shares) for name, shares in added.items()}
