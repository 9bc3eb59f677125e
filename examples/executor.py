"""Train an exported MLP: profile whole steps after a warm-up, then a window that a callback chooses."""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from opscope import profiler

BATCH_SIZE, CLASSES, WARM_UP = 128, 10, 10
PHASES = profiler.Domain("executor")


class Executor:
    """A graph, bound to one random batch."""

    def __init__(self, widths: list[int]) -> None:
        model = nn.Sequential(nn.Flatten())
        for inputs, outputs in itertools.pairwise([28 * 28, *widths]):
            model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        model.append(nn.Linear(widths[-1], CLASSES))
        self.images = torch.rand(BATCH_SIZE, 1, 28, 28) * 2 - 1
        self.labels = torch.randint(CLASSES, (BATCH_SIZE,))
        self.graph = torch.export.export(model, (self.images,)).module()
        self.optimizer = torch.optim.SGD(self.graph.parameters(), lr=1e-4)

    def step(self) -> None:
        with PHASES.new_task("forward"):
            loss = nn.functional.cross_entropy(self.graph(self.images), self.labels)
        with PHASES.new_task("backward"):
            loss.backward()
        with PHASES.new_task("update"):
            self.optimizer.step()
            self.optimizer.zero_grad()

    def fit(self, batches: int, batch_end_callback: Callable[[int], None] = lambda done: None) -> None:
        for done in range(1, batches + 1):
            self.step()
            batch_end_callback(done)


def profile_window(begin: int, end: int) -> Callable[[int], None]:
    """A batch-end callback that records batches `begin` to `end` - 1, counted from 0."""

    def on_batch_end(done: int) -> None:
        if done == begin:
            profiler.set_state("run")
        elif done == end:
            profiler.set_state("stop")
            profiler.dump()

    return on_batch_end


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile_filename", type=Path, default="profile_executor_5iter.json")
    parser.add_argument("--iter_num", type=int, default=5, help="steps to profile after the warm-up")
    for number in range(1, 5):
        parser.add_argument(f"--fc{number}", type=int, default=128, help=f"width of hidden layer {number}")
    parser.add_argument("--begin_profiling_batch", type=int, default=100, help="of the callback's window")
    parser.add_argument("--end_profiling_batch", type=int, default=110, help="the first one after it")
    args = parser.parse_args()
    if min(args.iter_num, args.fc1, args.fc2, args.fc3, args.fc4) < 1:
        parser.error("--iter_num and the widths must be at least 1")
    if not 0 < args.begin_profiling_batch < args.end_profiling_batch:
        parser.error("the window needs 0 < --begin_profiling_batch < --end_profiling_batch")
    return args


def main() -> None:
    args = parse_arguments()
    profiler.set_config(profile_all=True, filename=str(args.profile_filename))
    executor = Executor([args.fc1, args.fc2, args.fc3, args.fc4])
    executor.fit(WARM_UP)
    profiler.set_state("run")
    began = time.perf_counter()
    executor.fit(args.iter_num)
    seconds = time.perf_counter() - began
    profiler.set_state("stop")
    profiler.dump()
    print(f"{seconds * 1000 / args.iter_num:.4f} ms/iteration; the trace is {args.profile_filename}")

    window = args.profile_filename.with_stem(f"{args.profile_filename.stem}_window")
    begin, end = args.begin_profiling_batch, args.end_profiling_batch
    profiler.set_config(profile_all=True, filename=str(window))
    executor.fit(end + WARM_UP, profile_window(begin, end))
    print(f"Batches {begin} to {end - 1} are in {window}")


if __name__ == "__main__":
    main()
