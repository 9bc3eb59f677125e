"""What `opscope run` costs when it is left on.

A plain and a recorded process run at once, pinned to one core, and their CPU time a step is compared. Both
then meet the same drift of the machine, which is far larger than the cost. Where its memory happens to lie
makes a process up to 2% quicker or slower, so each figure is the median of several pairs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from harness import Measure

from opscope import _native
from opscope.formats.capture import TENSORS_FILE, Feature, Table
from opscope.formats.engine_events import as_rows
from opscope.formats.kinds import Phase
from opscope.recording.writer import events

PROGRAMS = Path(__file__).with_name("long_programs.py")
OPSCOPE = [sys.executable, "-m", "opscope"]
# Whether glibc returns a step's memory to the system depends on the heap's chance layout, and the page faults
# then change resnet18's step by up to a quarter, recorded or not.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# Otherwise each process of a pair has its own collisions in every dict.
SAME_HASHES = {"PYTHONHASHSEED": "0"}
TITLES = {
    "llama": "Llama training, 12 layers of width 32",
    "resnet18": "resnet18 training, once settled",
    "minilm": "MiniLM on ONNX Runtime",
    "small_nodes": "100 small nodes on ONNX Runtime",
    "flax_mlp": "A jitted Flax MLP step",
    "replay_buffer": "A replay buffer that gains 200 tensors a step",
    "thread_in_each_step": "A thread in each step",
    "many_threads": "300 threads that wait",
    "many_modules": "5,000 modules that do next to nothing",
    "tiny_allocations": "2,000 tiny allocations a step",
}
JOBS = {
    "loader_workers": "Training with 4 loader workers",
    "two_ranks": "Two ranks of DDP on gloo",
    "fastapi_server": "FastAPI on uvicorn, with its client",
    "flask_server": "Flask with a thread for each request, with its client",
    "model_behind_queues": "FastAPI with the model in another process, with its client",
}
PAIRS = 3
EXTREMES = ("many_threads", "many_modules", "tiny_allocations")


def measure(scale: float) -> Iterator[Measure]:
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder, "run.opscope")
        delays, memory = {}, {}
        for name, title in (TITLES | JOBS).items():
            pairs = [side_by_side(name, capture, 12 * min(2 * scale, 1), 10 * scale) for _ in range(PAIRS)]
            step = median(plain["cpu_per_step"] for plain, _ in pairs)
            added = [
                100 * (recorded["cpu_per_step"] / plain["cpu_per_step"] - 1) for plain, recorded in pairs
            ]
            yield Measure(
                f"CPU time added: {title}",
                median(added),
                f"{min(added):.1f} to {max(added):.1f}%, on a step of {step * 1e6:,.0f} µs",
                at_most=5 if name in EXTREMES else 3,
                unit="%",
            )
            if name in JOBS:  # on one core, their processes delay each other
                continue
            memory[title] = (
                median(recorded["resident"] - plain["resident"] for plain, recorded in pairs) / 1e6
            )
            alone = (finish(start(name, capture, 0, 6 * scale)) for _ in range(PAIRS))
            delays[title] = median(run["longest"] - run["cpu_per_step"] for run in alone) * 1e3
        for title, found, limit, unit in (
            ("Longest delay of one step", delays, 50, " ms"),
            ("Memory added", memory, 64, " MB"),
        ):
            worst = max(found, key=found.get)
            yield Measure(title, found[worst], f"the most of all: {worst}", at_most=limit, unit=unit)
        yield on_a_slow_disk(Path(folder), 10 * scale)
        yield from small_steps(capture, 60 * scale)
        yield simulated_day(capture, int(864_000 * scale))


def start(name: str, capture: Path | None, settle: float, seconds: float, core: int | None = None, env=None):
    recorder = [*OPSCOPE, "run", "--overwrite", "-o", capture] if capture else [sys.executable]
    programs = PROGRAMS.with_name("job_programs.py") if name in JOBS else PROGRAMS
    process = subprocess.Popen(
        [*recorder, programs, name, str(settle), str(seconds)],
        env=os.environ | STEADY_MALLOC | SAME_HASHES | (env or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # `--quiet` would also turn off the watch for hangs, which has a cost
        preexec_fn=None if core is None else lambda: os.sched_setaffinity(0, {core}),
    )
    process.stdout.readline()
    return process


def finish(process: subprocess.Popen) -> dict[str, float]:
    return json.loads(process.communicate(b"\n")[0])


def side_by_side(name: str, capture: Path, settle: float, seconds: float) -> list[dict[str, float]]:
    core = max(os.sched_getaffinity(0))
    both = [start(name, target, settle, seconds, core) for target in (None, capture)]
    for process in both:
        process.stdin.write(b"\n")
        process.stdin.flush()
    return [json.loads(process.communicate()[0]) for process in both]


def on_a_slow_disk(folder: Path, seconds: float) -> Measure:
    library, source = folder / "slow_disk.so", PROGRAMS.parents[1] / "tests/slow_disk.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    env = {"LD_PRELOAD": str(library), "SLOW_DISK_SECONDS": str(min(seconds / 10, 1))}
    name = "new_names_threads_and_forks"
    plain, recorded = (
        finish(start(name, own, 0, seconds, env=env)) for own in (None, folder / "slow.opscope")
    )
    return Measure(
        "Longest delay of one step, where each write takes a second",
        (recorded["longest"] - plain["longest"]) * 1e3,
        f"{recorded['longest'] * 1e3:.0f} ms against {plain['longest'] * 1e3:.0f} ms, "
        "with new names, threads and forks",
        at_most=50,
        unit=" ms",
    )


def small_steps(capture: Path, seconds: float) -> Iterator[Measure]:
    def size() -> int:
        """Without the mapped files, which do not grow and go at the end."""
        files = (path for path in capture.rglob("*") if path.name != TENSORS_FILE and path.suffix != ".ring")
        return sum(path.stat().st_size for path in files)

    process = start("small_mlp", capture, 0, seconds)
    process.stdin.write(b"\n")
    process.stdin.flush()
    time.sleep(seconds / 2)
    halfway = size()
    process.communicate()
    rate = (size() - halfway) / (seconds / 2) * 3600 / 1e9
    yield Measure(
        "Disk, a loop of small steps", rate, f"{size() / 1e6:.0f} MB in all", at_most=1, unit=" GB an hour"
    )
    took = time_to_explain(capture)
    evidence = f"{took:.1f} s for {seconds:.0f} s"
    yield Measure(
        "`explain` on that run, against its length", 100 * took / seconds, evidence, at_most=3, unit="%"
    )


def simulated_day(capture: Path, steps: int) -> Measure:
    """Steps of 100 ms with three phases and a sampled stack each, written through the recorder."""
    import opscope

    with opscope.profile(capture, overwrite=True, only="steps,functions"):
        track, number = np.full(steps, _native.current_track()), np.arange(steps)
        start = _native.now() + number * 10**8 + np.random.default_rng(0).integers(0, 10**6, steps)
        for at, phase in enumerate((Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)):
            name = events.define_name("model", phase.name)
            rows = as_rows(track, start + at * 3 * 10**7, 3 * 10**7, 0, name, phase, number)
            _native.emit_rows(Table.PHASES, Feature.STEPS, rows)
        frame = _native.define(8, 0, _native.define(7, 1, 0, 0, "train", "train.py", ""), 5, "", "", "")
        _native.emit_rows(Table.SAMPLES, Feature.STACKS, as_rows(track, start, 10**8, frame, number % 2))
    return Measure(
        "`explain` on a simulated day of 100 ms steps",
        time_to_explain(capture),
        f"{steps:,} steps",
        10,
        unit=" s",
    )


def time_to_explain(capture: Path) -> float:
    began = time.perf_counter()
    subprocess.run([*OPSCOPE, "explain", capture], check=True, capture_output=True)
    return time.perf_counter() - began
