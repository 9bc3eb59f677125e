"""Who takes the items of a queue, and who gathers several before going on."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.operations import NONE, Role, latest
from opscope.analysis.run.intervals import Times
from opscope.analysis.run.selection import one_of
from opscope.formats.kinds import Wait
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store

_HANDING_ON = (Wait.PUT, Wait.BEGIN, Wait.SEND, Role.STEP)


class Batching:
    def __init__(self, store: Store, graph: Graph) -> None:
        self._store, self._graph, self._ops = store, graph, graph.ops
        self._is_item = (graph.ops.kind == Wait.GET) & (graph.ops.source != NONE)

    def takers(self) -> dict[int, int]:
        """For the row of each put, the one at which its consumer has the item."""
        rows = np.flatnonzero(self._is_item)
        collected = self._collected[self._graph.lane[rows]]
        taken = np.where(collected == NONE, rows, collected)
        return dict(zip(self._ops.source[rows].tolist(), taken.tolist(), strict=True))

    def gathering_lanes(self) -> set[int]:
        """Those that have taken an item, and then took or waited for another before handing anything on."""
        ops, lane, collected = self._ops, self._graph.lane, self._collected[self._graph.lane]
        owner = np.where(collected == NONE, lane, lane[collected])
        hands_on = np.isin(ops.kind, [Wait.SET, *_HANDING_ON]) & (collected == NONE)
        # To start or cancel a task that fetches for it is not to hand anything on.
        signals = ops.source[(collected != NONE) & (ops.source != NONE) & (owner[ops.source] == owner)]
        hands_on[signals] = False
        rows = np.flatnonzero(hands_on | (ops.kind == Wait.GET) | self._waited_for_an_item)
        rows = rows[np.argsort(owner[rows], kind="stable")]
        is_item = self._is_item[rows]
        is_another = is_item[1:] & (np.diff(lane[ops.source[rows]]) != 0)
        again = is_item[:-1] & (is_another | self._waited_for_an_item[rows[1:]]) & (np.diff(owner[rows]) == 0)
        return {*owner[rows[1:][again]].tolist(), *lane[self._before_a_timeout(np.sort(rows))].tolist()}

    def _before_a_timeout(self, rows: Times) -> Times:
        """Those of the rows that are a thread's item, and the last of them before a wait of its timed out."""
        ops = self._ops
        rows = rows[ops.task[rows] == 0]
        track, start = self._store.columns(
            f"SELECT track, start FROM waits WHERE kind = {Wait.TIMEOUT:d} AND task = 0 "
            f"AND {one_of('track', np.unique(ops.track[rows[self._is_item[rows]]]).tolist())}"
        ).values()
        is_known = self._graph.windows.contains(start)
        last = latest(ops.track[rows], ops.end[rows], track[is_known], start[is_known])
        rows, start = rows[last[last != NONE]], start[is_known][last != NONE]
        is_unbroken = self._graph.windows.within(ops.end[rows], start) == start - ops.end[rows]
        return np.asarray(rows[self._is_item[rows] & is_unbroken])

    @cached_property
    def _waited_for_an_item(self) -> NDArray[np.bool_]:
        """The rows at which a task wakes in a queue's `get`."""
        dimensions, resumes = self._store.dimensions, self._ops.kind == Wait.RESUME
        functions = {
            frame: dimensions.functions[dimensions.frames[frame].function]
            for frame in np.unique(self._ops.frame[resumes]).tolist()
            if frame
        }
        at_a_queue = [
            frame
            for frame, function in functions.items()
            if function.has(FileRole.HANDOFF) and function.name.rpartition(".")[2] == "get"
        ]
        return np.asarray(resumes & np.isin(self._ops.frame, at_a_queue))

    @cached_property
    def _collected(self) -> Times:
        """For each task that only fetches an item for the one that started it, the row at which that goes on.

        Before Python 3.12, `asyncio.wait_for` makes such a task. Other lanes have NONE.
        """
        ops, lane = self._ops, self._graph.lane
        starter, collected = np.full((2, len(lane)), NONE)
        firsts = (self._graph.previous == NONE) & (ops.kind == Wait.RESUME) & (ops.source != NONE)
        starter[lane[firsts]] = lane[ops.source[firsts]]
        fetching = lane[self._is_item | self._waited_for_an_item]
        fetching = np.setdiff1d(fetching, lane[np.isin(ops.kind, _HANDING_ON)])
        fetching = np.intersect1d(fetching, lane[ops.kind == Wait.FINISH])
        rows = np.flatnonzero((ops.kind == Wait.RESUME) & (ops.source != NONE))
        waker = lane[ops.source[rows]]
        is_answer = np.isin(waker, fetching) & (starter[waker] == lane[rows])
        collected[waker[is_answer]] = rows[is_answer]
        return np.asarray(collected)
