"""The stacks that a process and its helpers were in at given moments."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.preemptions import find_preemptions
from opscope.analysis.run.selection import host_tracks, one_of, with_helpers
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.verdict.budget.culprits import Activity, total
from opscope.formats.kinds import Cpu, SampleState, Sleep
from opscope.reading.tables.dimensions import Frame
from opscope.reading.tables.store import Store

_LOOKS_AT_CALLS = 300


class Samples:
    """A sample stands for the time before it, and shows the stack at its end."""

    def __init__(self, store: Store, process: int) -> None:
        self._store = store
        self.tracks = [track for own in with_helpers(store, process) for track in host_tracks(store, own)]
        # Before format 3, samples do not say whether they were merged.
        is_told = store.dimensions.processes[process].info.get("has_waits")
        is_long = "slept_through = 1" if is_told else f"state = {SampleState.WAITING:d} AND dur > 15000000"
        found = store.columns(
            f"SELECT track, start, start + dur, frame * 32::BIGINT + state * 8 + sleep, {is_long}, "
            f"state = {SampleState.PYTHON:d}, name, cpu FROM samples WHERE {one_of('track', self.tracks)}"
        )
        self._track, self._start, self._end, self._key, self._is_long, is_python, operator, cpu = (
            found.values()
        )
        # Only PyTorch's native probe shows the sampler its operators.
        self._is_outside = is_python & (operator == 0) & operator.any()
        # A thread without a CPU is seen in the same place again and again.
        of_its_stretch = find_preemptions(store).share_at(self._track, self._end)
        self._at_work = 1 - np.where(cpu, cpu == Cpu.IN_LINE, of_its_stretch).clip(max=0.999)

    def __bool__(self) -> bool:
        return bool(len(self._track) or self._store.row_counts["calls"])

    def within(
        self, tracks: Iterable[int], moments: Intervals, whole_calls: bool = False, in_operators: bool = False
    ) -> list[Activity]:
        """With `whole_calls`, no sleep reaches over an edge of the moments, however rare the samples are.

        A stack takes a while to read, and a brief operator may end meanwhile. So with `in_operators`, Python
        code counts only if its thread was still inside one afterwards.
        """
        if not len(self._track):
            return self._from_calls(list(tracks), moments)
        rows = np.flatnonzero(np.isin(self._track, list(tracks)) & ~(self._is_outside & in_operators))
        start, end, key = self._start[rows], self._end[rows], self._key[rows]
        # The samples of a sleeping thread are merged, so a long one is cut to the moments that it covers.
        is_long = self._is_long[rows] & (not whole_calls)
        weight = np.where(is_long, moments.within(start, end), (end - start) * moments.contains(end - 1))
        weight = weight * self._at_work[rows]
        order = np.flatnonzero(weight)[np.argsort(key[weight > 0], kind="stable")]
        activities = []
        for own in np.split(order, np.flatnonzero(np.diff(key[order])) + 1) if len(order) else ():
            frame, state = divmod(int(key[own[0]]), 32)
            stack, doing = stack_of(self._store, frame), SampleState(state // 8)
            if stack.frames and not (stack.ours and doing == SampleState.PYTHON):
                sleep = Sleep(min(state % 8, max(Sleep)))
                activities.append(
                    Activity(stack.frames, doing, float(weight[own].sum()), sleep, start[own], end[own])
                )
        return activities

    def _from_calls(self, tracks: list[int], moments: Intervals) -> list[Activity]:
        """A trace of every Python call is looked at in evenly spaced moments. It has no lines."""
        store = self._store
        if not store.row_counts["calls"] or not moments:
            return []
        running = np.cumsum(moments.end - moments.start)
        wanted = ((np.arange(_LOOKS_AT_CALLS) + 0.5) * running[-1] / _LOOKS_AT_CALLS).astype(np.int64)
        piece = np.searchsorted(running, wanted, "right")
        store.define("looks", {"moment": moments.end[piece] - (running[piece] - wanted)})
        stacks = Counter(
            tuple(functions)
            for (functions,) in store.rows(
                "SELECT list(function ORDER BY start, dur DESC) FROM (SELECT DISTINCT moment FROM looks) "
                f"JOIN calls ON moment >= start AND moment < start + dur WHERE {one_of('track', tracks)} "
                "GROUP BY moment, track ORDER BY moment, track"
            )
        )
        functions = store.dimensions.functions
        return [
            Activity(
                tuple(Frame(0, number, functions[number].line) for number in stack),
                SampleState.PYTHON,
                moments.total * count / _LOOKS_AT_CALLS,
            )
            for stack, count in stacks.items()
        ]


def cover_of(activities: Iterable[Activity]) -> Intervals:
    edges = [(own.start, own.end) for own in activities if own.start is not None]
    return union(*map(np.concatenate, zip(*edges, strict=True)))


def allocating(
    store: Store, tracks: Iterable[int], moments: Intervals, times: Times | None = None
) -> list[Activity]:
    """The stacks that made tensors. They are exact, where a run is too short for samples.

    Each weighs as many as its tensors or, given `times` for the moments, the time in which it made them.
    """
    if not len(moments):
        return []
    found = store.columns(
        f"SELECT frame, start FROM allocations WHERE {one_of('track', tracks)} AND frame > 0 "
        f"AND start BETWEEN {moments.start[0]} AND {moments.end[-1]} LIMIT 500000"
    )
    is_inside = moments.contains(found["start"])
    frames, index = np.unique(found["frame"][is_inside], return_inverse=True)
    piece = np.searchsorted(moments.start, found["start"][is_inside], "right") - 1
    each = None if times is None else times[piece] / np.bincount(piece)[piece]
    weights = np.bincount(index, each)
    return [
        Activity(stack.frames, SampleState.OPERATOR, weight)
        for frame, weight in zip(frames.tolist(), weights.tolist(), strict=True)
        if (stack := stack_of(store, frame)).frames
    ]


def held_to(seen: list[Activity], exact: list[Activity], whole: float) -> list[Activity]:
    """Samples, each stack with its `exact` time where that is known. The others share the rest of `whole`."""
    if (rest := max(whole - total(exact), 0)) > total(exact):
        return seen
    samples: defaultdict[object, list[Activity]] = defaultdict(list)
    for own in seen:
        samples[own.frames].append(own)
    groups = [(samples.pop(own.frames, [own]), own.weight) for own in exact]
    groups.append(([own for others in samples.values() for own in others], rest))
    return [
        own._replace(weight=own.weight * factor)
        for group, time in groups
        if (factor := time / max(total(group), 1))
        for own in group
    ]
