"""The words for a part of the budget. Nothing here decides a cause, a share or a gain."""

from collections.abc import Callable

from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause
from opscope.analysis.verdict.budget.places import Part
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.advice import calls, devices, fixed, host, ranks
from opscope.analysis.verdict.findings.advice.words import Words

_DESCRIBERS: dict[Cause, Callable[[Words], Finding]] = {
    Cause.INPUT: host.slow_input,
    Cause.HOST: host.host,
    Cause.BLOCKED: host.host,
    Cause.GIL: host.interpreter,
    Cause.BUBBLE: ranks.bubble,
    Cause.DISPATCH: calls.dispatch,
    Cause.GC: host.collections,
    Cause.COMPILING: calls.compiling,
    Cause.RANK: ranks.other_rank,
    Cause.COMMUNICATION: ranks.communication,
    Cause.DEVICE_IDLE: devices.device_idle,
    Cause.SYNC: devices.sync,
}


def describe(budget: Budget, part: Part, gain: float) -> Finding:
    return _DESCRIBERS.get(part.cause, fixed.known_fix)(Words(budget, part, gain))
