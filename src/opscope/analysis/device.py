"""What each accelerator did with its time, and which operators gave it the work."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opscope.analysis.intervals import Intervals, Times, union
from opscope.analysis.launches import NO_LAUNCH, find_launches
from opscope.analysis.result import Result, Row
from opscope.analysis.selection import one_of
from opscope.kinds import SpanKind
from opscope.tables.store import Store
from opscope.units import counted

# A shorter gap before a kernel that was already queued is the device's own cost of starting one.
KERNEL_GAP_NS = 30_000
WORK = (SpanKind.KERNEL, SpanKind.COPY, SpanKind.COLLECTIVE_KERNEL)


@dataclass(frozen=True)
class DeviceWork:
    """The kernels and copies that one process ran on one device, ordered by start. There is at least one."""

    process: int
    device: str
    track: Times
    name: Times
    kind: Times
    start: Times
    end: Times
    launched: Times  # when the call that launched it began, or NO_LAUNCH
    operator: Times  # the name of the innermost operator around that call, or 0

    def cover(self, *kinds: SpanKind) -> Intervals:
        chosen = np.isin(self.kind, kinds)
        return union(self.start[chosen], self.end[chosen])


def device_work(store: Store) -> Iterator[DeviceWork]:
    """One process at a time, by rank, so that memory does not grow with the number of ranks."""
    processes = store.dimensions.processes
    streams: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, track in store.dimensions.tracks.items():
        streams[track.process][track.device or ""].append(number)
    kinds = np.array([0, *(name.kind for name in store.dimensions.names)], np.int64)
    is_work = f"name IN (SELECT id FROM names WHERE {one_of('kind', WORK)})"
    for process in sorted(streams, key=lambda process: (processes[process].rank or 0, process)):
        threads = streams[process].pop("", [])
        for device, tracks in sorted(streams[process].items(), key=lambda item: (len(item[0]), item[0])):
            found = store.columns(
                f"""SELECT track, name, start, start + dur AS "end", link FROM spans
                    WHERE {one_of("track", tracks)} AND {is_work}"""
            )
            order = np.lexsort([found["track"], found["end"], found["start"]])
            if len(order):
                track_of, name, start, end, link = (
                    found.pop(key)[order].astype(np.int64) for key in [*found]
                )
                launched, operator = find_launches(store, threads, link)
                yield DeviceWork(process, device, track_of, name, kinds[name], start, end, launched, operator)


def device_figures(work: DeviceWork) -> Row:
    """Times are unions over all streams, so kernels that run side by side count once."""
    window = int(work.end.max() - work.start[0])
    busy, compute = work.cover(*WORK).total, work.cover(SpanKind.KERNEL)
    communication = work.cover(SpanKind.COLLECTIVE_KERNEL)
    overlap = (compute & communication).total
    return {
        "window_us": window / 1000,
        "idle_us": (window - busy) / 1000,
        "compute_us": compute.total / 1000,
        "non_compute_us": (busy - compute.total) / 1000,
        "communication_us": communication.total / 1000,
        "memory_us": work.cover(SpanKind.COPY).total / 1000,
        "overlap_us": overlap / 1000,
        "overlap_share": overlap / communication.total if overlap else 0.0,
        **_idle_by_cause(work, np.arange(len(work.start))),
        "count": len(work.start),
    }


def by_device(store: Store) -> Result:
    rows, streams, unlaunched = [], [], 0
    kernels: dict[int, list[int]] = defaultdict(lambda: [0, 0])
    for work in device_work(store):
        process = store.dimensions.processes[work.process]
        where = {"rank": process.rank, "process": process.label, "device": work.device}
        rows.append({**where, **device_figures(work)})
        streams += [{**where, **stream} for stream in _streams(store, work)]
        unlaunched += int((work.launched == NO_LAUNCH).sum())
        pairs, index, counts = np.unique(
            work.operator << 32 | work.name, return_inverse=True, return_counts=True
        )
        totals = np.zeros(len(pairs), np.int64)
        np.add.at(totals, index, work.end - work.start)
        for pair, count, total in zip(pairs.tolist(), counts.tolist(), totals.tolist(), strict=True):
            kernels[pair][0] += count
            kernels[pair][1] += total

    warnings = []
    if not rows:
        warnings.append(
            "There is no kernel or copy on a device here: the program ran on the CPU, "
            "or its device was not traced. `--by name` shows the time on the host."
        )
    if unlaunched:
        warnings.append(
            f"No launch was recorded for {counted(unlaunched, 'device event')}: counted all the same, "
            "but tied to no operator, and the idle time before one is never put down to the host."
        )
    return Result("device", rows, warnings, {"streams": streams, "kernels": _kernel_rows(store, kernels)})


def _idle_by_cause(work: DeviceWork, events: Times) -> Row:
    """Each gap goes to one cause, judged by the event that ends it."""
    free_since = np.maximum.accumulate(work.end[events])[:-1]
    gap = np.maximum(work.start[events[1:]] - free_since, 0)
    host = work.launched[events[1:]] > free_since
    short = gap < KERNEL_GAP_NS
    causes = {"host_wait_us": host, "kernel_wait_us": ~host & short, "other_wait_us": ~host & ~short}
    return {cause: int(gap[chosen].sum()) / 1000 for cause, chosen in causes.items()}


def _streams(store: Store, work: DeviceWork) -> Iterator[Row]:
    for track in np.unique(work.track).tolist():
        events = np.flatnonzero(work.track == track)
        yield {
            "stream": store.dimensions.tracks[track].label or store.dimensions.tracks[track].tid,
            "count": len(events),
            "busy_us": union(work.start[events], work.end[events]).total / 1000,
            **_idle_by_cause(work, events),
        }


def _kernel_rows(store: Store, kernels: dict[int, list[int]]) -> list[Row]:
    names = store.dimensions.names
    rows: list[Row] = [
        {
            "operator": names[pair >> 32].name if pair >> 32 else None,
            "kernel": names[pair & 0xFFFFFFFF].name,
            "count": count,
            "total_us": total / 1000,
        }
        for pair, (count, total) in kernels.items()
    ]
    return sorted(rows, key=lambda row: (-row["total_us"], row["kernel"], row["operator"] or ""))
