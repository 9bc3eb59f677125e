"""What the segments were doing.

A segment has few samples or none, and noise in each would add up wherever the longest of several counts. So
segments of one kind share theirs: those between the same two places of one process, of about one length.
"""

import numpy as np

from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.operations import NONE, Role, latest, numbered
from opscope.analysis.graph.points import Points, read_points
from opscope.analysis.graph.replay import Shares
from opscope.analysis.run.intervals import Times, union
from opscope.analysis.run.selection import process_of_tracks
from opscope.formats.kinds import Cpu, SampleState, Sleep, Wait
from opscope.reading.tables.store import Store


class Contents:
    def __init__(self, store: Store, graph: Graph, shift: Times) -> None:
        ops = graph.ops
        running = np.flatnonzero((graph.work > 0) & ~graph.is_suspended)
        moments = union(graph.since[running], ops.start[running])
        sampled = read_points(store, np.unique(ops.track[running]).tolist(), shift, moments)
        row = np.append(running, NONE)[latest(ops.track[running], graph.since[running], *sampled[:2])]
        is_inside = (row != NONE) & (sampled.time < ops.start[row])
        # A suspended task is on no thread, and its stack was recorded instead.
        asleep = np.flatnonzero(graph.is_suspended)
        suspended = Points(
            ops.track[asleep],
            ops.end[asleep],
            graph.work[asleep],
            ops.frame[asleep],
            np.full(len(asleep), SampleState.WAITING),
            np.where(ops.kind[asleep] == Wait.REQUEST, Sleep.CLIENT, Sleep.OTHER),
            np.full(len(asleep), Cpu.UNKNOWN),
        )
        self.points = Points(*map(np.append, sampled.taking(is_inside), suspended))
        self._row = np.append(row[is_inside], asleep)

        self.process = process_of_tracks(store)[ops.track]
        before, lengths = graph.previous, np.log2(np.maximum(graph.work, 1)).astype(np.int64)
        # Most kernels' launches are too close together to have a sample between them.
        site = ops.site * (ops.kind != Role.LAUNCH)
        places = numbered(self.process, _jobs(graph), ops.kind[before], site[before], ops.kind, site)
        self._kinds = [numbered(places, lengths), places]  # the most exact first
        if (site != ops.site).any():
            self._kinds.insert(0, numbered(self._kinds[0], ops.site[before], ops.site))

    def mean_of_samples(self, values: Shares) -> Shares:
        """For each segment, from a value for each of `points`."""
        return self.mean_of(self._row, values, self.points.weight)

    def of_holders(self, values: Shares) -> Shares:
        """The same values, but a wait for the GIL has that of its holder, where that is known."""
        points, process = self.points, self.process[self._row]
        holders, waiters = (
            np.flatnonzero(own)
            for own in (points.state == SampleState.PYTHON, points.sleep == Sleep.INTERPRETER)
        )
        # All the threads of a process are sampled at one moment.
        found = latest(process[holders], points.time[holders], process[waiters], points.time[waiters])
        holder = np.append(holders, 0)[found]
        is_known = (found != NONE) & (points.time[holder] == points.time[waiters])
        result = values.copy()
        result[waiters[is_known]] = values[holder[is_known]]
        return result

    def mean_of(self, rows: Times, values: Shares, weights: np.ndarray) -> Shares:
        """For each segment, from what is known of some. Other lengths count only for want of its own."""
        found = np.zeros(len(self.process))
        for kind in reversed(self._kinds):
            sums, whole = (
                np.bincount(kind[rows], own, len(kind))[kind] for own in (values * weights, weights)
            )
            found = np.where(whole > 0, sums / np.maximum(whole, 1), found)
        return found

    def share_out(self, rows: Times, times: np.ndarray) -> tuple[Shares, float]:
        """Some time of some segments, as a time for each of `points`, and the rest that no sample is for."""
        found, left = np.zeros(len(self._row)), times.astype(np.float64)
        for kind in self._kinds:
            whole = np.bincount(kind[self._row], self.points.weight, len(kind))
            asked = np.bincount(kind[rows], left, len(kind))
            found += self.points.weight * (asked / np.maximum(whole, 1))[kind[self._row]]
            left *= whole[kind[rows]] == 0
        return found, float(left.sum())


def _jobs(graph: Graph) -> Times:
    """For each segment, the function that its thread, task or pool item began with, or 0."""
    ops, rows = graph.ops, np.arange(len(graph.lane))
    is_start = (graph.previous == NONE) & np.isin(ops.kind, [Wait.AWAIT, Wait.RESUME]) & (ops.source != NONE)
    begins = np.flatnonzero(is_start | (ops.kind == Wait.BEGIN))
    return np.append(ops.frame[begins], 0)[latest(graph.lane[begins], begins, graph.lane, rows - 1)]
