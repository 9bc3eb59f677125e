"""Reading traces: against HolisticTraceAnalysis, from the cache, and as events and ranks grow."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import Measure

EVENTS = 1_000_000
RANKS, EVENTS_A_RANK = 256, 20_000

# The peer gets an environment of its own, so that its requirements do not change ours.
PEER_ENVIRONMENT = Path(__file__).resolve().parent.parent / "build" / "hta-venv"
PEER_PACKAGES = ["numpy", "pandas<3", "plotly", "psutil", "networkx", "pyyaml"]
PEER = "HolisticTraceAnalysis==0.5.0"
# As few as a usual trace has. The peer's time grows with events times steps, so more would flatter us.
PEER_STEPS = 5
PEER_LOAD = "import sys; from hta.trace_analysis import TraceAnalysis; TraceAnalysis(trace_dir=sys.argv[1])"

RECORD_WITH_KINETO = """
import sys, torch
from torch.profiler import ProfilerAction, profile

torch.set_num_threads(1)
model = torch.nn.Sequential(*(m for _ in range(8) for m in (torch.nn.Linear(8, 8), torch.nn.ReLU())))
optimizer = torch.optim.Adam(model.parameters())

def record(steps, batches_a_step):
    with profile(record_shapes=True, schedule=lambda _: ProfilerAction.RECORD) as profiler:
        for _ in range(steps):
            for _ in range(batches_a_step):
                optimizer.zero_grad()
                model(torch.ones(4, 8)).sum().backward()
                optimizer.step()
            profiler.step()
    return profiler

path, events, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
record(1, 1)
events_a_batch = len(record(1, 10).events()) / 10
record(steps, max(1, round(events / steps / events_a_batch))).export_chrome_trace(path)
"""
RECORD_WITH_OPSCOPE = """
import sys, torch, opscope

x = torch.ones(4)
with opscope.profile(sys.argv[1], only="operators"):
    for _ in range(int(sys.argv[2])):
        x.add_(x)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the sum of each process's peak

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def measure(scale: float) -> Iterator[Measure]:
    for part in (_against_peer, _imported_events, _own_events, _ranks):
        with tempfile.TemporaryDirectory() as scratch:
            yield from part(Path(scratch), scale)


def _against_peer(scratch: Path, scale: float) -> Iterator[Measure]:
    trace = scratch / "traces" / "trace.json"
    trace.parent.mkdir()
    _run(sys.executable, "-c", RECORD_WITH_KINETO, trace, int(EVENTS * scale), PEER_STEPS)
    firsts, seconds = [], []
    for turn in range(3):
        firsts.append(_stats(trace, cache=scratch / f"cache-{turn}"))
        seconds.append(_stats(trace, cache=scratch / f"cache-{turn}"))
    first, second = statistics.median_low(firsts), statistics.median_low(seconds)
    peer = _run(_peer_python(), "-c", PEER_LOAD, trace.parent)

    evidence = f"{first} against {peer}, on {trace.stat().st_size / 1e6:.0f} MB"
    title = "`stats` on a Kineto trace"
    yield Measure(f"{title}, first time: faster than HTA", peer.seconds / first.seconds, evidence, at_least=8)
    yield Measure(f"{title}: memory of HTA's", first.megabytes / peer.megabytes, evidence, at_most=0.2)
    yield Measure(f"{title}, again: faster than HTA", peer.seconds / second.seconds, str(second), at_least=30)


def _imported_events(scratch: Path, scale: float) -> Iterator[Measure]:
    costs = []
    for events in (int(EVENTS * scale), int(10 * EVENTS * scale)):
        write_trace(scratch / "trace.json", events)
        costs.append(_stats(scratch / "trace.json", cache=scratch / "cache"))
    yield from _growth("Ten times the imported events", *costs, at_most=12)


def _own_events(scratch: Path, scale: float) -> Iterator[Measure]:
    costs = []
    for events in (int(EVENTS * scale), int(10 * EVENTS * scale)):
        capture = scratch / f"{events}.opscope"
        _run(sys.executable, "-c", RECORD_WITH_OPSCOPE, capture, events)
        costs.append(_stats(capture, cache=scratch / "cache"))
    yield from _growth("Ten times the recorded events", *costs, at_most=12)


def _ranks(scratch: Path, scale: float) -> Iterator[Measure]:
    costs = []
    for ranks in (RANKS // 8, RANKS):
        folder = scratch / f"{ranks}-ranks"
        folder.mkdir()
        for rank in range(ranks):
            write_trace(folder / f"{rank}.json", int(EVENTS_A_RANK * scale), rank)
        costs.append(_stats(folder, "--by", "rank", cache=scratch / "cache"))
    yield from _growth(f"Eight times the ranks, to {RANKS}", *costs, at_most=8 * 1.2)


def _growth(title: str, small: Cost, large: Cost, *, at_most: float) -> Iterator[Measure]:
    evidence = f"from {small} to {large}"
    yield Measure(f"{title}: time", large.seconds / small.seconds, evidence, at_most=at_most)
    yield Measure(f"{title}: memory", large.megabytes, evidence, at_most=1000, unit="MB")


def write_trace(path: Path, events: int, rank: int = 0) -> None:
    """A made-up trace in Kineto's layout. Every event is a span, which is the most work for its size."""

    def span(category: str, name: str, tid: int, start: int, dur: int, args: str = "") -> str:
        times = f'"ts":STEP{start:05}.5,"dur":{dur}'
        return (
            f'{{"ph":"X","cat":"{category}","name":"{name}","pid":1,"tid":{tid},{times},"args":{{{args}}}}}'
        )

    step = [span("user_annotation", "ProfilerStep#STEP", 1, 0, 99_000)]
    for index in range(250):
        at, link = 10 + index * 300, f'"correlation":STEP{index:03}'
        kernel = f"kernel_{index % 40}" if index % 50 else "ncclKernel_AllReduce"
        step += [
            span("cpu_op", f"aten::outer_{index % 40}", 1, at, 200, f'"Input Dims":[[{index},8]]'),
            span("cpu_op", f"aten::inner_{index % 40}", 1, at + 10, 100 + index % 50),
            span("cuda_runtime", "cudaLaunchKernel", 1, at + 20, 10, link),
            span("kernel", kernel, 7, at + 40 + rank % 20, 200 - rank % 20, f'"stream":7,{link}'),
        ]
    template = ",\n".join(step)
    with path.open("w") as file:
        file.write(f'{{"distributedInfo":{json.dumps({"rank": rank})},"traceEvents":[\n')
        for number in range(1, max(2, events // len(step)) + 1):
            file.write((",\n" if number > 1 else "") + template.replace("STEP", str(number)))
        file.write("]}")


def _peer_python() -> Path:
    python, ready = PEER_ENVIRONMENT / "bin" / "python", PEER_ENVIRONMENT / "ready"
    if not ready.exists():
        _run(sys.executable, "-m", "venv", PEER_ENVIRONMENT)
        _run(python, "-m", "pip", "install", *PEER_PACKAGES)
        _run(python, "-m", "pip", "install", "--no-deps", PEER)  # it would bring JupyterLab
        _run(python, "-c", "import hta.trace_analysis")
        ready.touch()
    return python


def _stats(source: Path, *options: str, cache: Path) -> Cost:
    command = (sys.executable, "-m", "opscope", "stats", source, *options)
    return _run(*command, environment={**os.environ, "OPSCOPE_CACHE_DIR": str(cache)})


def _run(*command: object, environment: dict[str, str] | None = None) -> Cost:
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
        while process.poll() is None:
            _note_peaks(process.pid, peaks)
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{command[0]} failed:\n{output.read()}")
    return Cost(seconds, sum(peaks.values()) * 1024 / 1e6)


def _note_peaks(pid: int, peaks: dict[int, int]) -> None:
    with contextlib.suppress(OSError, IndexError):  # it has just ended
        peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            _note_peaks(int(child), peaks)
