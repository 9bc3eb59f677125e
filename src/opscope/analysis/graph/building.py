"""Builds the graph around one process' steps, on that process' clock."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opscope.analysis.graph.carriers import held_by_senders
from opscope.analysis.graph.devices import Device, device_operations
from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.handoffs import read_ends, read_gaps, read_handoffs
from opscope.analysis.graph.operations import NONE, Operations, Role, joined, latest
from opscope.analysis.graph.ranks import (
    device_parts,
    ended_in_time,
    host_parts,
    rank_operations,
    waiting_since,
)
from opscope.analysis.run.clocks import track_offsets
from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.selection import process_of_tracks
from opscope.analysis.run.steps import Steps
from opscope.formats.kinds import Wait
from opscope.reading.tables.store import Store

# A longer run is judged from stretches of consecutive steps that are spread evenly over it.
MOST_OPERATIONS, _STRETCHES = 40_000, 8
_LEAST_STEPS = 16  # in such a stretch, for its queues to settle
MOST_KERNELS = 60_000  # of one rank, even if that leaves fewer steps


def shift_to(store: Store, steps: Steps) -> Times:
    """Nanoseconds to add to a time, at the index of its track."""
    offsets = track_offsets(store)
    return np.asarray(offsets - offsets[steps.track[0]])


def build_graph(store: Store, steps: Steps, with_ranks: bool, devices: Sequence[Device] = ()) -> Graph | None:
    """None if nothing waited for anything in the steady steps, or if that was not recorded.

    The first of the devices is that of these steps, and the others are other ranks'.
    """
    dimensions, shift = store.dimensions, shift_to(store, steps)
    parts = store.derived(host_parts) if with_ranks else None
    if parts is not None and not np.isin(steps.track, parts.track).any():
        parts = None
    if parts is None and not devices and not store.row_counts["waits"]:
        return None
    ranks = {None, *(dimensions.processes[own.process].rank for own in (steps, *(d.steps for d in devices)))}
    tracks = [
        n for n, own in dimensions.tracks.items() if parts or dimensions.processes[own.process].rank in ranks
    ]
    to_own = -int(track_offsets(store)[steps.track[0]])
    ends, gaps = read_ends(store, tracks, shift), read_gaps(store, tracks, shift)
    if parts:
        ends = np.append(ends, np.repeat(parts.end + to_own, 3))  # a part is three operations
    if devices:
        ends, gaps = np.append(ends, devices[0].work.asked), gaps | devices[0].work.unwatched
    marks = np.unique(np.append(steps.start[steps.steady], steps.end[steps.steady]))
    windows = _choose_windows(steps, marks, gaps, ends)
    if devices:
        windows = _with_few_kernels(windows, marks, devices[0])
    if not windows:
        return None
    # What the first steps use was made before them.
    margin = (windows.end - windows.start) // 2
    recorded = union(windows.start - margin, windows.end + 1 + _lag_at(windows.end, devices)) - gaps
    handoffs = read_handoffs(store, tracks, shift, recorded)
    edges = _step_operations(steps, windows, handoffs)
    found = [handoffs, _with_devices(store, devices, windows, handoffs, edges) if devices else edges]
    if parts:
        parts = parts.taking(recorded.contains(parts.start + to_own) & recorded.contains(parts.end + to_own))
        others = joined(handoffs, edges)
        parts = ended_in_time(parts, others.track, others.start - to_own)
        found.append(rank_operations(parts, waiting_since(store, parts), to_own))
    graph = Graph.of(joined(*found), process_of_tracks(store), windows, recorded)
    return replace(graph, held=held_by_senders(store, graph, shift))


def build_device_graph(store: Store, device: Device, start: int, end: int) -> Graph:
    """One process as a single thread that takes a single step, for where its steps form no loop."""
    windows = _with_few_kernels(union([start], [end]), np.array([start, end]), device)
    edges = Operations.of(np.append(windows.start, windows.end), track=device.host, kind=Role.STEP, site=NONE)
    ops = _with_devices(store, [device], windows, edges.taking([]), edges)
    return Graph.of(
        ops, process_of_tracks(store), windows, union(ops.end.min(keepdims=True), [ops.end.max() + 1])
    )


def _choose_windows(steps: Steps, marks: Times, gaps: Intervals, ends: Times) -> Intervals:
    """Consecutive steps of which all waits are known. `marks` are the edges of steps."""
    is_one_thread = bool((steps.track == steps.track[0]).all())
    whole = (steps.cover(steps.steady) if is_one_thread else union(marks[:1], marks[-1:])) - gaps
    first, last = np.searchsorted(marks, whole.start), np.searchsorted(marks, whole.end, "right") - 1
    first, last = first[first < last], last[first < last]
    inside = union(marks[first], marks[last])
    if not (total := int(inside.contains(ends).sum())):
        return union()
    # The edges of steps are operations too.
    starts = np.flatnonzero(inside.contains(marks))
    if (total := total + len(starts)) <= MOST_OPERATIONS:
        return inside
    affordable = MOST_OPERATIONS * len(starts) // total
    count = int(np.clip(affordable // _LEAST_STEPS, 1, _STRETCHES))
    size = max(affordable // count, _LEAST_STEPS)
    at = (((np.arange(count) + 0.5) * len(starts) / count).astype(np.intp) - size // 2).clip(min=0)
    return inside & union(marks[starts[at]], marks[starts[(at + size).clip(max=len(starts)) - 1] + 1])


def _with_few_kernels(windows: Intervals, marks: Times, device: Device) -> Intervals:
    """Each ends early if it has more than its part of them: with a step, unless its first is too long."""
    asked = np.append(np.sort(device.work.asked), marks[-1])
    reach = np.searchsorted(asked, windows.start) + MOST_KERNELS // max(len(windows), 1)
    limit = np.where(reach < len(asked) - 1, asked.take(reach, mode="clip"), windows.end)
    whole = marks[np.searchsorted(marks, limit, "right") - 1]
    return union(windows.start, np.minimum(windows.end, np.where(whole > windows.start, whole, limit)))


def _lag_at(times: Times, devices: Sequence[Device]) -> Times | int:
    """How much later the first device has run what was launched until then."""
    if not devices:
        return 0
    work = devices[0].work
    order = np.argsort(work.asked, kind="stable")
    done = np.append(0, np.maximum.accumulate(work.end[order]))[np.searchsorted(work.asked[order], times)]
    return np.asarray(np.maximum(done - times, 0))


def _with_devices(
    store: Store, devices: Sequence[Device], windows: Intervals, handoffs: Operations, edges: Operations
) -> Operations:
    """The edges of the steps, all the devices' lanes, and the collectives between those."""
    own = devices[0].steps
    shift, step = shift_to(store, own), int(np.median(own.end - own.start))
    # Another rank's host may be ahead or behind, and the first kernels queue behind earlier ones.
    lag = _lag_at(windows.start, devices), _lag_at(windows.end, devices)
    moments = union(windows.start - step - lag[0], windows.end + lag[1] * bool(devices[1:]))
    found = [device_operations(store, devices[0], 0, moments, handoffs, edges)]
    for device in devices[1:]:
        starts = device.steps.start + shift[device.host]
        marks = Operations.of(starts[moments.contains(starts)], track=device.host, kind=Role.LAUNCH)
        found.append(device_operations(store, device, int(shift[device.host]), moments, handoffs, marks))
    whole = joined(*found)
    if not devices[1:]:
        return whole
    parts, to_own = store.derived(device_parts), -int(track_offsets(store)[devices[0].host])
    ends = whole.taking(whole.kind == Role.KERNEL)
    kernel = latest(ends.track, ends.end, parts.track, parts.end + to_own)
    parts = parts.taking((kernel != NONE) & (np.append(ends.end, 0)[kernel] == parts.end + to_own))
    # A collective's wait lies just within its kernel, whose own segment is then next to nothing.
    return joined(whole, rank_operations(parts._replace(end=parts.end - 1), parts.start, to_own))


def _step_operations(steps: Steps, windows: Intervals, handoffs: Operations) -> Operations:
    """On the task that its thread was running. A server's steps are only the calls of its model."""
    track, time = np.tile(steps.track, 2), np.append(steps.start, steps.end)
    if (steps.track == steps.track[0]).all():  # a window may end within a step that has too many kernels
        track, time = np.append(track, np.full(len(windows), track[0])), np.append(time, windows.end)
    is_inside = union(windows.start, windows.end + 1).contains(time)
    track, time = np.unique(np.array([track, time])[:, is_inside], axis=1)
    running = (Wait.RESUME, Wait.REQUEST)
    switches = handoffs.taking(np.isin(handoffs.kind, [*running, Wait.SUSPEND, Wait.FINISH]))
    task = np.append(switches.task * np.isin(switches.kind, running), 0)
    found = task[latest(switches.track, switches.end, track, time)]
    return Operations.of(time, track=track, task=found, kind=Role.STEP, site=NONE)
