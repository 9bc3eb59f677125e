"""Whether B has regressed by more than a given percentage."""

from typing import Literal, NamedTuple

from opscope.analysis.diff.overall import deciding
from opscope.analysis.diff.pace import Pace
from opscope.analysis.diff.side import Side
from opscope.analysis.diff.spread import LEAST_STEPS
from opscope.analysis.result import Row
from opscope.units import counted, format_bytes, format_time

Outcome = Literal["failed", "cannot judge", "inconclusive", "passed"]
_GRAVEST_FIRST: tuple[Outcome, ...] = ("failed", "cannot judge", "inconclusive", "passed")


class Gate(NamedTuple):
    """`cannot judge`: the sources hold too little. `inconclusive`: the machine may be why B was slower."""

    percent: float
    outcome: Outcome
    reasons: list[str]


def judge(a: Side, b: Side, pace: Pace | None, overall: list[Row], percent: float) -> Gate:
    time, memory = overall
    checks = [_time(pace, time, percent) if pace else _too_few_steps(a, b), _memory(memory, percent)]
    checks.sort(key=lambda check: _GRAVEST_FIRST.index(check[0]))
    return Gate(percent, checks[0][0], [reason for _, reason in checks])


def _time(pace: Pace, row: Row, percent: float) -> tuple[Outcome, str]:
    limit, measured = percent / 100, row["change_share"] or 0
    estimate = deciding(pace, limit)
    went = f"Step time went from {format_time(row['a'])} to {format_time(row['b'])} ({measured:+.1%})"
    own = f"{estimate.share:+.1%}, give or take {estimate.noise:.1%}"
    if estimate.exceeds(limit):
        if estimate is pace.average:
            return "failed", f"{went}. Some steps take much longer, and they change the mean by {own}."
        if pace.machine == 1:
            return "failed", f"{went}. Without interruptions, the change is {own}."
        return (
            "failed",
            f"{went}. Without interruptions and the machine's {pace.machine - 1:+.1%}, that is {own}.",
        )
    if estimate.share > limit or estimate.noise > max(2 * limit, limit - estimate.share):
        return "inconclusive", (
            f"{went}, but the steps are too uneven to tell: the change is {own}. "
            "Record more steps, or use a quieter machine."
        )
    if measured > limit:
        cause = (
            f"operators that do the same work took {pace.machine - 1:.1%} longer too"
            if (1 + estimate.share) * pace.machine - 1 > limit
            else "its quicker steps and operators did not slow as much"
        )
        return "inconclusive", (
            f"{went}, but {cause}, as on a busier machine. The program's own change is {own}. "
            "Record both again to rule out a slowdown of everything."
        )
    return "passed", f"{went}."


def _too_few_steps(a: Side, b: Side) -> tuple[Outcome, str]:
    name, side = min(("A", a), ("B", b), key=lambda named: len(named[1].step_us))
    return "cannot judge", (
        f"Step time needs at least {LEAST_STEPS} steady steps, and {name} has "
        f"{counted(len(side.step_us), 'step') if side.step_us else 'none'}. "
        "Record more, and call opscope.step() after each if no optimizer or model marks them."
    )


def _memory(row: Row, percent: float) -> tuple[Outcome, str]:
    if row["a"] is None and row["b"] is None:
        return "passed", "Peak memory was not checked: neither run recorded it."
    if row["a"] is None or row["b"] is None:
        return "inconclusive", f"Peak memory was not checked: only {'AB'[row['a'] is None]} recorded it."
    if row["verdict"] == "unknown":
        return "inconclusive", "Peak memory was not checked: the runs used different kinds of device."
    went = f"went from {format_bytes(row['a'])} to {format_bytes(row['b'])} ({row['change_share']:+.1%})"
    over = row["verdict"] == "larger" and row["change_share"] > percent / 100
    return "failed" if over else "passed", f"Peak memory on {row['device']} {went}."
