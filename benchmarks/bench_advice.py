"""For each kind of finding that needs no accelerator: `explain` finds it, and following the advice helps."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Measure

import opscope

PROGRAMS = Path(__file__).with_name("advice_programs.py")
TORCHRUN = Path(__file__).parent.parent / "tests" / "loopback_torchrun.py"
ON_TWO_RANKS = ("straggler", "exposed-communication")
KINDS = (
    *("input-bound", "memory-growth", "dispatch-bound", "dominant-layer"),
    *("recompilation", "gc-pause", "thread-oversubscription", *ON_TWO_RANKS),
)


def run(kind: str, version: str, steps: int, capture: Path | None = None) -> float:
    command = [str(PROGRAMS), kind, version, str(steps)]
    if kind in ON_TWO_RANKS:
        command = [str(TORCHRUN), *command]
    if capture:
        command = ["-m", "opscope", "run", "--quiet", "-o", str(capture), *command]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the {kind} program failed:\n{done.stderr}")
    return float(done.stdout)


def measure(scale: float) -> Iterator[Measure]:
    steps = max(round(30 * scale), 16)
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            run(kind, "before", steps, capture := Path(folder) / "before.opscope")
            found = [finding["kind"] for finding in opscope.load(capture).explain().findings]
        before, after = (run(kind, version, steps) for version in ("before", "after"))
        if kind == "memory-growth":
            figures = f"peak memory {before / 1024:.0f} MiB, then {after / 1024:.0f} MiB"
        else:
            figures = f"a step {before / (steps - 1) * 1000:.1f} ms, then {after / (steps - 1) * 1000:.1f} ms"
        # Advice that `explain` did not give has helped nobody.
        gain = before / after if found == [kind] else 0
        evidence = f"{figures}; found: {', '.join(found) or 'nothing'}"
        yield Measure(f"Gain from following the advice on {kind}", gain, evidence, at_least=1.1)
