"""The edges between ranks: collectives, sends and receives."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.operations import NONE, Operations, Role, joined, latest, numbered
from opscope.analysis.graph.points import PERIOD_NS, read_points
from opscope.analysis.run.clocks import track_offsets
from opscope.analysis.run.collectives import match_collectives
from opscope.analysis.run.intervals import Times, union
from opscope.analysis.run.selection import is_on_device, names_of_kind
from opscope.analysis.run.stacks import passes_through, stack_of
from opscope.analysis.run.step_parts import computing
from opscope.analysis.run.steps import find_steps
from opscope.formats.kinds import SampleState, Sleep, SpanKind
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store


class Parts(NamedTuple):
    """Each rank's part in each collective or message that another rank's was found for, on one clock."""

    rank: Times
    track: Times  # of the thread or stream that waits for it
    site: Times
    start: Times
    end: Times
    number: Times  # shared by the parts of one
    peer: Times  # the other rank of a message, or NONE
    is_send: np.ndarray

    def taking(self, rows: np.ndarray) -> "Parts":
        return Parts(*(column[rows] for column in self))


def host_parts(store: Store) -> Parts:
    return _parts(store, on_device=False)


def device_parts(store: Store) -> Parts:
    return _parts(store, on_device=True)


def _parts(store: Store, on_device: bool) -> Parts:
    found = store.derived(match_collectives)
    start, end = (own + track_offsets(store)[found.track] for own in (found.start, found.end))
    is_stream = is_on_device(store)[found.track]
    is_kernel = is_stream | ~np.isin(found.name, names_of_kind(store, SpanKind.COLLECTIVE))
    site = -(found.name << 32 | found.detail)
    track = found.track if on_device else _waiting_tracks(store)[found.track]
    parts = Parts(found.rank, track, site, start, end, found.number, found.peer, found.is_send)
    return parts.taking((is_kernel == on_device) & (found.rank >= 0) & (found.number >= 0))


def name_of_site(site: Times) -> Times:
    return -site >> 32


def _waiting_tracks(store: Store) -> Times:
    """A collective runs on a thread of its backend's. It is the stepping thread that waits for it."""
    leads = {steps.process: int(steps.track[0]) for steps in find_steps(store)}
    return np.array([0, *(leads.get(own.process, number) for number, own in store.dimensions.tracks.items())])


def ended_in_time(parts: Parts, track: Times, time: Times) -> Parts:
    """A backend wakes the thread that waits for a future before it ends the span, and may lose its CPU to it.

    So a part was over if, late in its span and with all ranks there, its thread was seen at something else:
    on that `track`, at that `time`.
    """
    following = latest(track, -time, parts.track, -last_arrivals(parts) - 1)
    seen = np.append(time, 0)[following]
    is_over = (following != NONE) & (seen <= parts.end) & (parts.end - seen < seen - parts.start)
    return parts._replace(end=np.where(is_over, seen - 1, parts.end))


def last_arrivals(parts: Parts) -> Times:
    arrived = np.full(parts.number.max(initial=0) + 1, np.iinfo(np.int64).min)
    np.maximum.at(arrived, parts.number, parts.start)
    return np.asarray(arrived[parts.number])


def waiting_since(store: Store, parts: Parts, by_line: bool = False) -> Times:
    """When each part's thread began to wait for it. Until then it went on with its own work.

    Samples say how much of the time since the thread's last call it slept, and it slept last. With
    `by_line`, all time in a line that waits counts as sleep: a thread that is woken may wait for a CPU there.
    """
    tracks, times = np.tile(parts.track, 2), np.append(parts.start, parts.end)
    before = latest(tracks, times, parts.track, parts.end - 1)
    since = np.where(before == NONE, parts.start, times[before])
    length, offsets = parts.end - since, track_offsets(store)
    if not store.row_counts["samples"]:
        for track in np.unique(parts.track).tolist():
            own, shift = parts.track == track, offsets[track]
            since[own] += computing(store, [track]).within(since[own] - shift, parts.end[own] - shift)
        return since
    points = read_points(store, np.unique(parts.track).tolist(), offsets, union(since, parts.end))
    part = latest(parts.track, since, points.track, points.time)
    is_inside = (part != NONE) & (points.time < parts.end[part])
    points, part = points.taking(is_inside), part[is_inside]
    is_asleep = (points.sleep == Sleep.LOCK) | (
        (points.state == SampleState.WAITING) & (points.sleep == Sleep.UNKNOWN)
    )
    if by_line:
        stacks = {frame: stack_of(store, frame).frames for frame in np.unique(points.frame).tolist()}
        calls = [frame for frame, own in stacks.items() if passes_through(store, own, FileRole.COLLECTIVE)]
        is_asleep = np.isin(points.frame, np.append(points.frame[is_asleep], calls))
    kind = numbered(parts.track, parts.site, np.log2(np.maximum(length, 1)).astype(np.int64))
    awake, seen = (np.bincount(kind[part], points.weight * own, len(kind)) for own in (~is_asleep, 1))
    return np.asarray(since + (length * (awake / (seen + PERIOD_NS))[kind]).astype(np.int64))


def host_waits(store: Store) -> Times:
    """The same for all of `host_parts`."""
    return waiting_since(store, store.derived(host_parts))


def _arrivals(parts: Parts) -> Times:
    """A span begins a moment after its call takes effect, so one that waited long may end just before it."""
    order = np.lexsort([parts.end, parts.number])
    first = order[np.searchsorted(parts.number[order], parts.number)]
    has_waited = parts.start - parts.end[first] < (parts.end - parts.start)[first]
    return np.where(has_waited, np.minimum(parts.start, parts.end[first] - 3), parts.start)


def rank_operations(parts: Parts, since: Times, shift: int = 0) -> Operations:
    """A part ends after every arrival that came before its end. A lane of meetings keeps those edges few."""
    parts = parts._replace(start=_arrivals(parts))
    count, arrival = len(parts.start), parts.start + shift
    issues = Operations.of(arrival, track=parts.track, kind=Role.ISSUE, site=parts.site)
    meetings = Operations.of(arrival + 1, task=parts.number, kind=Role.MEETING)
    waits = Operations.of(
        np.maximum(parts.end + shift, arrival + 2),
        start=since + shift,
        track=parts.track,
        kind=np.where(parts.peer == NONE, Role.COLLECTIVE, Role.MESSAGE),
        site=parts.site,
    )
    met = latest(parts.number, meetings.end, parts.number, waits.end - 1)
    # Of a batch that ends at once, the part whose peer came last is the one that was waited for.
    order = np.argsort(-meetings.end[met], kind="stable")
    whole = joined(issues, meetings, waits.taking(order))
    whole.source[count : 2 * count] = np.arange(count)
    whole.source[2 * count :] = count + met[order]
    return whole
