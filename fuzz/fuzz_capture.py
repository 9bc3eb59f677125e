"""Fuzz the capture reader: `python fuzz/fuzz_capture.py -max_total_time=60 [CORPUS_FOLDER]`.

An input is a list of injuries to the files of a real capture, one that was closed or one that was killed.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
from checks import check_part

with atheris.instrument_imports(include=["opscope"]):
    from opscope.capture.reader import process_folders, read_process
    from opscope.errors import OpscopeError

PROGRAM = """
import os, sys, opscope

def work(size):
    with opscope.span("inner"):
        return [0] * size

for step in range(5):
    with opscope.span("outer"):
        work(1000 * step)
    opscope.step()
if sys.argv[1] == "killed":
    os._exit(0)
"""
VALUES = [
    None,
    True,
    -1,
    2**31,
    2**70,
    0.5,
    "",
    "..",
    "\0",
    "\ud800",
    "closed",
    "failed",
    [],
    [[]],
    {},
    {"a": 1},
]
KEYS = ["rank", "parent", "label", "note", "text", "versions", "world_size", "errno"]
USED_BYTES = 4096  # of a ring, which is mostly empty

Files = dict[Path, bytes]


def record(scratch: Path, ending: str) -> tuple[Path, Files]:
    capture, script = scratch / f"{ending}.opscope", scratch / "program.py"
    script.write_text(PROGRAM)
    command = [sys.executable, "-m", "opscope", "run", "--quiet", "--python", "-o", capture, script, ending]
    subprocess.run(command, check=True)
    (process,) = process_folders(capture)
    (process / "notes.jsonl").write_text('{"note": "process"}')
    return capture, {path: path.read_bytes() for path in sorted(capture.rglob("*")) if path.is_file()}


def injured(content: bytes, is_json: bool, choices: atheris.FuzzedDataProvider) -> bytes:
    pick = choices.PickValueInList
    if is_json and choices.ConsumeBool():
        members = json.loads(content)
        return json.dumps({**members, pick([*members, *KEYS]): pick(VALUES)}).encode()
    for _ in range(pick([1, 2, 4])):
        at = choices.ConsumeIntInRange(0, min(len(content), USED_BYTES))
        new = choices.ConsumeBytes(pick([0, 1, 1, 4, 8]))
        content = content[:at] + new + content[at + pick([len(new), len(new), 0, 9]) :]
    # Only a chunk that is cut short is decoded without a checksum.
    return content[: pick([None, None, -1, choices.ConsumeUInt(1)])]


def try_input(captures: list[tuple[Path, Files]], data: bytes) -> None:
    choices = atheris.FuzzedDataProvider(data)
    capture, files = choices.PickValueInList(captures)
    paths = dict.fromkeys(choices.PickValueInList(list(files)) for _ in range(2))
    for path in paths:
        path.write_bytes(injured(files[path], ".json" in path.suffix, choices))
    try:
        for folder in process_folders(capture):
            check_part(read_process(folder))
    except OpscopeError:
        pass
    finally:
        for path in paths:
            path.write_bytes(files[path])


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as scratch:
        captures = [record(Path(scratch), ending) for ending in ("closed", "killed")]
        atheris.Setup(sys.argv, lambda data: try_input(captures, data))
        atheris.Fuzz()
