"""The HTML report: its size for very large recordings, and its time beside that of `stats`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench_import import write_trace
from harness import Measure, interleaved

EVENTS = 10_000_000
RANKS, EVENTS_A_RANK = 256, 5_000

# A default recording of a training loop, so that every view has work to do.
TRAIN = """
import sys, torch, opscope

torch.set_num_threads(1)
model = torch.nn.Sequential(*(m for _ in range(8) for m in (torch.nn.Linear(8, 8), torch.nn.ReLU())))
optimizer = torch.optim.Adam(model.parameters())

def record(path, steps):
    with opscope.profile(path):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    return sum(opscope.load(path).store.row_counts.values())

events_a_step = record(sys.argv[1] + ".trial", 20) / 20
record(sys.argv[1], max(5, round(int(sys.argv[2]) / events_a_step)))
"""


def measure(scale: float) -> Iterator[Measure]:
    with tempfile.TemporaryDirectory() as scratch:
        events, page = int(EVENTS * scale), Path(scratch, "report.html")
        capture = Path(scratch, "train.opscope")
        _run("-c", TRAIN, capture, events)
        seconds = interleaved(
            {
                "stats": lambda: _run("-m", "opscope", "stats", capture),
                "report": lambda: _run("-m", "opscope", "report", capture, "-o", page),
            },
            rounds=3,
        )
        title = f"`report` on a capture of {events:,} events"
        evidence = f"{seconds['report']:.2f} s against {seconds['stats']:.2f} s"
        yield Measure(f"{title}: time of `stats`", seconds["report"] / seconds["stats"], evidence, at_most=5)
        yield _size(title, page)

        ranks = Path(scratch, "ranks")
        ranks.mkdir()
        for rank in range(RANKS):
            write_trace(ranks / f"{rank}.json", int(EVENTS_A_RANK * scale), rank)
        _run("-m", "opscope", "report", ranks, "-o", page)
        yield _size(f"`report` on {RANKS} ranks", page)


def _size(title: str, page: Path) -> Measure:
    size = page.stat().st_size
    return Measure(f"{title}: size", size / 1e6, f"{size:,} bytes", at_most=5, unit="MB")


def _run(*arguments: object) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    # A page that lacks a view would be quick and small for the wrong reason.
    if done.returncode or "the page lacks" in done.stderr:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began
