"""A probe that looks at the program between two of its steps, often at first and then ever more rarely."""

import functools

from opscope import _native
from opscope.formats.capture import Feature
from opscope.recording.probes.base import Probe, Wanted
from opscope.recording.probes.guard import report_failure

_LONGEST_GAP = 512  # steps


class CheckupProbe(Probe):
    """`check` runs on the thread that ended a step, while recording is on, and without the probes' lock."""

    subject = ""  # what it records, for the notice if it fails
    needs = ~Feature.NONE  # it rests unless one of these is recorded
    steps_per_gap = 1  # the gap is this fraction of the steps since `counted_from`

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0  # since recording last began, or `start_again`
        self.counted_from = 0
        self.gap = 0  # the steps between the last check and this one
        self._round: object = None  # a token that tells current callbacks from stale ones; None at rest
        self._closed = False

    def check(self) -> None:
        raise NotImplementedError

    def configure(self, wanted: Wanted) -> None:
        if not wanted.features & self.needs:
            self._round = None
        elif self._round is None:
            self._begin()

    def started(self) -> None:
        self.start_again()

    def start_again(self) -> None:
        """Looks often again, and counts the steps from here."""
        if self._round is not None:
            self._begin()

    def after_fork_in_child(self) -> None:
        self._round = None

    def close(self) -> None:
        self._closed = True
        super().close()

    def _begin(self) -> None:
        self._round, self.counted_from = object(), 0
        self._wait(self._round, 0)

    def _wait(self, current: object, steps: int) -> None:
        gap = min(max((steps - self.counted_from) // self.steps_per_gap, 1), _LONGEST_GAP)
        _native.call_after_steps(gap, functools.partial(self._on_step, current, steps, gap))

    def _on_step(self, current: object, before: int, gap: int) -> None:
        if self._closed or current is not self._round:
            return
        self.steps, self.gap = before + gap, gap
        try:
            self.check()
        except Exception as error:
            self._closed = True
            report_failure(self.subject, error)
        finally:
            self._wait(current, before + gap)
