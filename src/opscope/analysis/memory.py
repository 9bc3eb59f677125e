"""Live tensor memory over time, and what was alive at its peak."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from opscope.analysis.intervals import Times
from opscope.analysis.owners import find_owners
from opscope.analysis.result import Result, Row
from opscope.analysis.selection import Selection, one_of, selected
from opscope.tables.schema import STILL_ALIVE
from opscope.tables.store import Store

NO_MEMORY = (
    "There is no tensor memory in this recording. `opscope run` records it for PyTorch and MXNet when "
    "`memory` is not left out of --only. A torch.profiler trace needs profile_memory=True. For the Python "
    "heap and NumPy, record with --python and use --by function."
)
_ONLY_TOTALS = (
    "This source gives the live bytes of a device but not its single tensors, so owners are unknown."
)
_DROPPED = "Memory covers only the events that were kept: the run's peak may have come earlier."


@dataclass(frozen=True)
class LiveBytes:
    """One device's memory in one process, in equal stretches of time from `start` to `end`."""

    process: int
    device: int  # in `names`
    start: int
    end: int
    highest: Times  # in each stretch, so that no peak is missed
    peak: int
    peak_at: int  # the first moment of it
    last: int
    has_tensors: bool  # False when the source has only a counter


_ALLOCATED_LEVELS = """
    WITH alive AS ({alive}), changes AS (
        SELECT process, device, start AS moment, bytes FROM alive
        UNION ALL SELECT process, device, freed, -bytes FROM alive WHERE freed < high
    )
    SELECT process, device, moment,
        sum(sum(bytes)) OVER (PARTITION BY process, device ORDER BY moment ROWS UNBOUNDED PRECEDING) AS live
    FROM changes GROUP BY process, device, moment
"""
_STRETCHES = """
    WITH levels AS MATERIALIZED (
        SELECT process, device, moment, greatest(live, 0)::BIGINT AS live FROM ({levels})
    ),
    extents AS (
        SELECT process, device, min(moment) AS low, max(moment) AS high, max(live) AS peak
        FROM levels GROUP BY ALL
    )
    SELECT process, device, low, high, peak,
        least(floor((moment - low) / (high - low + 1) * {points})::INTEGER, {points} - 1) AS stretch,
        max(live), arg_max(live, moment), min(moment) FILTER (live = peak)
    FROM levels JOIN extents USING (process, device) GROUP BY ALL ORDER BY ALL
"""


def live_bytes(store: Store, selection: Selection | None = None, points: int = 100) -> list[LiveBytes]:
    """Each device of each process, the highest peak first. A window has what was alive as it opened."""
    found = []
    if store.row_counts["allocations"] and (alive := _alive_in(store, selection)):
        found += _stretches(store, _ALLOCATED_LEVELS.format(alive=alive), points, has_tensors=True)
    storage = [number for number, name in store.dimensions.names.items() if name.category == "Device Storage"]
    if storage and store.row_counts["counters"]:
        counted = f"""
            SELECT process, name AS device, start AS moment, max(value) AS live
            FROM {selected(store, "counters", selection)} JOIN tracks ON track = id
            WHERE {one_of("name", storage)} AND abs(value) < 9e18
                AND NOT {one_of("process", {live.process for live in found})} GROUP BY ALL
        """
        found += _stretches(store, counted, points, has_tensors=False)
    return sorted(found, key=lambda live: (-live.peak, live.process, live.device))


def by_memory(store: Store, selection: Selection | None = None) -> Result:
    """The owners at each device's peak, and at the end of a process that was killed."""
    devices = live_bytes(store, selection)
    result = Result("memory", extra={"devices": [_describe(store, live) for live in devices]})
    moments = [
        (live, moment, at)
        for live in devices
        for moment, at in (("peak", live.peak_at), ("end", live.end))
        if live.has_tensors and (moment == "peak" or _was_cut_short(store, live.process))
    ]
    answers = find_owners(store, [(live.process, live.device, at) for live, _, at in moments])
    for (live, moment, _), rows in zip(moments, answers, strict=True):
        result.rows += [{**_identify(store, live), "moment": moment, **row} for row in rows]
    if not devices:
        result.warnings.append(NO_MEMORY)
    elif not all(live.has_tensors for live in devices):
        result.warnings.append(_ONLY_TOTALS)
    if devices and store.row_counts["dropped"]:
        result.warnings.append(_DROPPED)
    return result


def _alive_in(store: Store, selection: Selection | None) -> str | None:
    columns = "SELECT t.process, device, freed, bytes"
    source = "FROM allocations JOIN tracks t ON track = t.id"
    if selection is None:
        return f"{columns}, start, {STILL_ALIVE} AS high {source} WHERE freed >= start"
    windows = ", ".join(
        "({}, {}::BIGINT, {}::BIGINT)".format(process, *(window or (-STILL_ALIVE, STILL_ALIVE)))
        for process, window in selection.windows.items()
    )
    return windows and (
        f"{columns}, greatest(start, low) AS start, high {source} "
        f"JOIN (VALUES {windows}) w(process, low, high) ON t.process = w.process "
        "WHERE CASE WHEN start < high THEN freed >= greatest(start, low) ELSE false END"
    )


def _stretches(store: Store, levels: str, points: int, has_tensors: bool) -> list[LiveBytes]:
    by_device = defaultdict(list)
    for row in store.rows(_STRETCHES.format(levels=levels, points=int(points))):
        by_device[row[:5]].append(row[5:])
    found = []
    for (process, device, start, end, peak), stretches in by_device.items():
        highest = np.zeros(points, np.int64)
        for stretch, most, last, _ in stretches:
            highest[stretch] = max(highest[stretch], most)
            highest[stretch + 1 :] = last
        peak_at = min(moment for *_, moment in stretches if moment is not None)
        found.append(LiveBytes(process, device, start, end, highest, peak, peak_at, last, has_tensors))
    return found


def _was_cut_short(store: Store, process: int) -> bool:
    return not store.complete and not store.dimensions.processes[process].info.get("ended", False)


def _identify(store: Store, live: LiveBytes) -> Row:
    process = store.dimensions.processes[live.process]
    device = store.dimensions.names[live.device].name.removeprefix("Memory: ") if live.device else "unknown"
    return {"process": process.label, "pid": process.pid, "rank": process.rank, "device": device}


def _describe(store: Store, live: LiveBytes) -> Row:
    return {
        **_identify(store, live),
        "peak_bytes": live.peak,
        "peak_at_us": (live.peak_at - live.start) / 1000,
        "end_bytes": live.last,
        "window_us": (live.end - live.start) / 1000,
        "live_bytes": live.highest.tolist(),
    }
