"""Slow code in a long loop that comes before or after the steps, and so is not in the budget."""

from collections.abc import Iterator

from opscope.analysis.run.other_loops import Loop, other_loops
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause, spread
from opscope.analysis.verdict.budget.places import Part
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.advice import host
from opscope.analysis.verdict.findings.advice.words import Words
from opscope.formats.kinds import Phase, SampleState, Sleep
from opscope.units import counted, format_share, format_time


def find(budget: Budget, warnings: list[str]) -> list[Finding]:
    run, found = budget.run, list[Finding]()
    for loop in other_loops(run.store, run.steps, run.phases) if run.steps.count else ():
        whole = loop.time + budget.total / len(run.start) * run.steps.count
        # The last of several evaluations is in the budget.
        if loop.time < thresholds.LEAST_GAIN * whole or loop.calls & run.moments:
            continue
        # A device or an engine works on after the call, and is waited for between two.
        is_in_step = not (run.device or run.steps.runs_ahead)
        found += _slow_code(budget, loop, whole) if is_in_step else ()
        warnings.append(
            f"Not checked: the time {'inside' if is_in_step else 'of'} {counted(len(loop.calls), 'call')} of "
            f"{loop.model} {loop.side} the steps, in a loop of {format_time(loop.time / 1000)}. "
            "Record that loop alone, with opscope.profile()."
        )
    return found


def _slow_code(budget: Budget, loop: Loop, whole: float) -> Iterator[Finding]:
    """The one place that has most of the time between the calls. `whole` is that of both loops."""
    run, tracks = budget.run, [loop.track]
    moments = loop.between - run.ours
    for phase in (Phase.FORWARD, Phase.COMPILE, Phase.GC):
        moments -= run.during(phase, tracks)
    seen = [own for own in run.samples.within(tracks, moments) if own.sleep != Sleep.CLIENT]
    if not (culprit := culprits.blame(run.store, seen)):
        return
    # The loop's own function has many jobs, and each of its lines is one.
    calling = {frame.function for own in run.samples.within(tracks, loop.calls) for frame in own.frames}
    line = culprit.where.line if culprit.function in calling else None
    seen = [own for own in seen if culprits.is_inside(own, culprit.function, line)]
    time = min(culprits.total(seen), moments.total)
    if time < max(thresholds.LEAST_GAIN * whole, thresholds.LEAST_SAMPLED_NS):
        return
    where = culprit.where._replace(rank=run.process.rank)
    words = Words(budget, Part(Cause.HOST, spread(Cause.HOST, time, seen), where, culprit.caller), 0)
    is_waiting = words.state == SampleState.WAITING
    yield Finding(
        "blocked" if is_waiting else "host-work",
        time / whole,
        f"{'Waiting' if is_waiting else 'Host work'} in a loop {loop.side} the steps takes "
        f"{format_share(time / whole)} of the time of both.",
        f"It takes {format_time(time / 1000)} of that loop's {format_time(loop.time / 1000)}, between "
        f"{counted(len(loop.calls), 'call')} of {loop.model}. {words.doing()}",
        host.fix_for_the_code(words),
        where,
    )
