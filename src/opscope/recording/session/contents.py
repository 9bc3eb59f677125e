"""What opscope has written into a capture's folder, as opposed to what the user has put there."""

import contextlib
import os
import re
import time
from typing import NamedTuple

from opscope.formats.capture import (
    CONTROL_FILE,
    DEFINITIONS_FILE,
    EVICTED_FILE,
    MOVED_FILE,
    NEW_DEFINITIONS_FILE,
    NOTES_FILE,
    PEAK_FILE,
    PROCESS_FILE,
    RUNNING_FILE,
    STALLED_FILE,
    STATE_FILE,
    TENSORS_FILE,
    USAGE_FILE,
    is_running,
    read_object,
    start_ticks,
)
from opscope.recording.session import control

_PROCESS_FILES = {
    STATE_FILE,
    NOTES_FILE,
    DEFINITIONS_FILE,
    NEW_DEFINITIONS_FILE,
    TENSORS_FILE,
    PEAK_FILE,
    RUNNING_FILE,
    CONTROL_FILE,
}
_NUMBERED_FILE = re.compile(r"(trace\.new)?[0-9]+\.(events|detail|trace|ring)(\.new)?|(peak|control)\.new")
_SEAT = re.compile(r"rank-[0-9]+(\.seat)?")


class RecordedProcess(NamedTuple):
    folder: str
    rank: int | None
    is_running: bool
    has_ended: bool  # neither holds for a process on another host that has not closed its recording

    def ended_before(self, moment: float) -> bool:
        if not self.has_ended:
            return False
        try:
            with os.scandir(self.folder) as files:
                return all(file.stat().st_mtime < moment for file in files if _is_process_file(file.name))
        except FileNotFoundError:
            return True

    def remove(self) -> None:
        # The description goes last: it is what marks the folder as ours, should this be interrupted.
        for name in [*filter(_is_process_file, os.listdir(self.folder)), PROCESS_FILE]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self.folder, name))
        with contextlib.suppress(OSError):  # the user has files in it
            os.rmdir(self.folder)


def processes(capture: str) -> list[RecordedProcess]:
    found = []
    with os.scandir(capture) as entries:
        folders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    for folder in folders:
        facts = read_object(os.path.join(folder, PROCESS_FILE))
        if not {"format", "host", "pid"} <= facts.keys():
            continue
        closed = read_object(os.path.join(folder, STATE_FILE)).get("state") == "closed"
        running = not closed and is_running(facts)
        ended = closed or (not running and facts["host"] == os.uname().nodename)
        found.append(RecordedProcess(folder, facts.get("rank"), running, ended))
    return found


def remove_shared_files(capture: str) -> None:
    """The files that belong to no one process, but for `capture.json`."""
    with os.scandir(capture) as entries:
        files = [entry for entry in entries if entry.is_file(follow_symlinks=False)]
    for file in files:
        is_seat = _SEAT.fullmatch(file.name) and file.stat().st_size == 0
        is_control = file.name == CONTROL_FILE and control.read_control(capture) in (
            control.RUN,
            control.STOP,
        )
        if is_seat or is_control or file.name in (USAGE_FILE, EVICTED_FILE, STALLED_FILE, MOVED_FILE):
            os.unlink(file.path)


def seat_name(rank: int) -> str:
    return f"rank-{rank}.seat"


def own_start() -> float:
    """When this process began, in seconds since the epoch."""
    after_boot = (start_ticks(os.getpid()) or 0) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + after_boot


def _is_process_file(name: str) -> bool:
    return name in _PROCESS_FILES or _NUMBERED_FILE.fullmatch(name) is not None
