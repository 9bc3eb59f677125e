"""Runs unchanged programs on other people's libraries, with and without opscope, and checks the recordings.

Usage: run.py [WORD...], for the programs whose names have one of the words.

Each library has an environment of its own, which borrows the frameworks and opscope from this one.
"""

import json
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import tomllib

HERE = Path(__file__).resolve().parent
ENVIRONMENTS, KEPT = HERE.parent / ".venv-field", HERE.parent / "build/field"
LEFT_OUT_STEPS = 5  # of a program's own mean
TOLERANCE = 0.05
VIEWS = ("name", "shape", "layer", "type", "function", "line", "step", "stage", "memory")
COMMANDS = [
    ["explain"],
    ["top"],
    ["diff", "run.opscope"],
    ["report", "-o", "report.html"],
    ["export", "--steps", "10:12", "-o", "trace.json"],
    ["sql", "-q", "SELECT count(*) FROM spans"],
    ["fit"],
    *(["stats", "--by", view] for view in VIEWS),
]


class Outcome(NamedTuple):
    cells: list[str]
    faults: list[str]


def environment(name: str, packages: list[str]) -> Path:
    """Gives its Python."""
    folder = ENVIRONMENTS / name
    python, installed = folder / "bin/python", folder / "installed"
    if not python.exists():
        venv.create(folder, with_pip=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    if not installed.exists() or installed.read_text() != repr(packages):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        installed.write_text(repr(packages))
    return python


def run(folder: Path, *command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=900)


def opscope(folder: Path, command: str, *options: str) -> subprocess.CompletedProcess[str]:
    return run(folder, sys.executable, "-m", "opscope", command, "run.opscope", *options)


def answer(folder: Path, *command: str) -> Any:
    return json.loads(opscope(folder, *command, "--format", "json").stdout)


def check(name: str, python: Path, side_by_side: bool) -> Outcome:
    """Side by side, both runs meet the same drift of the machine. A job of several processes needs it all."""
    shutil.rmtree(KEPT / name, ignore_errors=True)
    folders = plain, recorded = KEPT / name / "plain", KEPT / name / "recorded"
    launchers = [python], [python, "-m", "opscope", "run", "-q", "-o", "run.opscope"]

    def start(folder: Path, launcher: list[object]) -> subprocess.CompletedProcess[str]:
        folder.mkdir(parents=True)
        done = run(folder, *launcher, HERE / f"programs/{name}.py")
        (folder / "output.txt").write_text(done.stdout + done.stderr)
        return done

    with ThreadPoolExecutor(1 + side_by_side) as pool:
        without, with_us = pool.map(start, folders, launchers)
    if without.returncode or with_us.returncode:
        return Outcome(
            [], [f"it exits with {without.returncode} alone, and {with_us.returncode} under opscope"]
        )
    faults = ["its output changed"] * (without.stdout != with_us.stdout)
    clocks = [json.loads((folder / "clock.json").read_text()) for folder in (plain, recorded)]
    count, mean_ms = clocks[1]["steps"], clocks[1]["mean_step_ms"]

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda command: opscope(recorded, *command), COMMANDS))
    for command, done in zip(COMMANDS, answers, strict=True):
        if "Traceback" in done.stderr or (done.returncode and "opscope: error:" not in done.stderr):
            faults.append(f"`{' '.join(command)}` failed")
    (recorded / "explain.txt").write_text(answers[0].stdout + answers[0].stderr)

    verdict, steps = (
        answer(recorded, "explain"),
        answer(recorded, "stats", "--by", "step", "--top", "0")["rows"],
    )
    faults += [f"a part failed: {part}" for part in verdict["failed_parts"]]
    later = [row["total_us"] + row["other_stages_us"] + row["opscope_us"] for row in steps[LEFT_OUT_STEPS:]]
    ours_ms = sum(later) / max(len(later), 1) / 1000
    faults += ["the count of steps differs"] * (verdict["steps"] != count)
    faults += ["the time of a step differs"] * (abs(ours_ms / mean_ms - 1) > TOLERANCE)
    cells = [
        f"{verdict['steps']:,} of {count:,}",
        f"{sum(not row['detailed'] for row in steps) / max(len(steps), 1):.0%}",
        f"{ours_ms:.3g} of {mean_ms:.3g} ms",
        f"{mean_ms / clocks[0]['mean_step_ms'] - 1:+.0%}",
        ", ".join(own["kind"] for own in verdict["findings"]) or verdict["verdict"],
    ]
    return Outcome(cells, faults)


def main(words: list[str]) -> int:
    print("| Program | Steps | Light | Mean step | Cost | Verdict | Faults |\n|---|---|---|---|---|---|---|")
    failed = 0
    # A shell's background job ignores SIGINT, and so would a server that is shut down with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for library, table in tomllib.loads((HERE / "requirements.toml").read_text()).items():
        for name in table["programs"]:
            if not words or any(word in name for word in words):
                cells, faults = check(
                    name, environment(library, table["install"]), not table.get("processes")
                )
                print("|", " | ".join([name, *(cells or [""] * 5), "; ".join(faults)]), "|", flush=True)
                failed += bool(faults)
    print(f"\nThe captures, and what `explain` says of each, are in {KEPT.relative_to(HERE.parent)}.")
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
