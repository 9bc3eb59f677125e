"""Loops over a model's calls before or after the steps, such as prediction after training.

Each is judged as a run of its own, whose steps are those calls.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.analysis.run.selection import Window
from opscope.analysis.run.step_calls import STEPS_OF_A_STAGE, is_call_of_a_model
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.explanation import Explanation
from opscope.analysis.verdict.finding import Finding, Side
from opscope.units import counted


class Loop(NamedTuple):
    side: Side
    verdict: Explanation
    length: float  # its time, as a multiple of the steps'

    @property
    def name(self) -> str:
        return f"a loop of {counted(self.verdict.steps, 'call')} {self.side} the steps"

    @property
    def findings(self) -> list[Finding]:
        return [
            replace(own, cause=f"In {self.name}, {own.cause[0].lower()}{own.cause[1:]}", loop=self.side)
            for own in self.verdict.findings
            if _is_large((own.gain or 0) * self.length, self.length)
        ]


def other_loops(budget: Budget, explain_within: Callable[[Window], Explanation | None]) -> list[Loop]:
    """Those that take a fifth of the time of both."""
    run, found = budget.run, []
    stepping = budget.total / len(run.start) * run.steps.count
    for side, (start, end) in _windows(run) if stepping else ():
        if _is_large(at_most := (end - start) / stepping, at_most) and (own := explain_within((start, end))):
            found.append(Loop(side, own, (own.step_us or 0) * 1000 * own.steps / stepping))
    return [loop for loop in found if _is_large(loop.length, loop.length)]


def _is_large(part: float, length: float) -> bool:
    """Against a loop of that length and the steps together."""
    return part >= thresholds.LEAST_GAIN * (1 + length)


def _windows(run: Run) -> Iterator[tuple[Side, Window]]:
    """From the first call to the last."""
    steps, phases = run.steps, run.phases
    is_call = is_call_of_a_model(run.store, phases) & np.isin(phases.track, steps.track) & (phases.name > 0)
    sides: dict[Side, np.ndarray] = {
        "before": is_call & (phases.end <= steps.start[0]),
        # The last of several evaluations is in the budget.
        "after": is_call & (phases.start >= steps.end.max()) & ~run.moments.contains(phases.start),
    }
    for side, rows in sides.items():
        if rows.sum() >= STEPS_OF_A_STAGE:
            yield side, (int(phases.start[rows].min()), int(phases.end[rows].max()))
