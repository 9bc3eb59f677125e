"""Notices that a thread stands still while no step ends. Whether that is a hang is for the reader to say."""

import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from types import FrameType
from typing import ClassVar

from opscope import _native
from opscope.formats.capture import Feature
from opscope.recording.probes.base import Probe
from opscope.recording.writer import notes

_LOOK_SECONDS = 1.0
_STALL_SECONDS = 8.0

_Stay = tuple[int, int]  # a thread, and a hash of its stack


class StallProbe(Probe):
    """Looks once a second, and only while no step ends, so a job that moves pays nothing.

    A process without steps of its own, such as a launcher, a loader's worker or a server's front, goes by
    those of the others. Each report makes `opscope run` read the capture.
    """

    # Each is called with the innermost frame of every thread that has not moved since the last look.
    observers: ClassVar[list[Callable[[FrameType], None]]] = []

    def __init__(self) -> None:
        super().__init__()
        self._progress, self._last_look = -1, time.monotonic()
        self._moves = deque([self._last_look] * 4, maxlen=4)
        self._since: dict[_Stay, float] = {}
        self._reported: dict[_Stay, float] = {}  # after how many seconds

    def poll(self) -> None:
        now = time.monotonic()
        progress = _native.steps_ended() if _native.steps_done() else notes.last_move_of_job()
        if self._progress != progress or not _native.features() & Feature.STACKS:
            self._progress, self._last_look, self._since = progress, now, {}
            self._moves.append(now)
        elif now - self._last_look >= _LOOK_SECONDS:
            self._last_look = now
            self._look(now)
        # The launcher looks again as a stall doubles in length, and when it ends.
        reported = {stay: after for stay, after in self._reported.items() if stay in self._since}
        # Where steps are long, an idle thread stands still through each.
        patience = max(_STALL_SECONDS, 2 * min(late - early for early, late in pairwise(self._moves)))
        for stay, since in self._since.items():
            if now - since >= max(patience, 2 * reported.get(stay, 0)):
                reported[stay] = now - since
        if reported != self._reported:
            self._reported = reported
            notes.report_stall()

    def after_fork_in_child(self) -> None:
        self._since, self._reported = {}, {}

    def _look(self, now: float) -> None:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        stays = [
            (thread, hash(tuple((id(own.f_code), line) for own, line in traceback.walk_stack(frame))))
            for thread, frame in frames.items()
        ]
        self._since = {stay: self._since.get(stay, now) for stay in stays}
        if not (still := [thread for (thread, _), since in self._since.items() if since < now]):
            return
        from opscope.recording.probes.python.lock_waits import find_lock_waits  # few processes get here

        for facts in find_lock_waits(frames, still):
            notes.note("takes a lock", **facts)
        for observe in self.observers:
            for thread in still:
                observe(frames[thread])
