"""How the steps differ from each other: slow ones, a change of pace, a drift, and a server's requests."""

from collections.abc import Iterator

import numpy as np

from opscope.analysis.run.phases import read_detail
from opscope.analysis.run.stages import find_stages, stage_of_steps
from opscope.analysis.run.step_parts import PARTS
from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import time_of
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.finding import Finding
from opscope.formats.kinds import Phase
from opscope.units import counted, format_share, format_time

_WORDS = {"gc": "garbage collection", "compile": "compiling", "other": "code outside the model"}


def observe(budget: Budget) -> Iterator[str]:
    run = budget.run
    if len(run.start) >= thresholds.LEAST_TREND_STEPS:
        yield from _unlike_steps(run)
    if run.stepping_tracks[1:] and not run.trains:
        waiting, each = time_of(own for own in budget.entries if not own.needs_a_cpu), 1000 * len(run.start)
        yield (
            f"A request takes {format_time(budget.total / each)} on average: {format_time(waiting / each)} "
            f"of waiting and {format_time((budget.total - waiting) / each)} of work."
        )
    if budget.idle:
        share = budget.idle / (budget.idle + budget.total)
        yield f"The budget leaves out the {format_share(share)} of the time spent waiting for requests."


def _unlike_steps(run: Run) -> Iterator[str]:
    """A change of pace, and the steps that are slow for their part of the run."""
    dur, number = run.steps.true_dur[run.steps.steady], run.steps.number[run.steps.steady]
    stretches = [np.ones(len(dur), np.bool_)]
    if change := _change_of_pace(dur - run.own_in_line):
        stretches = [np.arange(len(dur)) < change, np.arange(len(dur)) >= change]
        quick, slow = sorted(stretches, key=lambda own: float(np.median(dur[own])))
        its, others = (format_time(float(np.median(dur[own])) / 1000) for own in (slow, quick))
        when, other = ("From step {} on", "before") if slow[-1] else ("Until step {}", "afterwards")
        subject = f"{when.format(number[change])}, steps take {its} at the median, against {others} {other}"
        yield f"{subject}: {_difference(run, slow, quick)[0]}"
    can_be_slow = np.ones(len(dur), np.bool_)
    if not run.trains and "decode" in find_stages(run.store, run.steps):  # a prefill is meant to be slow
        can_be_slow = stage_of_steps(run.store, run.steps)[run.steps.steady] == "decode"
    for stretch in stretches:
        pace = np.median(dur[stretch])
        slow, usual = stretch & (dur > thresholds.SLOW_STEP * pace) & can_be_slow, stretch & (dur <= pace)
        if slow.any():
            times = " on average against ".join(
                format_time(float(dur[own].mean()) / 1000) for own in (slow, usual)
            )
            slowest = number[(dur * slow).argmax()]
            subject = f"{counted(int(slow.sum()), 'slow step')} ({times}; the slowest is step {slowest})"
            yield f"{subject}: {_difference(run, slow, usual)[0]}"


def _change_of_pace(dur: np.ndarray) -> int | None:
    """The first step after a sudden and lasting change, if there is one."""
    count, near = len(dur), thresholds.LEAST_TREND_STEPS
    if count < 2 * near:
        return None
    # The split that leaves the least variance on its two sides.
    logs, before = np.log(np.maximum(dur, 1)), np.arange(near, count - near + 1)
    sums = np.cumsum(logs - logs.mean())[before - 1]
    at = int(before[(sums**2 / (before * (count - before))).argmax()])
    lasting = np.median(logs[at:]) - np.median(logs[:at])
    sudden = np.median(logs[at : at + near]) - np.median(logs[at - near : at])
    return at if min(abs(lasting), sudden * np.sign(lasting)) >= np.log(thresholds.SLOW_STEP) else None


def find_slowdown(budget: Budget) -> Finding | None:
    """Its gain is 0 where the drift is small, or is more work. That makes it an observation."""
    run = budget.run
    dur = run.steps.true_dur[run.steps.steady]
    if len(dur) < thresholds.LEAST_TREND_STEPS:
        return None
    quarter = np.arange(len(dur)) * 4 // len(dur)
    queued = run.own_in_line
    paces, own_paces, quick_paces = (
        np.array([np.quantile(times[quarter == own], rank) for own in range(4)])
        for times, rank in ((dur, 0.5), (dur - queued, 0.5), (dur, 0.25))
    )
    # A machine that grows busier is no fault of the program's. Work that grows slows the quick steps too.
    if any((each[1:] < thresholds.DRIFT * each[:-1]).any() for each in (paces, own_paces, quick_paces)):
        return None
    at_first = max(paces[0] - (paces[1] - paces[0]) / 2, paces[0] / 2)
    gain = float(1 - at_first / paces.mean())
    evidence, where = _difference(run, quarter == 3, quarter == 0)
    # Where the inputs grow, as in decoding or a curriculum, more time is more work.
    is_work = _shapes(run, quarter == 3) != _shapes(run, quarter == 0)
    cause = (
        f"Steps slow down over the run, from {format_time(paces[0] / 1000)} to "
        f"{format_time(paces[3] / 1000)}."
    )
    advice = "Look for a list, tensor or autograd graph that each step adds to and then goes through whole."
    counts = gain >= thresholds.LEAST_SLOWDOWN and not is_work
    return Finding(
        "slowdown", gain, cause, evidence[0].upper() + evidence[1:], advice, where, gain=gain * counts
    )


def _difference(run: Run, slow: np.ndarray, usual: np.ndarray) -> tuple[str, Where]:
    """What some steps did that others did not."""
    excess = {
        part: run.part(part)[slow].mean() - run.part(part)[usual].mean() for part in (*PARTS, "gc", "compile")
    }
    # On a machine that is always busy, more work brings more of a wait with it.
    work = run.steps.true_dur[run.steps.steady] - run.own_in_line
    more_work = max(work[slow].mean() / max(work[usual].mean(), 1), 1)
    in_line = run.own_in_line[slow].mean() - run.own_in_line[usual].mean() * more_work
    if 2 * in_line > sum(excess[own] for own in PARTS):
        return f"{format_time(in_line / 1000)} more of waiting for a CPU.", Where()
    most = max(excess.values())
    part = next(
        (own for own in ("gc", "compile") if 2 * excess[own] > most), max(excess, key=excess.__getitem__)
    )
    apart = run.ours | run.steps.interruptions["evaluate"] | run.steps.interruptions["checkpoint"]

    seen, expected = (
        run.samples.within(run.stepping_tracks, run.cover(own) - apart) for own in (slow, usual)
    )
    extra = culprits.beyond(run.store, seen, expected, slow.sum() / usual.sum())
    where = culprits.place(run.store, extra)._replace(rank=run.process.rank)
    text = f"{format_time(excess[part] / 1000)} more of {_WORDS.get(part, part)}"
    text += f", in {where._replace(rank=None)}." if where.function else "."
    if (theirs := _shapes(run, slow)) != (others := _shapes(run, usual)):
        text += f" Their input is mostly {theirs}, and that of the others {others}."
    return text, where


def _shapes(run: Run, steps: np.ndarray) -> str:
    """Of the input on which these steps spent the most time."""
    phases = run.phases
    calls = (phases.phase == Phase.FORWARD) & (phases.detail > 0)
    if run.stepping_tracks[1:]:
        calls &= np.isin(phases.end, run.end[steps])
    else:
        calls &= run.cover(steps).contains(phases.start) & ~run.steps.interruptions["evaluate"].contains(
            phases.start
        )
    commonest = int(np.bincount(phases.detail[calls], (phases.end - phases.start)[calls], 1).argmax())
    return " ".join(
        dict.fromkeys(str(own).replace(" ", "") for own in read_detail(run.store, commonest).get("dims", ()))
    )
