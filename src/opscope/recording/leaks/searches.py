"""When the program may be searched, and the settings under which a search runs."""

import contextlib
import gc
import sys
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

from opscope import _native
from opscope.recording.probes.torch import compat

# In seconds of CPU time.
_FREE = 0.3  # for each kind of search: the first thousand steps may need a dozen, of up to 20 ms each
_LONG = 0.01  # a step that a search has delayed by this much gets no other
_SHARE = 0.003  # of the program's time, once the free seconds are spent
_RISES = 3  # new records before each walk of a pair

T = TypeVar("T")


class Allowance:
    """The time that one kind of search may take."""

    _delayed_step = -1  # shared by all kinds

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._spent = 0.0

    @staticmethod
    def step_has_room() -> bool:
        return _native.steps_ended() != Allowance._delayed_step

    @property
    def is_left(self) -> bool:
        return self.step_has_room() and self.has_time

    @property
    def has_time(self) -> bool:
        return self._spent < _FREE + _SHARE * (time.monotonic() - self._began)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Our many small objects must not set off a collection, which the program would be blamed for."""
        began, collecting = time.thread_time(), gc.isenabled()
        gc.disable()
        try:
            with compat.WITHOUT_OVERRIDES.get()() if "torch" in sys.modules else contextlib.nullcontext():
                yield
        finally:
            if collecting:
                gc.enable()
            took = time.thread_time() - began
            self._spent += took
            if took > _LONG:
                Allowance._delayed_step = _native.steps_ended()


class Pairs(Generic[T]):
    """Times pairs of walks while some level keeps rising. The second is compared with the first's result.

    Whether or not a pair finds a holder, the next waits until the steps have doubled.
    """

    def __init__(self) -> None:
        self.allowance = Allowance()
        self.first: T | None = None
        self._rises = self._not_before = 0

    def is_due_after_rise(self, steps: int) -> bool:
        self._rises += 1
        # A pair that has begun is finished, or a short run on a slow machine would get nothing from it.
        may = self.allowance.is_left if self.first is None else self.allowance.step_has_room()
        return may and self._rises >= _RISES and steps >= self._not_before

    def walked(self, result: T, steps: int) -> None:
        self._rises = 0
        if self.first is None:
            self.first = result
        else:
            self.first, self._not_before = None, 2 * steps
