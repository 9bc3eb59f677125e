"""Rare facts that are no events: a line of JSON each, in the folder of every open recording."""

import contextlib
import json
import os

from opscope import _native
from opscope.errors import notice
from opscope.formats.capture import MOVED_FILE, NOTES_FILE, PROCESS_FILE, STALLED_FILE, process_prefix
from opscope.formats.secrets import mask_json

_written: dict[str, set[str]] = {}  # by folder


def write_to(folder: str) -> None:
    _written[folder] = set()


def stop_writing_to(folder: str) -> None:
    _written.pop(folder, None)


def note(kind: str, **facts: object) -> None:
    """The same note is written only once."""
    line = json.dumps({"note": kind, **facts})
    for folder, lines in list(_written.items()):
        if line not in lines:
            lines.add(line)
            append(folder, line)


def note_again(kind: str, **facts: object) -> None:
    """Writes a note even if it repeats one, for kinds of which the reader takes the latest."""
    for folder in list(_written):
        append(folder, json.dumps({"note": kind, **facts}))


def note_about(pid: int, kind: str, **facts: object) -> None:
    """Writes a note in the folder of another process of this host, if that one is recorded."""
    for own in list(_written):
        if folder := folder_of(os.path.dirname(own), pid):
            append(folder, json.dumps({"note": kind, **facts}))


def folder_of(capture: str, pid: int) -> str | None:
    """The newest folder of a process with that id, since ids repeat."""
    with contextlib.suppress(OSError), os.scandir(capture) as entries:
        found = [entry.path for entry in entries if entry.name.startswith(process_prefix(pid))]
        return max(found, key=lambda path: os.stat(f"{path}/{PROCESS_FILE}").st_mtime_ns, default=None)
    return None


def report_stall() -> None:
    """Tells the `opscope run` that watches the capture, if there is one."""
    for folder in list(_written):
        _append(os.path.join(os.path.dirname(folder), STALLED_FILE), "")


def last_move_of_job() -> int:
    """A number that changes each second in which any process of the job has ended a phase."""
    moved = 0
    for folder in list(_written):
        with contextlib.suppress(OSError):
            moved += os.stat(os.path.join(os.path.dirname(folder), MOVED_FILE)).st_mtime_ns
    return moved


def append(folder: str, line: str) -> None:
    _append(os.path.join(folder, NOTES_FILE), mask_json(line) + "\n")


def _append(path: str, text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk is reported by the recorder
        _native.append_to_file(path, text.encode())


def describe_process(**facts: object) -> None:
    """Adds to `process.json`: `rank`, `world_size`, `label`, `device_name` or `versions`."""
    note("process", **facts)


def warn(text: str, lost: bool = False) -> None:
    """Says it now, and again to whoever reads the capture. `lost` marks the capture as incomplete."""
    notice(text)
    note("warning", text=text, lost=lost)
