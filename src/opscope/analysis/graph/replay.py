"""How long the steps take once some segments are shorter."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope import _importer
from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.operations import NONE, Role
from opscope.analysis.run.intervals import Times
from opscope.formats.kinds import Wait

Shares = NDArray[np.float64]

_AVERAGED = 6  # steps at each end of a window: several workers deliver in bursts


class _Window(NamedTuple):
    rows: Times  # what its steps needed, and its first step did not
    steps: Times  # their ends, as places in `rows`
    links: Times  # previous, source and guard of each, likewise. NONE is the start of time.
    last_mark: int  # the place of the last step's end on the host
    first_start: int  # that of the first kernel's start, if the window has only one thread and its device
    backlog: int  # how far that device was behind when the window began


class Replay:
    """Replays just the operations that the steps of a window needed, as if every queue began empty.

    What happened to be queued then cannot hide a slow producer, so the pace is that of a long run.
    """

    def __init__(self, graph: Graph, work: Times | None = None) -> None:
        """`work` is the length of each segment, if not that of the graph."""
        ops = graph.ops
        self._graph, self._work = graph, graph.work if work is None else work
        # A lane that nobody is known to have started begins when it did, counted from the stepping lane.
        is_new = (graph.previous == NONE) & ~graph.is_join
        self._source = np.where(is_new & (ops.source == NONE), graph.on_stepping_lane(), ops.source)
        arrived = ops.end[self._source]
        self._lag = (ops.end - np.where(is_new, arrived, np.maximum(arrived, ops.start))) * (
            self._source != NONE
        )
        # Waking takes time only after a wait. Moving data between processes always does.
        self._own = self._lag * (~is_new & (graph.crosses | ~graph.was_blocked))
        self._own = np.minimum(self._own, _usual_cost(graph))
        # A backend's thread moves a collective's data. That takes as long if the wait for it begins sooner.
        beside = np.flatnonzero((ops.kind == Role.COLLECTIVE) & ~is_new & (self._source != NONE))
        self._lag[beside] = (ops.end - arrived)[beside]
        edges = zip(graph.windows.start.tolist(), graph.windows.end.tolist(), strict=True)
        self._windows = [self._window(start, end) for start, end in edges]

    @cached_property
    def has_other_lanes(self) -> bool:
        """Whether the steps need anything but their own lane."""
        return any(len(np.unique(self._graph.lane[own.rows])) > 1 for own in self._windows)

    def gain(self, cut: Shares, cut_of_waits: Shares | None = None) -> float:
        """The share of the time that is saved if those shares of the segments, and of the waits, are gone."""
        return 1 - self.length(cut, cut_of_waits) / max(self._unchanged, 1)

    def length(self, cut: Shares, cut_of_waits: Shares | None = None) -> float:
        work = self._work * (1 - cut)
        waited = np.ones(len(cut)) if cut_of_waits is None else 1 - cut_of_waits
        return sum(self._length(own, work, self._ends(own, work, waited)) for own in self._windows)

    def path(self, cut: Shares) -> Shares:
        """The time of each segment on the critical path that is left, across all ranks."""
        work, found = self._work * (1 - cut), np.zeros(len(cut))
        for window in self._windows:
            done, rows = self._ends(window, work, np.ones(len(cut))), window.rows
            previous, source, _ = window.links.T
            has_waited = done[:-1] > done[previous] + work[rows] + self._own[rows] + 1
            earlier = np.where(has_waited | (previous == NONE), source, previous)
            own = rows[_needed_by(int(window.steps[-1]), earlier, earlier) & ~has_waited]
            found[own] = work[own]
        return found

    @cached_property
    def _unchanged(self) -> float:
        return self.length(np.zeros(len(self._work)))

    def _window(self, start: int, end: int) -> _Window:
        graph, ops = self._graph, self._graph.ops
        marks = graph.steps_in(start, end)
        steps = graph.finishes[np.searchsorted(graph.steps, marks)]
        by_first, by_last = (_needed_by(int(row), graph.previous, self._source) for row in steps[[0, -1]])
        rows = np.flatnonzero(by_last & ~by_first)
        place = np.full(len(graph.lane) + 1, NONE)
        place[rows] = np.arange(len(rows))
        links = np.column_stack([place[own[rows]] for own in (graph.previous, self._source, ops.guard)])
        starts = np.flatnonzero(ops.kind[rows] == Role.START)
        is_alone = len(starts) and not (graph.is_handoff | graph.is_between_ranks)[rows].any()
        backlog = int(ops.end[steps[0]] - ops.end[marks[0]])
        return _Window(
            rows, place[steps[1:]], links, place[marks[-1]], starts[0] if is_alone else NONE, backlog
        )

    def _ends(self, window: _Window, work: Shares, waited: Shares) -> Shares:
        """One more than the rows, so that NONE finds the start of time."""
        done = np.zeros(len(window.rows) + 1)
        saved = self._work - work
        # A sender that has less to do holds up its messages less.
        gone = (saved / np.maximum(self._work, 1))[self._source]
        kept = 1 - gone * self._graph.held / np.maximum(self._lag, 1)
        lag = self._lag * kept - self._saved_in_line(saved)
        lengths = np.column_stack([own[window.rows] for own in (work, self._own * kept, lag, waited)])
        _importer.replay(window.links, lengths, done)
        return done

    def _saved_in_line(self, saved: Shares) -> Shares:
        """A task that has been woken waits for the other tasks of its thread, so it gains what they save."""
        graph, ops, found = self._graph, self._graph.ops, np.zeros(len(saved))
        for running, waiting in self._event_loops:
            edges = np.column_stack([graph.since[running], ops.start[running]]).ravel() - ops.end[0]
            sums = np.append(0, np.repeat(np.cumsum(saved[running]), 2)[:-1])
            end = ops.end[waiting] - ops.end[0]
            found[waiting] = np.interp(end, edges, sums) - np.interp(end - self._lag[waiting], edges, sums)
        return found

    @cached_property
    def _event_loops(self) -> list[tuple[Times, Times]]:
        """For each thread with tasks, the segments in which they ran, and the rows at which they woke."""
        graph, ops = self._graph, self._graph.ops
        is_task = (ops.task != 0) & (ops.track != 0)
        runs, wakes = is_task & ~graph.is_suspended & (graph.work > 0), is_task & (ops.kind == Wait.RESUME)
        return [
            (np.flatnonzero(runs & (ops.track == track)), np.flatnonzero(wakes & (ops.track == track)))
            for track in np.unique(ops.track[runs]).tolist()
        ]

    def _length(self, window: _Window, work: Shares, done: Shares) -> float:
        ends = done[window.steps]
        if window.first_start != NONE:
            # No queue has to fill, so each step counts. Earlier kernels hide the time until the first launch.
            return float(
                max(done[window.last_mark], ends[-1] - min(done[window.first_start], window.backlog))
            )
        # The first steps also pay for filling the queues.
        count, few = len(ends), min(max(len(ends) // 4, 1), _AVERAGED)
        pace = (ends[-few:].mean() - ends[:few].mean()) / (count - few) if count > 1 else ends[0]
        return max(float(pace) * count, self._busiest_loop(window.rows, work))

    def _busiest_loop(self, rows: Times, work: Shares) -> float:
        """The tasks of one thread cannot run at once."""
        return max((float(work[np.intersect1d(own, rows)].sum()) for own, _ in self._event_loops), default=0)


def _needed_by(last: int, previous: Times, source: Times) -> NDArray[np.bool_]:
    marked = np.arange(len(previous)) == last
    _importer.mark_needed(previous, source, marked)
    return np.asarray(marked)


def _usual_cost(graph: Graph) -> Times:
    """For a handoff that waited for another process, the time of those at its line that did not."""
    ops, found = graph.ops, np.full(len(graph.lane), np.iinfo(np.int64).max)
    rows = np.flatnonzero(graph.crosses & graph.is_handoff)
    for site in np.unique(ops.site[rows]).tolist():
        own = rows[ops.site[rows] == site]
        if len(ready := own[~graph.was_blocked[own]]):
            found[own[graph.was_blocked[own]]] = np.median(ops.end[ready] - ops.start[ready])
    return found
