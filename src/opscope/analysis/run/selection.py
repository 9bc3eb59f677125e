"""The part of a recording that a question is asked of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.formats.kinds import SpanKind
from opscope.reading.tables.roles import NameRole
from opscope.reading.tables.store import ALL_TIME, Store

Window = tuple[int, int]  # nanoseconds; holds its start and not its end


class Weights(NamedTuple):
    """An event counts `factor` times if it begins between that `since` and the next."""

    since: Times
    factor: NDArray[np.float64]

    def at(self, moments: Times) -> NDArray[np.float64]:
        if not len(self.since):
            return np.ones(len(moments))
        return self.factor[np.maximum(np.searchsorted(self.since, moments, "right") - 1, 0)]


@dataclass(frozen=True)
class Selection:
    """Some processes, by number, each with a window of time or None for all of it.

    An event is selected, whole, if it starts in the window of its process. A sample stands for a stretch of
    time, and counts with the part of it that is selected.
    """

    windows: Mapping[int, Window | None]
    only: Mapping[int, Intervals] = field(default_factory=dict)  # for some processes, the parts of the window
    weights: Mapping[int, Weights] = field(default_factory=dict)  # see `weight_in`
    weighs_all_spans: bool = True  # if False, spans that light steps record too keep a weight of 1

    @classmethod
    def of(cls, processes: Iterable[int], window: Window | None = None) -> "Selection":
        return cls(dict.fromkeys(processes, window))

    def holds(self, process: int, moments: Times) -> NDArray[np.bool_]:
        if process not in self.windows:
            return np.zeros(len(moments), np.bool_)
        low, high = self.windows[process] or ALL_TIME
        inside = (moments >= low) & (moments < high)
        return inside & self.only[process].contains(moments) if process in self.only else inside


def all_processes(store: Store) -> Selection:
    return Selection.of(number for number, _ in store.dimensions.processes.items())


def weight_in(selection: Selection | None) -> str:
    """SQL for how many events a row of `selected` stands for. Samples have no weight."""
    return "weight" if selection and selection.weights else "1"


def selected(store: Store, table: str, selection: Selection | None) -> str:
    """SQL for the selected rows of an event table, to stand after FROM."""
    if selection is None:
        return table
    if table == "samples":
        return _clipped_samples(_with_processes(store, table, selection), _table_of_parts(store, selection))
    if selection.only or selection.weights:
        return _selected_parts(store, table, selection)
    timeless = table == "dropped"  # nobody knows when those happened, so no window holds them
    windows = [
        "({}, {}::BIGINT, {}::BIGINT)".format(process, *(window or (-(2**63) + 1, 2**63 - 1)))
        for process, window in selection.windows.items()
        if window is None or not timeless
    ]
    if not windows:
        return f"(SELECT * FROM {table} WHERE false)"
    # CASE keeps the planner from choosing a range join over the much faster one on tracks.
    inside = "true" if timeless else "CASE WHEN e.start >= w.low THEN e.start < w.high ELSE false END"
    of_tracks = f"FROM tracks JOIN (VALUES {', '.join(windows)}) v(process, low, high) USING (process)"
    return f"(SELECT e.* FROM {table} e JOIN ({of_tracks}) w ON e.track = w.id WHERE {inside})"


def _selected_parts(store: Store, table: str, selection: Selection) -> str:
    if table == "dropped":
        whole = selected(store, table, Selection({} if selection.only else selection.windows))
        return f"(SELECT *, 1 AS weight FROM {whole})"
    return (
        f"(SELECT e.* EXCLUDE (process), w.weight FROM {_with_processes(store, table, selection)} e "
        f"ASOF JOIN {_table_of_parts(store, selection)} w "
        "ON e.process = w.process AND e.start >= w.low WHERE e.start < w.high)"
    )


def _with_processes(store: Store, table: str, selection: Selection) -> str:
    """An ASOF join sorts its rows before it drops any, so those of other ranks must go first."""
    tracks = np.flatnonzero(np.isin(process_of_tracks(store), list(selection.windows)))
    theirs = f"(FROM {table} WHERE {one_of('track', tracks)})"
    return f"(SELECT e.*, process FROM {theirs} e JOIN tracks ON track = id)"


def _clipped_samples(samples: str, parts: str) -> str:
    """A sample's selected time is that before its end, less that before its start."""
    return f"""(SELECT * FROM (
        SELECT e.* EXCLUDE (process) REPLACE (
            z.before + least(e.start + e.dur, z.high) - z.low
            - coalesce(a.before + least(e.start, a.high) - a.low, 0) AS dur
        ) FROM {samples} e
        ASOF LEFT JOIN {parts} a ON e.process = a.process AND e.start >= a.low
        ASOF JOIN {parts} z ON e.process = z.process AND e.start + e.dur >= z.low
    ) WHERE dur > 0)"""


def _table_of_parts(store: Store, selection: Selection) -> str:
    """A row for each selected stretch of each process, with the selected time `before` it."""
    defined = store.derived(_tables_of_parts)
    if id(selection) not in defined:
        rows, factors = [np.zeros((4, 0), np.int64)], [np.zeros(0)]
        for process, window in selection.windows.items():
            parts = union(*([edge] for edge in window or ALL_TIME))
            parts &= selection.only.get(process, parts)
            low, high, factor = parts.start, parts.end, np.ones(len(parts))
            if weights := selection.weights.get(process):
                cuts = weights.since[np.diff(weights.factor, prepend=0) != 0]
                cuts = np.setdiff1d(cuts[parts.contains(cuts)], low)
                low, high = np.sort(np.append(low, cuts)), np.sort(np.append(high, cuts))
                factor = weights.at(low)
            before = np.append(0, np.cumsum(high[:-1] - low[:-1]))[: len(low)]
            rows.append(np.array([np.full(len(low), process), low, high, before]))
            factors.append(factor)
        columns = dict(zip(("process", "low", "high", "before"), np.hstack(rows), strict=True))
        store.define(f"parts_{id(selection)}", columns | {"weight": np.concatenate(factors)})
        defined[id(selection)] = selection  # kept alive, so its id is not reused
    return f"parts_{id(selection)}"


def _tables_of_parts(store: Store) -> dict[int, Selection]:
    return {}


def one_of(column: str, numbers: Iterable[int]) -> str:
    """An SQL condition that holds where the column has one of the numbers."""
    listed = sorted(map(int, numbers))
    if not listed:
        return "false"
    if listed[-1] - listed[0] == len(set(listed)) - 1:
        return f"({column} BETWEEN {listed[0]} AND {listed[-1]})"
    # The range lets DuckDB skip the other processes' rows unread.
    return f"({column} BETWEEN {listed[0]} AND {listed[-1]} AND {column} IN ({', '.join(map(str, listed))}))"


def names_of_kind(store: Store, *kinds: SpanKind) -> list[int]:
    return [number for number, name in store.dimensions.names.items() if name.kind in kinds]


def names_in_role(store: Store, role: NameRole, *kinds: SpanKind) -> list[int]:
    """The names that have the role and one of `kinds`, or any kind if none is given."""
    names = store.dimensions.names.items()
    return [number for number, name in names if (name.kind in kinds or not kinds) and name.has(role)]


def process_of_tracks(store: Store) -> Times:
    """The process of each track, at the index of that track."""
    return np.array([0, *(track.process for track in store.dimensions.tracks)])


def is_on_device(store: Store) -> np.ndarray:
    """At the index of each track."""
    return np.array([False, *(bool(own.device) for own in store.dimensions.tracks)])


def cover_of_spans(store: Store, tracks: list[int], condition: str) -> Intervals:
    found = store.columns(f"SELECT start, dur FROM spans WHERE {one_of('track', tracks)} AND {condition}")
    return union(found["start"], found["start"] + found["dur"])


def all_tracks(store: Store, process: int) -> list[int]:
    """The threads of a process and the streams of its devices."""
    return [number for number, track in store.dimensions.tracks.items() if track.process == process]


def host_tracks(store: Store, process: int) -> list[int]:
    return list(store.derived(_host_tracks_by_process).get(process, ()))


def _host_tracks_by_process(store: Store) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for number, track in store.dimensions.tracks.items():
        if track.device is None:
            found.setdefault(track.process, []).append(number)
    return found


def with_helpers(store: Store, process: int) -> list[int]:
    """A process and the children of its rank, such as its DataLoader workers."""
    processes = store.dimensions.processes
    rank = processes[process].rank
    return [process, *(n for n, p in processes.items() if n != process and p.is_child and p.rank == rank)]
