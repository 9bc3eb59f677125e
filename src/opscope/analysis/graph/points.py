"""Sampled stacks as points in time."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.run.intervals import Intervals, Times
from opscope.analysis.run.selection import one_of
from opscope.reading.tables.store import Store

PERIOD_NS = 5_000_000  # the sampler's shortest
_MOST_MERGED = 10


class Points(NamedTuple):
    track: Times
    time: Times
    weight: Times  # nanoseconds
    frame: Times
    state: Times
    sleep: Times
    cpu: Times

    def taking(self, rows: np.ndarray) -> "Points":
        return Points(*(column[rows] for column in self))


def read_points(store: Store, tracks: list[int], shift: Times, moments: Intervals) -> Points:
    """A sample shows its thread at its end. A sleeping thread's are merged, and are taken apart again."""
    *columns, slept_through = store.columns(
        "SELECT track, start + dur - 1, dur, frame, state, sleep, cpu, slept_through FROM samples "
        f"WHERE {one_of('track', tracks)}"
    ).values()
    found = Points(*(column.astype(np.int64) for column in columns))
    found.time[:] += shift[found.track]
    is_near = moments.within(found.time - found.weight, found.time + 1) > 0
    count = np.where(slept_through, found.weight // PERIOD_NS, 1).clip(1, _MOST_MERGED) * is_near
    rows = np.repeat(np.arange(len(count)), count)
    earlier = np.arange(len(rows)) - np.repeat(np.cumsum(count) - count, count)
    weight = found.weight[rows] // count[rows]
    return found.taking(rows)._replace(time=found.time[rows] - earlier * weight, weight=weight)
