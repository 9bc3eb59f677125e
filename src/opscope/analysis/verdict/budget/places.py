"""Cuts each cause of a budget into the few places that have most of it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from opscope.analysis.run.selection import one_of
from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.culprits import (
    Activity,
    above_the_model,
    blame,
    function_of,
    is_inside,
    total,
    users_frames,
)
from opscope.analysis.verdict.budget.entry import Cause, Entry, time_of
from opscope.formats.kinds import LayerCall, Origin
from opscope.formats.nesting import find_innermost, of_rows
from opscope.reading.tables.roles import FileRole

_MOST_PLACES = 3
_MOST_LOOKS = 200


class Part(NamedTuple):
    cause: Cause
    entries: list[Entry]
    where: Where
    caller: str | None = None

    @property
    def seen(self) -> list[Activity]:
        return [entry.seen._replace(weight=entry.time) for entry in self.entries if entry.seen]


def parts_of(budget: Budget) -> list[Part]:
    """The largest first."""
    groups: defaultdict[tuple[Cause, int | None, str | None, bool, bool], list[Entry]] = defaultdict(list)
    for entry in budget.entries:
        # The dispatch of a loop, an optimizer and a model each have their own fix. So does a restart.
        is_update = entry.cause == Cause.DISPATCH and entry.in_optimizer
        groups[entry.cause, entry.rank, entry.call, entry.in_loop, is_update or entry.is_restart].append(
            entry
        )
    found = []
    for (cause, rank, call, *_), entries in groups.items():
        here = Where(rank=budget.run.process.rank if rank is None else rank)
        for _ in range(0 if cause == Cause.ARITHMETIC else _MOST_PLACES):
            part = _heaviest(budget, Part(cause, entries, here))
            if not part or time_of(part.entries) < thresholds.LEAST_ROW * budget.total:
                break
            found.append(part)
            taken = set(part.entries)
            entries = [entry for entry in entries if entry not in taken]
        if entries:
            found.append(Part(cause, entries, here._replace(function=call)))
    return sorted(found, key=lambda part: -time_of(part.entries))


def as_rows(parts: list[Part]) -> list[Part]:
    """Parts that differ only in their fix are one row of the budget."""
    rows: dict[tuple[Cause, Where], Part] = {}
    for part in parts:
        earlier = rows.get(key := (part.cause, part.where))
        rows[key] = earlier._replace(entries=earlier.entries + part.entries) if earlier else part
    return sorted(rows.values(), key=lambda part: -time_of(part.entries))


def _heaviest(budget: Budget, whole: Part) -> Part | None:
    store, cause = budget.run.store, whole.cause
    seen = [
        _trimmed(budget, entry, entry.seen._replace(weight=entry.time))
        for entry in whole.entries
        if entry.seen
    ]
    culprit = blame(store, seen)
    if not culprit or 3 * total(own for own in seen if users_frames(store, own.frames)) < total(seen):
        culprit = blame(store, seen, Origin.LIBRARY) or culprit
    if not culprit:
        return None

    def through(line: int | None) -> list[Entry]:
        return [own for own in whole.entries if own.seen and is_inside(own.seen, culprit.function, line)]

    part = whole._replace(entries=through(None))
    # The loop's own function has many jobs, and each of its lines is one.
    if culprit.function in budget.feeding.call_lines and cause in (Cause.HOST, Cause.BLOCKED, Cause.INPUT):
        part = whole._replace(entries=through(culprit.where.line) or part.entries)
        if len(part.entries) < len(whole.entries):
            return _heaviest(budget, part)
        if culprit.where.line in budget.feeding.call_lines[culprit.function] and cause != Cause.INPUT:
            part = part._replace(entries=_heaviest_branch(budget, part.entries))
    where = culprit.where._replace(rank=whole.where.rank, layer=_layer(budget, part))
    return part._replace(where=where, caller=culprit.caller)


def _heaviest_branch(budget: Budget, entries: list[Entry]) -> list[Entry]:
    """A line that leads to the model cannot go. A library below it has many jobs too, such as `generate`."""
    branches: defaultdict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        frames = above_the_model(budget.run.store, entry.seen).frames if entry.seen else ()
        branches[next((own for own in frames if own not in budget.feeding.call_frames), None)].append(entry)
    return max(branches.values(), key=time_of)


def _trimmed(budget: Budget, entry: Entry, activity: Activity) -> Activity:
    """Without the loop above a loader, which is on every stack, and without a model that is only called."""
    cause, store = entry.cause, budget.run.store
    if cause == Cause.INPUT and users_frames(store, activity.frames):
        in_loader = [function_of(store, frame).has(FileRole.LOADER) for frame in activity.frames]
        inside = activity.frames[in_loader.index(True) if any(in_loader) else 0 :]
        is_machinery = entry.is_handover or entry.is_restart or in_loader[-1]
        return activity if is_machinery else activity._replace(frames=inside)
    if cause in (Cause.EVALUATION, Cause.ANOMALY) or (
        cause == Cause.DISPATCH and budget.run.could_batch_its_calls
    ):
        return above_the_model(budget.run.store, activity)
    return activity


def _layer(budget: Budget, part: Part) -> str | None:
    """The innermost one that has twice as much of it as all the others."""
    run, store = budget.run, budget.run.store
    if part.cause == Cause.DISPATCH and part.entries[0].in_loop:
        layers = np.concatenate([own.layer[own.in_loop] for own in budget.operators])
        weights = np.concatenate([own.weight[own.in_loop] for own in budget.operators])
    elif part.cause in (Cause.HOST, Cause.BLOCKED) and not run.stepping_tracks[1:]:
        here = [entry.waiting or entry.seen for entry in part.entries]
        moments = np.concatenate([run.start[:0], *(own.end for own in here if own and own.end is not None)])
        moments = np.sort(moments[budget.run.examined.contains(moments)])
        moments = moments[:: len(moments) // _MOST_LOOKS + 1]
        weights = budget.run.sample.weights.at(moments)
        track, start, dur, layer = store.columns(
            f"SELECT track, start, dur, layer FROM layer_calls WHERE {one_of('track', run.stepping_tracks)} "
            f"AND kind = {LayerCall.FORWARD:d} AND start <= {moments.max(initial=0)} ORDER BY start, dur DESC"
        ).values()
        if not len(track):
            return None
        layers = of_rows(layer, find_innermost(track, start, dur, np.full(len(moments), track[0]), moments))
    else:
        return None
    counts = np.bincount(layers, weights, 1)
    # Of two layers that run the same code, either has just over half by chance.
    number = int(counts.argmax()) if counts.max() > 2 * (weights.sum() - counts.max()) else 0
    return (store.dimensions.layers[number].name or None) if number else None
