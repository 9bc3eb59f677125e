"""The memory that an autograd graph keeps though no backward pass ever uses it."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.selection import one_of
from opscope.analysis.run.switches import detailed_windows
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits, gains
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.samples import allocating
from opscope.analysis.verdict.budget.waste import unused_graphs
from opscope.analysis.verdict.finding import Finding
from opscope.formats.kinds import Phase
from opscope.units import format_bytes

_ADVICE = "Call the model under torch.inference_mode() or torch.no_grad()."


class _Kept(NamedTuple):
    calls: Intervals  # that show it
    saved: int  # the bytes that would go
    alive: int  # all that there are


class _Left(NamedTuple):
    """The tensors that outlived their calls."""

    call: Times
    freed: Times
    size: Times
    is_inner: np.ndarray  # the last tensor of a call is its result


def find(budget: Budget, warnings: list[str]) -> Finding | None:
    run = budget.run
    if Cause.UNUSED_GRAPH not in budget.proofs:
        return None
    calls, proof = unused_graphs(run)[0], budget.proofs[Cause.UNUSED_GRAPH]
    # Training needs the memory of one graph anyway.
    if not (found := _of_one_evaluation(run, calls) if run.trains else _of_one_call(run, calls)):
        if run.trains or calls & run.examined:
            warnings.append(f"{proof} No backward pass used them. {_ADVICE}")
        return None
    calls, saved, alive = found
    entries = [entry for entry in budget.entries if entry.cause == Cause.UNUSED_GRAPH]
    seen = allocating(run.store, run.stepping_tracks, calls)
    where = culprits.place(run.store, [culprits.above_the_model(run.store, own) for own in seen])
    cause = f"An autograd graph that no backward pass uses keeps {format_bytes(saved)} of activations."
    if run.trains:
        cause = f"Evaluation keeps the autograd graph of every call, about {format_bytes(saved)} in all."
    gain = None if run.trains else gains.gain_of(budget, entries)
    return Finding("unused-graph", saved / alive, cause, proof, _ADVICE, where, gain=gain)


def _of_one_call(run: Run, calls: Intervals) -> _Kept | None:
    if not (calls := calls & run.examined):
        return None
    start, end = calls.start[-1], calls.end[-1]
    ((alive, kept, largest),) = run.store.rows(
        f"SELECT sum(bytes), sum(bytes) FILTER (start >= {start}), max(bytes) FILTER (start >= {start}) "
        f"FROM allocations WHERE {one_of('track', run.threads)} AND start <= {end} AND freed > {end}"
    )
    return _if_large(_Kept(calls, (kept or 0) - 2 * (largest or 0), alive or 0))


def _of_one_evaluation(run: Run, calls: Intervals) -> _Kept | None:
    """A result that is kept with its graph keeps all that its call left. A detached one keeps only itself.

    The detailed calls of an evaluation stand for the others. Light ones show what was alive at the peak.
    """
    stage = run.steps.interruptions["evaluate"]
    windows = detailed_windows(run.store, run.steps.process)
    owner = np.searchsorted(stage.start, calls.start, "right") - 1
    is_known = np.diff(owner, append=-1) == 0  # the last call's result is alive in any case
    if not is_known.any():
        return None
    is_detailed = windows is None or windows.within(calls.start, calls.end) == calls.end - calls.start
    if has_detail := (is_known & is_detailed).any():
        is_known &= is_detailed
    longest = owner[is_known][np.bincount(owner)[owner[is_known]].argmax()]
    its_calls, last = owner == longest, calls.start[owner == longest][-1]
    known = union(calls.start[its_calls & is_known], calls.end[its_calls & is_known])
    kept = (_kept_by_detailed if has_detail else _kept_by_light)(run, known, last)
    ((before,),) = run.store.rows(
        f"SELECT sum(bytes) FROM allocations WHERE {one_of('track', run.threads)} "
        f"AND start < {stage.start[longest]} AND freed > {last}"
    )
    saved = kept * int(its_calls.sum()) // len(known)
    return _if_large(_Kept(known, saved, saved + (before or 0)))


def _kept_by_detailed(run: Run, calls: Intervals, until: int) -> int:
    left = _left_by(run, calls)
    kept = int(left.size[left.is_inner & (left.freed > until)].sum())
    return kept if kept > thresholds.KEPT_PACE * left.size[left.is_inner].sum() else 0


def _kept_by_light(run: Run, calls: Intervals, until: int) -> int:
    """The tensors that were freed are unknown, so a call in training shows how many a graph has."""
    left = _left_by(run, calls)
    is_kept = left.freed > until
    if (each := is_kept.sum() / len(calls)) < 2:  # one may be the result
        return 0
    trained = _left_by(run, (run.during(Phase.FORWARD) & run.examined) - run.steps.interruptions["evaluate"])
    of_a_graph = np.bincount(
        trained.call, trained.is_inner & (trained.size >= left.size[is_kept].min()), 1
    ).max()
    if not 0 < thresholds.KEPT_PACE * of_a_graph < each:
        return 0
    return int(left.size[is_kept & (left.is_inner | (each < of_a_graph + 1))].sum())


def _left_by(run: Run, calls: Intervals) -> _Left:
    start, freed, size = run.store.columns(
        f"SELECT start, freed, bytes FROM allocations WHERE {one_of('track', run.threads)} "
        f"AND start BETWEEN {calls.start.min(initial=2**62)} AND {calls.end.max(initial=0)} ORDER BY start"
    ).values()
    call = np.searchsorted(calls.start, start, "right") - 1
    left = np.flatnonzero(calls.contains(start) & (freed > calls.end[call]))
    return _Left(call[left], freed[left], size[left], np.diff(call[left], append=-1) == 0)


def _if_large(kept: _Kept) -> _Kept | None:
    return kept if kept.saved >= max(thresholds.GROWTH_IN_ALL_BYTES / 2, kept.alive / 3) else None
