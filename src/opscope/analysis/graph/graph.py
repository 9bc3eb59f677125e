"""Operations in the order of time, linked along their lanes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.graph.operations import NONE, Operations, Role, latest, numbered
from opscope.analysis.run.intervals import Intervals, Times
from opscope.formats.kinds import Wait

_BETWEEN_RANKS = (Role.MEETING, Role.COLLECTIVE, Role.MESSAGE)
_JOINS = (Role.MEETING, Role.JOIN, Role.DONE)


@dataclass(frozen=True)
class Graph:
    """A row is an operation together with the segment before it. Every edge leads to a later row."""

    ops: Operations
    lane: Times
    previous: Times  # the row before it on its lane, or NONE
    since: Times  # when its segment began. It ends when the operation starts.
    is_suspended: NDArray[np.bool_]  # the segment is a task's wait for a timer or a socket
    is_unexplained: NDArray[np.bool_]  # it ends with a wait that has no edge
    crosses: NDArray[np.bool_]  # its edge comes from another process
    windows: Intervals  # each begins and ends with a STEP
    held: Times  # for so long before its end, the next work of its source's lane held up the handover

    @classmethod
    def of(cls, ops: Operations, process_of: Times, windows: Intervals, recorded: Intervals) -> "Graph":
        """`process_of` is indexed by track. All waits are known in the `recorded` moments."""
        ops = ops.taking(np.argsort(ops.end, kind="stable"))
        rows = np.arange(len(ops.end))
        ops.source[ops.source >= rows] = NONE
        order = np.lexsort([ops.task, ops.track])
        stretch = np.searchsorted(recorded.start, ops.end, "right")
        follows = np.diff(numbered(ops.track, ops.task, stretch)[order]) == 0
        follows &= ops.kind[order][:-1] != Wait.FINISH  # its number may pass to a new thread or task
        lane, previous = np.zeros_like(rows), np.full(len(rows), NONE)
        lane[order] = np.cumsum(np.append(0, ~follows))[: len(rows)]
        previous[order[1:][follows]] = order[:-1][follows]

        has_edge = ops.source != NONE
        since = np.where(previous == NONE, ops.start, ops.end[previous])
        is_suspended = np.isin(ops.kind, [Wait.RESUME, Wait.REQUEST]) & ~has_edge & (previous != NONE)
        is_unexplained = np.isin(ops.kind, [Wait.GET, Wait.AWAIT, Wait.RECEIVE]) & ~has_edge
        # Without an edge, a wait is time of the lane's own.
        is_join = np.isin(ops.kind, _JOINS)
        ops.start[:] = np.where(has_edge & ~is_join, ops.start.clip(since, ops.end), ops.end)
        since = np.where(is_join, ops.end, np.minimum(since, ops.start))
        crosses = has_edge & (process_of[ops.track] != process_of[ops.track[ops.source]])
        return cls(ops, lane, previous, since, is_suspended, is_unexplained, crosses, windows, 0 * rows)

    @cached_property
    def work(self) -> Times:
        return self.ops.start - self.since

    @cached_property
    def steps(self) -> Times:
        return np.flatnonzero(self.ops.kind == Role.STEP)

    @cached_property
    def finishes(self) -> Times:
        """For each of `steps`, the row at which all the work before it is done."""
        on_device = np.flatnonzero(self.ops.kind == Role.DONE)
        return on_device if len(on_device) else self.steps

    @cached_property
    def is_join(self) -> NDArray[np.bool_]:
        return np.isin(self.ops.kind, _JOINS)

    @cached_property
    def is_one_loop(self) -> bool:
        """Whether the steps of each window follow each other on one lane."""
        window = np.searchsorted(self.windows.start, self.ops.end[self.steps], "right")
        return bool((np.diff(self.lane[self.steps])[np.diff(window) == 0] == 0).all())

    @cached_property
    def is_between_ranks(self) -> NDArray[np.bool_]:
        return np.isin(self.ops.kind, _BETWEEN_RANKS)

    @cached_property
    def was_blocked(self) -> NDArray[np.bool_]:
        """Whether it really waited for its source. A new lane always has."""
        ops = self.ops
        return np.asarray(
            (ops.source != NONE) & ((ops.end[ops.source] > ops.start) | (self.previous == NONE))
        )

    @cached_property
    def is_handoff(self) -> NDArray[np.bool_]:
        """Between threads, tasks or processes, as against ranks and devices."""
        return np.asarray(self.ops.kind < Role.STEP)

    def steps_in(self, start: int, end: int) -> Times:
        return self.steps[(self.ops.end[self.steps] >= start) & (self.ops.end[self.steps] <= end)]

    def on_stepping_lane(self) -> Times:
        """For each row, the latest earlier one on the lane of the step before it, or NONE."""
        rows = np.arange(len(self.lane))
        step = np.append(NONE, self.steps)[np.searchsorted(self.steps, rows)]
        return np.where(step == NONE, NONE, latest(self.lane, rows, self.lane[step], rows - 1))
