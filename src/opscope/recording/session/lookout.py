"""Lets `opscope run` look into each stall that one of the job's processes reports."""

import contextlib
import math
import mmap
import os
import signal
import time
from collections.abc import Callable

from opscope.formats.capture import MOVED_FILE, STALLED_FILE
from opscope.recording.session.forking import fork_worker

# An idle server stalls all day. So a look that found nothing is followed by a rest, which grows each time.
_REST_PER_WORK, _LONGEST_REST_SECONDS = 3, 60.0
_LATELY_SECONDS = 2.0  # well within the patience of a look


class Lookout:
    """`look` runs in a process of its own. It gets the moment at which the hang that was last announced
    began, or 0, and gives the same for now. With no `look`, nothing is watched."""

    def __init__(self, capture: str, look: Callable[[int], int] | None) -> None:
        self._marker, self._look = os.path.join(capture, STALLED_FILE), look
        self._moved = os.path.join(capture, MOVED_FILE)
        self._announced = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared with the worker
        self._worker = self._before = 0
        self._rest = self._not_before = self._began = 0.0

    @property
    def announced(self) -> int:
        return self._announced[0]

    def poll(self) -> None:
        if self._worker:
            ended, _, usage = os.wait4(self._worker, os.WNOHANG)
            if not ended and not self.announced and self._has_moved_since(self._began):
                os.kill(self._worker, signal.SIGTERM)  # the stall is over, and reading on would only cost
                self._began = math.inf
            elif ended:
                work = _REST_PER_WORK * (usage.ru_utime + usage.ru_stime)
                longer = max(work, min(2 * self._rest, _LONGEST_REST_SECONDS))
                self._rest = 0 if self.announced or self._before else longer
                self._worker, self._not_before = 0, time.monotonic() + self._rest
        elif self._look and time.monotonic() >= self._not_before:
            with contextlib.suppress(OSError):
                reported = os.stat(self._marker).st_mtime
                os.unlink(self._marker)  # where each rank has its own `opscope run`, one of them gets it
                if self.announced or not self._has_moved_since(reported - _LATELY_SECONDS):
                    self._before, self._began = self.announced, time.time()
                    self._worker = fork_worker(self._work, {*signal.valid_signals()})

    def close(self) -> None:
        if self._worker:
            os.kill(self._worker, signal.SIGTERM)  # it is not waited for, since the program has ended

    def _has_moved_since(self, moment: float) -> bool:
        """Then the report was of a stall's end, or is out of date, and is not worth reading the capture."""
        return os.path.exists(self._moved) and os.stat(self._moved).st_mtime > moment

    def _work(self) -> None:
        os.nice(5)
        assert self._look
        self._announced[0] = self._look(self.announced)
