"""The verdict on a server: where its requests' time went, and how the slowest differ from the typical."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.latency import Share, Spent, frames_that_start_the_server, spent_on
from opscope.analysis.graph.requests import Doing, follow_requests, read_requests
from opscope.analysis.run.intervals import union
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.culprits import Activity
from opscope.analysis.verdict.budget.entry import Cause
from opscope.analysis.verdict.explanation import BudgetRow, Explanation, Latency, Verdict
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.views.requests import by_request
from opscope.formats.kinds import SampleState
from opscope.reading.tables.store import Store
from opscope.units import counted, format_share, format_time

_SLOWEST, _TYPICAL = 0.95, (0.35, 0.65)  # quantiles of the latency
_OF_THE_MODEL = (
    "padding",
    "precision",
    "slow-kernel",
    "copied-arguments",
    "dominant-layer",
    "unfused-operators",
    "dispatch-bound",
    "graph-breaks",
    "not-compiled",
    "unused-graph",
    "float64",
    "repeated-prefix",
    "recomputed-weights",
    "recompilation",
)
_IN_THE_MODEL = (Cause.ARITHMETIC.value, Cause.DISPATCH.value)


class _Row(NamedTuple):
    cause: Cause
    reason: str  # for time in line: "window", "loop" or "work"
    where: Where
    share: float


def explain_server(store: Store, of_steps: Explanation) -> Explanation:
    """`of_steps` is the verdict on the model's calls. Of it, what concerns the model itself is kept."""
    requests, pieces = store.derived(read_requests), store.derived(follow_requests)
    # What arrived before the first handler began has waited for the server to start.
    pieces = pieces.only(requests.start[pieces.request] >= requests.began.min())
    followed = np.unique(pieces.request)
    p50, p99 = (format_time(own / 1000) for own in np.percentile(requests.dur, [50, 99], method="higher"))
    scope = f"{counted(len(requests.dur), 'request')} of {p50} at the median, and {p99} at p99"
    warnings = [*by_request(store).warnings, *(own for own in of_steps.warnings if of_steps.steps)]
    others = [own for own in of_steps.findings if own.gain is None or own.kind == "thread-oversubscription"]
    if len(followed) < thresholds.LEAST_REQUESTS:
        found = [*others, *(own for own in of_steps.findings if own.kind in _OF_THE_MODEL and own.gain)]
        why = (
            "too few to judge"
            if len(requests.dur) < thresholds.LEAST_REQUESTS
            else "whose waits were not recorded"
        )
        headline = (
            f"{counted(len(found), 'problem')} in {scope}." if found else f"Not enough data: {scope}, {why}."
        )
        return replace(
            of_steps,
            verdict="problems" if found else "not enough data",
            headline=headline,
            findings=found,
            warnings=warnings,
        )

    dur = requests.dur[followed]
    low, high, slow = np.quantile(dur, [*_TYPICAL, _SLOWEST])
    groups = [followed, followed[(dur >= low) & (dur <= high)], followed[dur >= slow]]
    serving = set(requests.track[requests.task != 0].tolist())
    whole, typical, slowest = (
        _rows(store, spent_on(store, pieces.only(np.isin(pieces.request, own)), serving)) for own in groups
    )
    mean_us, typical_us, slowest_us = (float(requests.dur[own].mean()) / 1000 for own in groups)

    running = pieces.only(pieces.doing == Doing.RUNNING)
    busy = _time_at_work(store, running.track, running.start, running.end)
    rate = len(requests.dur) * 1e9 / max(int(requests.end.max() - requests.start[0]), 1)
    capacity = max(len(followed) * 1e9 / max(busy, 1), rate)
    load = (
        f"It took {rate:,.1f} requests a second. From the time that it was at work on them, it can bear "
        f"about {capacity:,.0f}, or more where work overlaps or batches grow."
    )

    found = _findings(whole, slowest, mean_us, slowest_us)
    in_model = sum(row.share for row in whole if row.cause == Cause.ARITHMETIC)
    part = in_model / max(
        sum(row.share for row in of_steps.budget if row.cause in _IN_THE_MODEL), in_model, 1e-9
    )
    observations = [load, *of_steps.next_steps]
    for own in of_steps.findings:
        if own.kind in _OF_THE_MODEL and own.gain:
            share = own.share * part
            if own.gain * part >= thresholds.LEAST_GAIN:
                cause = own.cause.replace(format_share(own.share), format_share(share))
                found.append(replace(own, share=share, gain=own.gain * part, cause=cause, wall_gain=None))
            else:
                observations.append(f"In the model's calls: {own.cause} {own.advice}")
    if (of_steps.padding_share or 0) >= thresholds.LEAST_GAIN:
        observations.append(
            "Short inputs are padded to a longer neighbour or to a fixed length: "
            f"{format_share(of_steps.padding_share or 0)} of the model's slots."
        )
    found = sorted([*found, *others], key=lambda own: -(own.share if own.gain is None else own.gain))
    verdict, headline = _conclude(found, whole, scope)
    return replace(
        of_steps,
        verdict=verdict,
        headline=headline,
        findings=found,
        warnings=warnings,
        budget=_budget(whole),
        observations=observations,
        next_steps=observations[:1],
        joint_gain=None,
        latency=Latency(
            len(followed), mean_us, typical_us, slowest_us, _budget(typical), _budget(slowest), rate, capacity
        ),
    )


def _conclude(found: list[Finding], whole: list[_Row], scope: str) -> tuple[Verdict, str]:
    if found:
        return "problems", f"{counted(len(found), 'problem')} in {scope}."
    if (
        unknown := sum(row.share for row in whole if row.cause == Cause.UNEXPLAINED)
    ) >= thresholds.LEAST_GAIN:
        return (
            "not enough data",
            f"Not enough data: {format_share(unknown)} of {scope}, is a wait for something unknown.",
        )
    return "healthy", f"Healthy: no known fix would save a fifth in {scope}."


def _time_at_work(store: Store, track: np.ndarray, start: np.ndarray, end: np.ndarray) -> float:
    """Processes work side by side. The threads of one are taken to share its cores."""
    process = np.array([0, *(own.process for own in store.dimensions.tracks)])[track]
    return max(
        (union(start[process == own], end[process == own]).total for own in np.unique(process)), default=0
    )


def _rows(store: Store, spent: list[Spent]) -> list[_Row]:
    """By cause and by the user's function, the largest first."""
    starting = store.derived(frames_that_start_the_server)
    groups: defaultdict[tuple[Cause, str, int], list[Activity]] = defaultdict(list)
    for own in spent:
        activity = Activity(stack_of(store, own.frame).frames, own.state, own.time)
        outside = culprits.above_the_model(store, activity)
        is_model = len(outside.frames) < len(activity.frames) or own.state == SampleState.OPERATOR
        users = [frame for frame in culprits.users_frames(store, outside.frames) if frame not in starting]
        cause, reason = Cause.ARITHMETIC if is_model else Cause.HOST, ""
        if own.share == Share.WAIT:
            # A library's wait that no edge leads on from, with none of the program's code around it.
            cause = Cause.BLOCKED if users else Cause.UNEXPLAINED
        elif own.share == Share.QUEUE:
            cause, reason = Cause.QUEUE, "loop" if own.is_on_own_thread else "work"
            is_window = own.doing == Doing.GATHERING or own.is_suspended
            reason = "window" if is_window else reason
        groups[cause, reason * bool(users), users[-1].function if users else 0].append(
            outside._replace(frames=tuple(users[-1:]))
        )
    whole = max(sum(own.time for own in spent), 1)
    rows = [
        _Row(cause, reason, culprits.place(store, seen), culprits.total(seen) / whole)
        for (cause, reason, _), seen in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.share)


def _budget(rows: list[_Row]) -> list[BudgetRow]:
    return [BudgetRow(row.cause.value, row.share, row.where) for row in rows]


def _findings(whole: list[_Row], slowest: list[_Row], mean_us: float, slowest_us: float) -> list[Finding]:
    """A place that has a fifth of the requests' time or, for time in line, a third of the slowest ones'."""
    found = []
    of_slowest = {row[:2] + row.where[:2]: row.share for row in slowest}
    for row in whole:
        late = of_slowest.get(row[:2] + row.where[:2], 0)
        is_large = row.share >= thresholds.LEAST_GAIN or (
            row.cause == Cause.QUEUE and late >= thresholds.LEAST_OF_SLOWEST
        )
        if row.cause == Cause.ARITHMETIC or not (row.where.function and is_large):
            continue
        name = row.where.function
        kind, subject, advice = {
            "window": (
                "queueing",
                f"The batching window in {name}",
                "Shorten the window, or send a batch as soon as the model is free.",
            ),
            "loop": (
                "queueing",
                f"Waiting for the event loop, which {name} blocks,",
                f"Run {name} in a thread, with asyncio.to_thread, so that other requests go on meanwhile.",
            ),
            "work": (
                "queueing",
                f"Waiting in line behind {name}",
                "Give that work more workers, or a queue of its own for long inputs.",
            ),
            Cause.BLOCKED.value: (
                "blocked",
                f"Waiting in {name}",
                "Start independent waits together, or see why the other side is slow.",
            ),
            Cause.HOST.value: (
                "host-work",
                f"Work beside the model in {name}",
                "`opscope stats --by line` has the time of each line.",
            ),
        }[row.reason or row.cause.value]
        evidence = (
            f"It takes {format_time(row.share * mean_us)} of {format_time(mean_us)} a request, and "
            f"{format_time(late * slowest_us)} of {format_time(slowest_us)} in the slowest 5%."
        )
        cause = f"{subject} takes {format_share(row.share)} of the requests' time."
        found.append(
            Finding(
                kind,
                row.share,
                cause,
                evidence,
                advice,
                row.where,
                {"share_of_slowest": late},
                row.share,
                True,
            )
        )
    return found
