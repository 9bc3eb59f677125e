"""The names and numbers of the capture format, and readers of its small files.

docs/format.md describes it. This module runs inside the profiled program, so it imports little.
"""

import json
import os
import struct
from collections.abc import Iterator
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

VERSION = 3

# It hands a process' recordings on to its children. bootstrap/sitecustomize.py reads it too.
RECORDINGS_VARIABLE = "OPSCOPE_RECORDINGS"

# In the capture's folder.
CAPTURE_FILE = "capture.json"
CONTROL_FILE = "control"
USAGE_FILE = "usage.opscope"
EVICTED_FILE = "evicted.opscope"
STALLED_FILE = "stalled.opscope"
MOVED_FILE = "moved.opscope"
# In each process's folder.
PROCESS_FILE = "process.json"
STATE_FILE = "state.json"
NOTES_FILE = "notes.jsonl"
DEFINITIONS_FILE = "definitions"
NEW_DEFINITIONS_FILE = "definitions.ring"
TENSORS_FILE = "tensors"
PEAK_FILE = "peak"
RUNNING_FILE = "running"
_NEW_DEFINITIONS_HEAD = struct.Struct("<Q?55x")
# Of a process's numbered files, as in 00000000.events.
LIGHT_ENDING, DETAIL_ENDING, TRACE_ENDING = ".events", ".detail", ".trace"
CLOCK_MARK = "opscope clock"  # an event of ours in an engine's trace, whose time on our clock is known


class Table(IntEnum):
    SPANS = 1
    LAYER_CALLS = 2
    PHASES = 3
    CALLS = 4
    SAMPLES = 5
    ALLOCATIONS = 6
    HEAP = 7
    COUNTERS = 8
    MARKS = 9
    TOTALS = 10
    DEVICE_SUMS = 11
    DEVICE_WAITS = 12
    DEVICE_WATCH = 13
    WAITS = 14
    REQUESTS = 15


class Feature(IntFlag):
    """What a recording asks for. An event goes to every recording that wants one of its features."""

    NONE = 0
    OPERATORS = 1
    GRAPH_OPERATORS = 2
    USER_SPANS = 4
    LAYERS = 8
    MEMORY = 16
    STEPS = 32
    STACKS = 64
    PYTHON_CALLS = 128
    PYTHON_HEAP = 256
    SHAPES = 512
    API_CALLS = 1024
    METER = 2048  # a counter of the tensor bytes allocated while it runs
    COLLECTIVES = 4096  # always set with another feature; it marks an event that is never thinned out


class Defined(IntEnum):
    """The kinds of definition, each with its numbers and then its texts."""

    NAME = 1  # SpanKind; category, name
    TRACK = 2  # thread or stream id; label, device
    THREAD_NAME = 3  # thread id, and 1 if Python gave the name; name
    DETAIL = 4  # JSON
    MODULE = 5  # model, path, type
    LAYER = 6  # calling layer, module
    FUNCTION = 7  # first line, Origin; name, file
    FRAME = 8  # calling frame, function, line


class Definition(NamedTuple):
    kind: int
    numbers: tuple[int, ...]
    texts: tuple[str, ...]


_DEFINITION_HEAD = struct.Struct("<B3i3I")


def parse_definitions(data: bytes) -> Iterator[Definition]:
    """The whole definitions in `data`. The first is number 1."""
    at = 0
    while at + _DEFINITION_HEAD.size <= len(data):
        kind, *head = _DEFINITION_HEAD.unpack_from(data, at)
        at += _DEFINITION_HEAD.size
        if not Defined.NAME <= kind <= Defined.FRAME or at + sum(head[3:]) > len(data):
            return
        texts = []
        for size in head[3:]:
            texts.append(_text(data[at : at + size]))
            at += size
        yield Definition(kind, tuple(head[:3]), tuple(texts))


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return data.decode("utf-8", "backslashreplace")


def process_prefix(pid: int) -> str:
    """How the name of the folder of a process on this host begins."""
    return f"{os.uname().nodename.replace('/', '_')}-{pid}-"


def read_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    """One of a capture's JSON files; empty if it is missing or unreadable."""
    try:
        with open(path, "rb") as file:
            value = json.loads(file.read())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def read_notes(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    try:
        with open(os.path.join(folder, NOTES_FILE), "rb") as file:
            lines = file.read().splitlines()
    except OSError:
        return []
    notes = []
    for line in lines:
        try:
            note = json.loads(line)
        except (ValueError, RecursionError):
            continue  # cut by a kill
        if isinstance(note, dict):
            notes.append(note)
    return notes


def start_ticks(pid: int) -> int | None:
    """When a running process began, which tells it from a later one with its id."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *fields = file.read().rpartition(b")")[2].split()
        return None if state == b"Z" else int(fields[18])
    except (OSError, ValueError, IndexError):
        return None


def is_running(process: dict[str, Any]) -> bool:
    """Whether the process that a `process.json` describes still runs on this host."""
    pid, began = process.get("pid"), process.get("start_ticks")
    here = process.get("host") == os.uname().nodename
    return here and isinstance(pid, int) and began is not None and start_ticks(pid) == began


def read_definitions(folder: str | os.PathLike[str], start: int = 0) -> tuple[bytes, bool]:
    """The definitions that a process made, from byte `start` on, and whether its disk was too slow."""

    def read(name: str, start: int = 0) -> bytes:
        try:
            with open(os.path.join(folder, name), "rb") as file:
                file.seek(start)
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return b""

    # Read the ring first: any bytes that it drops afterwards have reached the file by then.
    ring, saved = read(NEW_DEFINITIONS_FILE), read(DEFINITIONS_FILE, start)
    if (capacity := len(ring) - _NEW_DEFINITIONS_HEAD.size) <= 0:
        return saved, False
    written, is_behind = _NEW_DEFINITIONS_HEAD.unpack_from(ring)
    if 0 < (missing := written - (reached := start + len(saved))) <= capacity:
        saved += (2 * ring[_NEW_DEFINITIONS_HEAD.size :])[reached % capacity :][:missing]
    return saved, is_behind
