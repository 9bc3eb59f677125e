"""A request's latency is the path that ends at its answer, through awaits, pools and queues."""

from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.batching import Batching
from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.handoffs import read_ends, read_gaps, read_handoffs
from opscope.analysis.graph.operations import NONE, Operations, Role, joined
from opscope.analysis.run.intervals import Times, union
from opscope.analysis.run.phases import read_phases
from opscope.analysis.run.selection import host_tracks, one_of, process_of_tracks, with_helpers
from opscope.formats.kinds import Phase, Wait
from opscope.reading.tables.store import Store

_MOST_OPERATIONS, _MOST_FOLLOWED = 400_000, 5_000
_HANDOFFS = 3  # a request's work is followed through so many queues in a row


class Requests(NamedTuple):
    """In the order of arrival."""

    track: Times
    task: Times
    name: Times
    start: Times
    began: Times  # its handler
    end: Times

    @property
    def dur(self) -> Times:
        return self.end - self.start


class Doing(IntEnum):
    RUNNING = 0  # a thread was at it, awake or asleep
    AWAITING = 1  # its task waited for a timer or a socket
    IN_LINE = 2  # a thread or a task that it needed was busy with something else
    GATHERING = 3  # a lane that takes several at a time was waiting for more
    LOCKED_OUT = 4  # a lock that it needed was held


class Pieces(NamedTuple):
    """They cover each request that was followed, from its arrival to its answer."""

    request: Times
    doing: Times
    track: Times
    start: Times
    end: Times
    frame: Times  # where a task was suspended, or 0 for the time of a thread

    def only(self, rows: np.ndarray) -> "Pieces":
        return Pieces(*(column[rows] for column in self))


def read_requests(store: Store) -> Requests:
    found = store.columns(
        "SELECT track, task, name, start, start + unread, start + dur FROM requests ORDER BY start"
    )
    return Requests(*(column.astype(np.int64) for column in found.values()))


def follow_requests(store: Store) -> Pieces:
    """Those during which all waits were recorded. Of very many, an even sample."""
    requests = store.derived(read_requests)
    process_of = process_of_tracks(store)
    serving = np.unique(process_of[requests.track]).tolist()
    found = []
    for process in serving:
        own = np.flatnonzero(process_of[requests.track] == process)
        found += _Walker(store, process, requests, own, process_of).walk(_MOST_FOLLOWED // len(serving) + 1)
    return Pieces(*np.array(found, np.int64).reshape(-1, len(Pieces._fields)).T)


class _Walker:
    def __init__(self, store: Store, process: int, requests: Requests, own: Times, process_of: Times) -> None:
        processes = with_helpers(store, process)
        tracks = [track for helper in processes for track in host_tracks(store, helper)]
        shift = np.zeros(len(process_of), np.int64)
        since = np.sort(read_ends(store, tracks, shift))[-_MOST_OPERATIONS:][:1]
        recorded = union(
            [int(since.sum()) * (store.row_counts["waits"] > _MOST_OPERATIONS)], [2**62]
        ) - read_gaps(store, tracks, shift)
        own = own[recorded.within(requests.start[own], requests.end[own] + 1) == requests.dur[own] + 1]
        # A loop such as uvloop's runs its tasks unseen.
        (tasks,) = store.columns(
            f"SELECT DISTINCT task FROM waits WHERE {one_of('track', tracks)} AND kind IN "
            f"({Wait.SUSPEND:d}, {Wait.FINISH:d})"
        ).values()
        has_waits = bool(store.rows(f"SELECT 1 FROM samples WHERE {one_of('track', tracks)} LIMIT 1"))
        self._own = own = own[((requests.task[own] == 0) & has_waits) | np.isin(requests.task[own], tasks)]
        self._requests = requests
        edges = Operations.of(
            np.append(requests.began[own], requests.end[own]),
            track=np.tile(requests.track[own], 2),
            task=np.tile(requests.task[own], 2),
            kind=Role.STEP,
            site=np.arange(2 * len(own)),
        )
        self._graph = graph = Graph.of(
            joined(read_handoffs(store, tracks, shift, recorded), edges), process_of, recorded, recorded
        )
        ops = graph.ops
        self._rows = graph.steps[np.argsort(ops.site[graph.steps])].reshape(2, -1)
        self._track, self._start, self._end, self._kind, self._frame, self._source = (
            column.tolist() for column in (ops.track, ops.start, ops.end, ops.kind, ops.frame, ops.source)
        )
        self._lane, self._previous, self._since, self._was_blocked, self._is_suspended = (
            column.tolist()
            for column in (graph.lane, graph.previous, graph.since, graph.was_blocked, graph.is_suspended)
        )
        following = np.full(len(graph.lane) + 1, NONE)
        following[graph.previous] = np.arange(len(graph.lane))
        self._following = following.tolist()
        batching = Batching(store, graph)
        self._taker, self._gathers = batching.takers(), batching.gathering_lanes()
        calls = [read_phases(store, helper) for helper in processes]
        self._calls = np.sort(
            np.concatenate([[2**62], *(its.start[its.phase == Phase.FORWARD] for its in calls)])
        )

    def walk(self, most: int) -> list[tuple[int, ...]]:
        chosen = np.arange(len(self._own))[:: len(self._own) // most + 1]
        return [
            (int(self._own[at]), *piece)
            for at in chosen.tolist()
            for piece in self._pieces(int(self._own[at]), *self._rows[:, at].tolist())
        ]

    def _pieces(self, request: int, first: int, last: int) -> list[tuple[int, int, int, int, int]]:
        began, arrived = self._end[first], int(self._requests.start[request])
        path = [(Doing.IN_LINE, self._track[first], arrived, began, 0, NONE)]
        row, until = last, self._end[last]
        in_line, gathering = self._time_in_queues(first, last)
        while row != NONE and until > began:
            # A batch that waits for the next request is no concern of that request's client.
            gathers = any(low < self._end[row] <= high for low, high in gathering.get(self._lane[row], ()))
            if self._was_blocked[row] and not gathers:
                # From the signal until it ran, its thread had other things to do.
                source = self._source[row]
                signal = min(max(self._end[source], began), until)
                path.append((Doing.IN_LINE, self._track[row], signal, until, 0, NONE))
                row, until = source, signal
                continue
            since = began if self._previous[row] == NONE else min(max(self._since[row], began), until)
            is_asleep = self._is_suspended[row] or (self._was_blocked[row] and self._kind[row] == Wait.RESUME)
            doing = Doing.AWAITING if is_asleep else Doing.RUNNING
            path.append(
                (doing, self._track[row], since, until, self._frame[row] * is_asleep, self._lane[row])
            )
            row, until = self._previous[row], since
        found = []
        for doing, track, start, end, frame, lane in (piece for piece in path if piece[3] > piece[2]):
            parts = [(doing, start, end)]
            spans = [*in_line, *((Doing.GATHERING, *span) for span in gathering.get(lane, ()))]
            for label, low, high in spans if lane != self._lane[last] else ():
                parts = [new for part in parts for new in _cut(part, low, high, label)]
            found += [(int(own), track, low, high, frame) for own, low, high in parts]
        return found

    def _time_in_queues(
        self, first: int, last: int
    ) -> tuple[list[tuple[Doing, int, int]], dict[int, list[tuple[int, int]]]]:
        """When its work lay in a queue or waited for a lock, and by lane, when a batch was being gathered."""
        in_line, gathering = [], defaultdict(list)
        answered, starts = self._end[last], [(first, 0)]
        while starts:
            row, depth = starts.pop()
            has_handed_on = False
            while (row := self._following[row]) != NONE and self._end[row] <= answered:
                kind, taker = self._kind[row], self._taker.get(row, NONE)
                if kind == Wait.ACQUIRE or (kind == Wait.GET and not depth):  # a lock or a semaphore
                    label = Doing.LOCKED_OUT if kind == Wait.ACQUIRE else Doing.IN_LINE
                    in_line.append((label, self._start[row], self._end[row]))
                elif kind == Wait.GET and has_handed_on:
                    break  # a worker has gone on to its next item
                has_handed_on |= kind in (Wait.PUT, Wait.SET, Wait.SEND)
                if kind == Wait.PUT and taker != NONE and depth < _HANDOFFS and self._end[taker] <= answered:
                    taken = self._end[taker]
                    in_line.append((Doing.IN_LINE, self._end[row], taken))
                    starts.append((taker, depth + 1))
                    if self._lane[taker] in self._gathers:
                        called = int(self._calls[np.searchsorted(self._calls, taken)])
                        gathering[self._lane[taker]].append((taken, min(called, answered)))
        return in_line, gathering


def _cut(part: tuple[Doing, int, int], low: int, high: int, label: Doing) -> list[tuple[Doing, int, int]]:
    doing, start, end = part
    low, high = min(max(low, start), end), max(min(high, end), start)
    if low >= high or doing in (Doing.IN_LINE, Doing.LOCKED_OUT):
        return [part]
    return [own for own in ((doing, start, low), (label, low, high), (doing, high, end)) if own[2] > own[1]]
