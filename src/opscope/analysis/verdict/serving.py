"""The verdict on a server: where its requests' time went, and how the slowest differ from the typical."""

from dataclasses import replace

import numpy as np

from opscope.analysis.graph.latency import spent_on
from opscope.analysis.graph.requests import Doing, follow_requests, read_requests
from opscope.analysis.run.intervals import union
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause
from opscope.analysis.verdict.budget.requests import busy_library, rows_of
from opscope.analysis.verdict.endings.servers import unanswered
from opscope.analysis.verdict.explanation import BudgetRow, Explanation, Latency, Verdict
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.requests import Requests, find
from opscope.analysis.views.requests import by_request
from opscope.formats.kinds import Phase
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


def explain_server(store: Store, of_steps: Explanation, budget: Budget | None) -> Explanation:
    """`of_steps` is the verdict on the model's calls, from `budget`. What concerns the model is kept."""
    requests, pieces = store.derived(read_requests), store.derived(follow_requests)
    # What arrived before the first handler began has waited for the server to start.
    pieces = pieces.only(requests.start[pieces.request] >= requests.began.min())
    followed = np.unique(pieces.request)
    p50, p99 = (format_time(own / 1000) for own in np.percentile(requests.dur, [50, 99], method="higher"))
    scope = f"{counted(len(requests.dur), 'request')} of {p50} at the median, and {p99} at p99"
    warnings = [*by_request(store).warnings, *(own for own in of_steps.warnings if of_steps.steps)]
    warnings += filter(None, [store.derived(unanswered)])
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
    spent = [spent_on(store, pieces.only(np.isin(pieces.request, own))) for own in groups]
    spent = [[own for own in its if own.phase != Phase.OPSCOPE] for its in spent]
    library = busy_library(store, spent[0], len(followed))
    whole, typical, slowest = (
        Requests(rows_of(store, its, library), sum(own.time for own in its) / len(group) / 1000)
        for its, group in zip(spent, groups, strict=True)
    )

    running = pieces.only(pieces.doing == Doing.RUNNING)
    busy = _time_at_work(store, running.track, running.start, running.end)
    rate = len(requests.dur) * 1e9 / max(int(requests.end.max() - requests.start[0]), 1)
    capacity = max(len(followed) * 1e9 / max(busy, 1), rate)
    load = (
        f"It took {rate:,.1f} requests a second. From the time that it was at work on them, it can bear "
        f"about {capacity:,.0f}, or more where work overlaps or batches grow."
    )

    found = list(find(store, budget, whole, slowest))
    observations = [load, *of_steps.next_steps]
    told = {(own.kind, own.where.function) for own in found}
    for own in of_steps.findings:
        if own.kind in _OF_THE_MODEL and own.gain and (own.kind, own.where.function) not in told:
            part = _part_of_the_requests(own, of_steps, whole)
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
            len(followed),
            whole.mean_us,
            typical.mean_us,
            slowest.mean_us,
            _budget(typical),
            _budget(slowest),
            rate,
            capacity,
        ),
    )


def _part_of_the_requests(finding: Finding, of_steps: Explanation, whole: Requests) -> float:
    """What turns the finding's share of the model's calls into one of the requests' time."""
    if finding.kind == "recompilation":
        return _share_of(whole, Cause.COMPILING) / finding.share
    in_model = _share_of(whole, Cause.ARITHMETIC)
    return in_model / max(
        sum(row.share for row in of_steps.budget if row.cause in _IN_THE_MODEL), in_model, 1e-9
    )


def _share_of(requests: Requests, cause: Cause) -> float:
    return sum(row.share for row in requests.rows if row.cause == cause)


def _conclude(found: list[Finding], whole: Requests, scope: str) -> tuple[Verdict, str]:
    if found:
        return "problems", f"{counted(len(found), 'problem')} in {scope}."
    for cause, what in (
        (Cause.UNEXPLAINED, "a wait for something unknown"),
        (Cause.UNRECORDED, "in no sample"),
    ):
        if (unknown := _share_of(whole, cause)) >= thresholds.LEAST_GAIN:
            return "not enough data", f"Not enough data: {format_share(unknown)} of {scope}, is {what}."
    return "healthy", f"Healthy: no known fix would save a fifth in {scope}."


def _time_at_work(store: Store, track: np.ndarray, start: np.ndarray, end: np.ndarray) -> float:
    """Processes work side by side. The threads of one are taken to share its cores."""
    process = np.array([0, *(own.process for own in store.dimensions.tracks)])[track]
    return max(
        (union(start[process == own], end[process == own]).total for own in np.unique(process)), default=0
    )


def _budget(requests: Requests) -> list[BudgetRow]:
    return [BudgetRow(row.cause.value, row.share, row.where) for row in requests.rows]
