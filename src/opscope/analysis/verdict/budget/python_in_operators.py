"""Python code that operators call: a tensor subclass, a dispatch mode, or anomaly mode's tracebacks.

Its time lies within the operators, so it passes for arithmetic. Only samples tell the two apart, and those of
a long run nearly all fall in light steps, which have no operators. But arithmetic never holds the GIL: Python
that the gaps between the operators have no room for ran inside them.

`entries` are those of one phase, and `seen` are all its samples.
"""

from math import log

from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.culprits import Activity, total
from opscope.analysis.verdict.budget.entry import Cause, Entry, spread, time_of
from opscope.formats.kinds import SampleState

_IN_GAPS = (Cause.HOST, Cause.INPUT, Cause.UNRECORDED)


def has_too_much_python(entries: list[Entry], seen: list[Activity]) -> bool:
    """Whether more samples held the GIL than chance explains, were all dispatch and all gaps Python."""
    if not (time_of(entries, Cause.ARITHMETIC) and seen):
        return False
    room = time_of(entries, *_IN_GAPS, Cause.DISPATCH) / time_of(entries)
    share = total(_in_state(seen, SampleState.PYTHON)) / total(seen)
    # Samples of unequal weights count as fewer.
    count = total(seen) ** 2 / sum(own.weight**2 / len(own.end) for own in seen if own.end is not None)
    # Chernoff's bound on the chance of so many.
    pairs = ((share, room), (1 - share, 1 - room))
    surprise = count * sum(found * log(found / max(usual, 1e-3)) for found, usual in pairs if found > 0)
    return share > room and surprise > -log(thresholds.BY_CHANCE)


def split_arithmetic(
    entries: list[Entry], seen: list[Activity], allocating: list[Activity]
) -> tuple[list[Entry], list[Entry]]:
    """Into what is left of it, and that Python."""
    python = _in_state(seen, SampleState.PYTHON)
    # A function that leads to no tensor is no part of the operators' dispatch.
    callers = {frame.function for own in allocating for frame in own.frames}
    apart = [own for own in python if own.frames[-1].function not in callers]
    per_sample, arithmetic = time_of(entries) / total(seen), time_of(entries, Cause.ARITHMETIC)
    time, stacks = max(
        (total(python) * per_sample - time_of(entries, Cause.DISPATCH), python),
        (total(apart) * per_sample, apart),
        key=lambda estimate: estimate[0],
    )
    time = min(time - time_of(entries, *_IN_GAPS), arithmetic)
    native = _in_state(seen, SampleState.OPERATOR, SampleState.NATIVE)
    return spread(Cause.ARITHMETIC, arithmetic - time, native), spread(Cause.HOST, time, stacks)


def _in_state(seen: list[Activity], *states: SampleState) -> list[Activity]:
    return [own for own in seen if own.state in states]
