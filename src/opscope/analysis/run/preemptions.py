"""Where threads lost their CPU while they were at work."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.gauges import read_gauge
from opscope.analysis.run.groups import Rows, rows_by
from opscope.analysis.run.intervals import Intervals, Times
from opscope.formats.kinds import Gauge
from opscope.reading.tables.store import Store


@dataclass(frozen=True)
class Preemptions:
    """Stretches from one edge of an operator or a phase to the next, in part of which a thread had no CPU."""

    track: Times  # in order
    start: Times
    end: Times
    lost: Times

    def __len__(self) -> int:
        return len(self.track)

    def of(self, tracks: Iterable[int]) -> "Preemptions":
        wanted = np.array(sorted(set(tracks)), self.track.dtype)
        edges = zip(
            np.searchsorted(self.track, wanted), np.searchsorted(self.track, wanted, "right"), strict=True
        )
        rows = np.concatenate([np.arange(0), *(np.arange(*own) for own in edges)])
        return Preemptions(self.track[rows], self.start[rows], self.end[rows], self.lost[rows])

    def by_thread(self, track: Times) -> Iterator[tuple["Preemptions", Rows]]:
        """Those of each of these threads that has any, with its rows in `track`."""
        rows = np.flatnonzero(np.isin(track, self.track))
        return ((self.of([own]), rows[its]) for own, its in rows_by(track[rows]).items())

    def within(self, start: Times, end: Times) -> Times:
        """The time lost in each window. One that has part of a stretch gets that part of its loss."""
        if not len(self):
            return np.zeros(len(start), np.int64)
        before, after = (np.interp(own - self.start[0], *self._running_total) for own in (start, end))
        return np.asarray(np.minimum(np.rint(after - before).astype(np.int64), end - start))

    def during(self, moments: Intervals) -> int:
        return int(self.within(moments.start, moments.end).sum())

    def per_window(self, moments: Intervals, start: Times, end: Times) -> Times:
        """The time lost during the moments, in each window."""
        if not (self and moments):
            return np.zeros(len(start), np.int64)
        earlier = np.append(0, np.cumsum(self.within(moments.start, moments.end)))

        def before(edges: Times) -> Times:
            last = (np.searchsorted(moments.start, edges, "right") - 1).clip(min=0)
            since = moments.start[last]
            return np.asarray(earlier[last] + self.within(since, edges.clip(since, moments.end[last])))

        return before(end) - before(start)

    def share_at(self, track: Times, moment: Times) -> NDArray[np.float64]:
        """The part that was lost of the stretch around each of these moments of these threads."""
        share = np.zeros(len(track))
        for its, rows in self.by_thread(track):
            stretch = np.searchsorted(its.end, moment[rows]).clip(max=len(its) - 1)
            is_inside = (its.start[stretch] < moment[rows]) & (moment[rows] <= its.end[stretch])
            share[rows] = (its.lost / (its.end - its.start))[stretch] * is_inside
        return share

    @cached_property
    def _running_total(self) -> tuple[Times, NDArray[np.float64]]:
        edges, rate = np.append(self.start, self.end) - self.start[0], self.lost / (self.end - self.start)
        order = np.argsort(edges, kind="stable")
        level = np.cumsum(np.append(rate, -rate)[order])
        return edges[order], np.append(0, np.cumsum(level[:-1] * np.diff(edges[order])))


def find_preemptions(store: Store) -> Preemptions:
    return store.derived(_read)


def _read(store: Store) -> Preemptions:
    readings = read_gauge(store, Gauge.PREEMPTED)
    order = np.lexsort([readings.value, readings.moment, readings.track])
    track, moment, total = (column[order] for column in readings)
    rows = np.flatnonzero((np.diff(track) == 0) & (np.diff(moment) > 0) & (np.diff(total) > 0))
    start, end = moment[rows], moment[rows + 1]
    return Preemptions(track[rows], start, end, np.minimum(total[rows + 1] - total[rows], end - start))
