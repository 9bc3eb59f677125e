"""What `--python` costs, beside cProfile and tracemalloc."""

import contextlib
import cProfile
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
from harness import Measure, interleaved

import opscope

Watcher = Callable[[], AbstractContextManager[object]]
CALLS = 300_000


def leaf(value: int) -> int:
    return value


def call_often() -> None:
    for index in range(CALLS):
        leaf(index)


def make_record(index: int) -> dict[str, object]:
    return {"name": f"item {index}", "values": [index * 0.5] * 4, "array": np.empty(16)}


def allocate_often() -> None:
    for _ in range(20):
        sorted([make_record(index) for index in range(3000)], key=lambda record: str(record["name"]))


@contextlib.contextmanager
def traced(only: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, opscope.profile(folder, python=True, only=only):
        yield


@contextlib.contextmanager
def with_tracemalloc_and_cprofile() -> Iterator[None]:
    tracemalloc.start()
    with cProfile.Profile():
        yield
    tracemalloc.stop()


def added(work: Callable[[], None], ours: Watcher, peer: Watcher, rounds: int) -> tuple[float, float]:
    def timed(watcher: Watcher) -> float:
        with watcher():
            began = time.perf_counter()
            work()
            return time.perf_counter() - began

    watchers = {"plain": contextlib.nullcontext, "ours": ours, "peer": peer}
    seconds = interleaved({name: lambda w=watcher: timed(w) for name, watcher in watchers.items()}, rounds)
    return seconds["ours"] - seconds["plain"], seconds["peer"] - seconds["plain"]


def measure(scale: float) -> Iterator[Measure]:
    rounds = max(int(15 * scale), 1)
    ours, peer = added(call_often, lambda: traced("functions"), cProfile.Profile, rounds)
    evidence = f"{ours / CALLS * 1e9:.0f} ns against {peer / CALLS * 1e9:.0f} ns"
    yield Measure("One traced call, against cProfile", ours / peer, evidence, at_most=1)

    ours, peer = added(
        allocate_often, lambda: traced("functions,memory"), with_tracemalloc_and_cprofile, rounds
    )
    evidence = f"{ours * 1e3:.0f} ms against {peer * 1e3:.0f} ms"
    yield Measure(
        "`--python` with memory: time added, against tracemalloc plus cProfile",
        ours / peer,
        evidence,
        at_most=0.5,
    )
