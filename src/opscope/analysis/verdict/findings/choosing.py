"""Which parts of a budget are worth a fix: alone, or together with other small ones."""

from collections import defaultdict
from collections.abc import Iterator

from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import gains
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.culprits import users_frames
from opscope.analysis.verdict.budget.entry import Cause, Entry, time_of
from opscope.analysis.verdict.budget.next_limits import Limit, next_limits
from opscope.analysis.verdict.budget.places import Part
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.advice.calls import is_mostly_dispatch
from opscope.formats.kinds import Origin
from opscope.units import format_share

NO_FINDING = (Cause.ARITHMETIC, Cause.UNRECORDED, Cause.UNEXPLAINED, Cause.CPU)
_OF_ONE_PIECE = (
    Cause.DISPATCH,
    Cause.DEVICE_IDLE,
    Cause.SYNC,
    Cause.COMMUNICATION,
    Cause.RANK,
    Cause.BUBBLE,
    Cause.GIL,
    Cause.ANOMALY,
)
_OF_THE_USER = (Cause.INPUT, Cause.HOST, Cause.BLOCKED, Cause.GC, Cause.DISPATCH, Cause.CHECKPOINT)


def worth_a_fix(budget: Budget, parts: list[Part], is_alone: bool) -> list[tuple[Part, float]]:
    """Each with its gain. `is_alone` says that no other check has found anything."""
    parts = [part for part in parts if not _is_a_stragglers_line(budget, part, parts)]
    parts = [part for part in parts if not _is_in_a_loop_of_tiny_operators(part, parts)]
    large = list(_large(budget, parts))
    taken = {entry for part, _ in large for entry in part.entries}
    small = [
        (part, gain)
        for part in parts
        if _is_a_small_fault(budget, part) and taken.isdisjoint(part.entries)
        if (gain := gains.gain_of(budget, part.entries)) * _certainty(part) >= thresholds.LEAST_OF_SEVERAL
    ]
    # Beside a large fault, small ones count only if they are worth a fix together.
    least = thresholds.LEAST_GAIN if large else thresholds.LEAST_JOINT_GAIN
    if small[1:] and joint_gain(budget, [part for part, _ in small]) >= least:
        return large + small
    large = large or list(_before_the_next_limit(budget, parts))
    if large or not (is_alone and is_mostly_dispatch(budget) and is_judged(budget, Cause.DISPATCH)):
        return large
    # Twice the batch has half the dispatch for each example.
    own = [part for part in parts if part.cause == Cause.DISPATCH]
    entries = [entry for part in own for entry in part.entries]
    return [(own[0]._replace(entries=entries), gains.gain_of(budget, entries, 1 / 2))]


def joint_gain(budget: Budget, parts: list[Part]) -> float:
    """Waits for other ranks and the GIL have fixes of their own kind, so those are taken one at a time."""
    apart = (Cause.RANK, Cause.BUBBLE, Cause.GIL)
    together = [entry for part in parts if part.cause not in apart for entry in part.entries]
    return max(gains.gain_of(budget, own) for own in (together, *(part.entries for part in parts)))


def _is_a_stragglers_line(budget: Budget, part: Part, parts: list[Part]) -> bool:
    """Its finding would only name a line, and a straggler's finding names that line with a larger gain."""
    if part.cause not in (Cause.HOST, Cause.BLOCKED) or not part.where.line:
        return False
    return any(
        gains.gain_of(budget, other.entries) > gains.gain_of(budget, part.entries)
        for other in parts
        if other.cause == Cause.RANK and other.where[:3] == part.where[:3]
    )


def _is_in_a_loop_of_tiny_operators(part: Part, parts: list[Part]) -> bool:
    """Some of such a loop's calls stall, and pass for host work. Its line has one fix."""
    return (part.cause == Cause.HOST and bool(part.where.line)) and any(
        other.entries[0].in_loop and time_of(other.entries) > 2 * time_of(part.entries)
        for other in parts
        if other.cause == Cause.DISPATCH and other.where[:3] == part.where[:3]
    )


def _is_a_small_fault(budget: Budget, part: Part) -> bool:
    """One function of the user's, beside the model or in a loop of tiny operators."""
    if part.cause not in _OF_THE_USER or not is_judged(budget, part.cause):
        return False
    functions = budget.run.store.dimensions.functions
    is_users = any(own[:2] == part.where[:2] and own.origin == Origin.USER for own in functions)
    return is_users and (part.cause != Cause.DISPATCH or part.entries[0].in_loop)


def _large(budget: Budget, parts: list[Part]) -> Iterator[tuple[Part, float]]:
    """Each place with a large gain or, where none has, each cause that one fix removes everywhere."""
    by_cause: defaultdict[Cause, list[Part]] = defaultdict(list)
    restarts = [part for part in parts if part.entries[0].is_restart]
    restarting = [entry for part in restarts for entry in part.entries]
    if restarts and (gain := gains.gain_of(budget, restarting)) >= thresholds.LEAST_GAIN:
        yield restarts[0]._replace(entries=restarting), gain
        parts = [part for part in parts if not part.entries[0].is_restart]
    for part in parts:
        by_cause[part.cause].append(part)
    for cause, own in by_cause.items():
        if cause in NO_FINDING or not is_judged(budget, cause):
            continue
        least = thresholds.LEAST_EVALUATION if cause == Cause.EVALUATION else thresholds.LEAST_GAIN
        large = [part for part in own if part.where.function and gains.gain_of(budget, part.entries) >= least]
        if cause in _OF_ONE_PIECE or len(large) < 2:
            lead = max(
                own, key=lambda part: gains.gain_of(budget, part.entries) * (3 if part.where.function else 1)
            )
            whole = lead._replace(entries=_of_one_stage(budget, lead, own))
            has_places = cause in (Cause.HOST, Cause.BLOCKED) and (budget.run.samples or lead.where.function)
            large = large if has_places else [whole]
        for part in large:
            if (gain := gains.gain_of(budget, part.entries)) * _certainty(part) >= least:
                yield part, gain


def _of_one_stage(budget: Budget, lead: Part, parts: list[Part]) -> list[Entry]:
    """Workers that begin in different functions do different jobs, so one fix is not for both."""

    def stage(entry: Entry) -> list[int]:
        frames = users_frames(budget.run.store, entry.seen.frames) if entry.seen and entry.waiting else []
        return [frame.function for frame in frames[:1]]

    its_own = stage(max(lead.entries, key=lambda entry: entry.time))
    entries = [entry for part in parts for entry in part.entries]
    return [entry for entry in entries if lead.cause == Cause.GIL or stage(entry) in ([], its_own)]


def _certainty(part: Part) -> float:
    """Host work is cut into places by samples. One of them stands for the places that none has hit."""
    count = sum(len(own.end) for own in part.seen if own.end is not None)
    return 1 - 1 / count if count and part.cause == Cause.HOST and not part.entries[0].call else 1


def _held_back(budget: Budget, parts: list[Part]) -> Iterator[tuple[Part, float, list[Limit]]]:
    """Large parts whose fix would only uncover the next limit, each with its gain and those limits.

    There are none where the loop's own work is next.
    """
    for part in parts:
        share = time_of(part.entries) / budget.total
        if share < thresholds.LEAST_GAIN or part.cause in (*NO_FINDING, Cause.BUBBLE):
            continue
        gain = gains.gain_of(budget, part.entries)
        if gain >= thresholds.LEAST_GAIN:
            continue
        waited = time_of(entry for entry in part.entries if entry.waiting and not entry.is_once)
        limits = next_limits(budget, part.entries)
        if limits or waited / budget.total - gain >= thresholds.LEAST_GAIN:
            yield part, gain, limits


def _before_the_next_limit(budget: Budget, parts: list[Part]) -> Iterator[tuple[Part, float]]:
    """The largest part that is worth a fix together with what comes behind it."""
    for part, gain, limits in _held_back(budget, parts):
        if limits and limits[-1].joint_gain and is_judged(budget, part.cause):
            yield part, gain
            return


def without_gain(budget: Budget, parts: list[Part], findings: list[Finding]) -> Iterator[str]:
    """Says why a large part of the budget is none of the findings."""
    for part, gain, limits in _held_back(budget, parts):
        if all(part.where != finding.where for finding in findings):
            subject, share = (
                str(part.where) or part.cause.value.capitalize(),
                time_of(part.entries) / budget.total,
            )
            limit = limits[0].where if limits else "the loop's own work"
            yield (
                f"{subject} takes {format_share(share)} of the time, but a fix there alone would save "
                f"{gain:.0%}: {limit} is then the limit."
            )


def is_judged(budget: Budget, cause: Cause) -> bool:
    """Without steps, or from a process' very first, start-up cannot be told from the loop.

    Another tool's trace is the part of a run that its author chose, so it is judged as a whole.
    """
    steps = budget.run.steps
    if budget.has_clients and cause in (Cause.HOST, Cause.BLOCKED, Cause.INPUT):
        recurring = (entry for entry in budget.entries if not entry.is_once)
        return time_of(recurring, cause) >= thresholds.LEAST_SAMPLED_NS
    if not steps.count and not budget.run.is_imported:
        return cause == Cause.DISPATCH and budget.operators_per_step >= thresholds.STEPLESS_OPERATORS
    return bool(steps.warm_up or steps.number[0] or budget.run.is_imported)
