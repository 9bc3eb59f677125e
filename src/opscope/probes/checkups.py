"""A probe that looks at the program between two of its steps, often at first and then ever more rarely."""

from opscope import _native
from opscope.capture.format import Feature
from opscope.probes.base import Probe
from opscope.probes.guard import report_failure

_LONGEST_GAP = 512  # steps


class CheckupProbe(Probe):
    """`check` runs on the thread that ended a step, while recording is on, and without the probes' lock."""

    subject = ""  # what it records, for the notice if it fails
    needs = ~Feature.NONE  # it rests unless one of these is recorded
    steps_per_gap = 1  # the gap is this fraction of the steps so far

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0  # since recording last began
        self._gap = 0  # until the call that is due, or 0 if none is
        self._closed = False

    def check(self) -> None:
        raise NotImplementedError

    def started(self) -> None:
        self.steps = 0
        if not self._gap:
            self._wait()

    def after_fork_in_child(self) -> None:
        self._gap = 0

    def close(self) -> None:
        self._closed = True
        super().close()

    def _wait(self) -> None:
        self._gap = min(max(self.steps // self.steps_per_gap, 1), _LONGEST_GAP)
        _native.call_after_steps(self._gap, self._on_step)

    def _on_step(self) -> None:
        self.steps += self._gap
        self._gap = 0
        if self._closed or not _native.features() & self.needs:
            return
        try:
            self.check()
        except Exception as error:
            self._closed = True
            report_failure(self.subject, error)
        finally:
            self._wait()
