"""What each accelerator did with its time, and which operators gave it the work."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.hardware.kernel_names import kernel_class, short_names
from opscope.analysis.run.device_sums import KERNEL_GAP_NS, Gap
from opscope.analysis.run.device_work import DeviceWork, device_slices
from opscope.analysis.run.kernels import WORK
from opscope.analysis.run.launches import NO_LAUNCH
from opscope.analysis.views.result import Result
from opscope.analysis.views.row import Field, Row, RowOfRank, declared
from opscope.formats.kinds import SpanKind
from opscope.reading.tables.store import Store
from opscope.units import counted, format_time


class DevicePlace(RowOfRank):
    process: Field[str]
    device: Field[str] = declared(is_name=True)


class IdleTime(Row):
    host_wait_us: Field[float] = declared("Waiting for the host")
    kernel_wait_us: Field[float] = declared("Between kernels")
    other_wait_us: Field[float] = declared("Other")


class DeviceRow(DevicePlace, IdleTime):
    window_us: Field[float]
    idle_us: Field[float]
    compute_us: Field[float]
    non_compute_us: Field[float] = declared("Only communication or copies")
    communication_us: Field[float]
    memory_us: Field[float] = declared("Copies", listed=True, optional=1)
    overlap_us: Field[float]
    overlap_share: Field[float] = declared("Overlap")
    count: Field[int]


class StreamRow(DevicePlace, IdleTime):
    stream: Field[str]
    count: Field[int]
    busy_us: Field[float]


class KernelClassRow(Row):
    class_: Field[str]
    count: Field[int]
    total_us: Field[float]


class KernelRow(KernelClassRow):
    operator: Field[str | None]
    kernel: Field[str]
    short_name: Field[str] = declared("Kernel")
    max_us: Field[float]


class DeviceDetails(Row):
    streams: Field[list[StreamRow]]
    classes: Field[list[KernelClassRow]]
    kernels: Field[list[KernelRow]]


Devices = Result[DeviceRow, DeviceDetails]


def by_device(store: Store) -> Devices:
    rows, streams, unlaunched, summed, unknown = [], [], 0, 0, 0
    kernels: dict[int, list[int]] = defaultdict(lambda: [0, 0, 0])
    for slices in device_slices(store):
        device, by_track = _Device(), defaultdict[int, _Queue](_Queue)
        for work in slices:
            device.add(work)
            for track in np.unique(work.track).tolist():
                by_track[track].add(work, work.track == track)
            unlaunched += int(work.calls[work.launched == NO_LAUNCH].sum())
            summed += int(work.calls[work.is_summed].sum())
            _sum_kernels(work, kernels)
        if by_track:
            unknown += device.unknown
            process = store.dimensions.processes[work.process]
            where = DevicePlace(rank=process.rank, process=process.label, device=work.device)
            rows.append(device.row(where))
            streams += [_stream_row(store, where, *stream) for stream in sorted(by_track.items())]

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
    if summed:
        warnings.append(
            f"Light steps kept only the sums of {counted(summed, 'kernel')}. Those count in the times "
            "of devices and streams, where overlap between streams is an estimate, and not by class."
        )
    if unknown:
        warnings.append(
            f"The kernels of {format_time(unknown / 1000)} were not recorded. "
            "That time is left out of the window."
        )
    kernel_rows = _kernel_rows(store, kernels)
    extra = DeviceDetails(streams=streams, classes=_class_rows(kernel_rows), kernels=kernel_rows)
    return Result("device", rows, extra, warnings)


class _Queue:
    """The running totals of events that are added in the order of their starts."""

    def __init__(self) -> None:
        self.count = self.busy = self.unknown = 0
        self.idle = [0, 0, 0]  # waiting for the host, between kernels, and for anything else
        self._free_since: int | None = None
        self._asked = 0

    def add(self, work: DeviceWork, chosen: NDArray[np.bool_]) -> None:
        start, end = work.start[chosen], work.end[chosen]
        if not len(start):
            return
        first = start[0] if self._free_since is None else self._free_since
        free_since = np.maximum.accumulate(np.append(first, end))
        self._free_since, free_since = int(free_since[-1]), free_since[:-1]
        self.count += int(work.calls[chosen].sum())
        self.busy += int(np.maximum(end - np.maximum(start, free_since), 0).sum())
        # Each gap goes to one cause, judged by the event that ends it.
        gap = np.maximum(start - free_since, 0)
        asked = work.asked[chosen]
        blind = work.follows_unknown(asked, self._asked)
        self._asked = max(self._asked, int(asked.max()))
        self.unknown += int(gap[blind].sum())
        causes = np.select(
            [work.gap[chosen] != Gap.UNSTATED, work.launched[chosen] > free_since, gap < KERNEL_GAP_NS],
            [work.gap[chosen], Gap.HOST, Gap.BETWEEN_KERNELS],
            Gap.OTHER,
        )
        for at, cause in enumerate((Gap.HOST, Gap.BETWEEN_KERNELS, Gap.OTHER)):
            self.idle[at] += int(gap[(causes == cause) & ~blind].sum())


class _Device:
    """Times are unions over all streams, so kernels that run side by side count once."""

    def __init__(self) -> None:
        compute, communication = (SpanKind.KERNEL,), (SpanKind.COLLECTIVE_KERNEL,)
        groups = (WORK, compute, communication, compute + communication, (SpanKind.COPY,))
        self._queues = {kinds: _Queue() for kinds in groups}

    def add(self, work: DeviceWork) -> None:
        for kinds, queue in self._queues.items():
            queue.add(work, np.isin(work.kind, kinds))

    @property
    def unknown(self) -> int:
        return self._queues[WORK].unknown

    def row(self, where: DevicePlace) -> DeviceRow:
        busy, compute, communication, either, memory = (queue.busy for queue in self._queues.values())
        everything = self._queues[WORK]
        idle, overlap = sum(everything.idle), compute + communication - either
        return DeviceRow(
            rank=where.rank,
            process=where.process,
            device=where.device,
            window_us=(busy + idle) / 1000,
            idle_us=idle / 1000,
            compute_us=compute / 1000,
            non_compute_us=(busy - compute) / 1000,
            communication_us=communication / 1000,
            memory_us=memory / 1000,
            overlap_us=overlap / 1000,
            overlap_share=overlap / communication if overlap else 0.0,
            host_wait_us=everything.idle[0] / 1000,
            kernel_wait_us=everything.idle[1] / 1000,
            other_wait_us=everything.idle[2] / 1000,
            count=everything.count,
        )


def _stream_row(store: Store, where: DevicePlace, track: int, queue: _Queue) -> StreamRow:
    stream = store.dimensions.tracks[track]
    return StreamRow(
        rank=where.rank,
        process=where.process,
        device=where.device,
        stream=stream.label or stream.tid,
        count=queue.count,
        busy_us=queue.busy / 1000,
        host_wait_us=queue.idle[0] / 1000,
        kernel_wait_us=queue.idle[1] / 1000,
        other_wait_us=queue.idle[2] / 1000,
    )


def _sum_kernels(work: DeviceWork, kernels: dict[int, list[int]]) -> None:
    pairs, index, counts = np.unique(work.operator << 32 | work.name, return_inverse=True, return_counts=True)
    totals, longest = np.zeros((2, len(pairs)), np.int64)
    np.add.at(totals, index, work.end - work.start)
    np.maximum.at(longest, index, work.end - work.start)
    for pair, count, total, most in np.column_stack([pairs, counts, totals, longest]).tolist():
        if pair:  # the pieces of sums have no name
            before = kernels[pair]
            kernels[pair] = [before[0] + count, before[1] + total, max(before[2], most)]


def _class_rows(kernels: list[KernelRow]) -> list[KernelClassRow]:
    rows: dict[str, KernelClassRow] = {}
    for kernel in kernels:
        row = rows.setdefault(kernel.class_, KernelClassRow(class_=kernel.class_, count=0, total_us=0))
        row.count += kernel.count
        row.total_us += kernel.total_us
    return sorted(rows.values(), key=lambda row: -row.total_us)


def _kernel_rows(store: Store, kernels: dict[int, list[int]]) -> list[KernelRow]:
    names = store.dimensions.names
    rows = [
        KernelRow(
            operator=names[pair >> 32].name if pair >> 32 else None,
            kernel=names[pair & 0xFFFFFFFF].name,
            short_name=short_names(store)[pair & 0xFFFFFFFF],
            class_=kernel_class(*names[pair & 0xFFFFFFFF][1:]),
            count=count,
            total_us=total / 1000,
            max_us=longest / 1000,
        )
        for pair, (count, total, longest) in kernels.items()
    ]
    return sorted(rows, key=lambda row: (-row.total_us, row.kernel, row.operator or ""))
