"""What the pieces of requests were spent on, from the stacks that were sampled in them."""

from enum import Enum
from statistics import mode
from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.operations import numbered
from opscope.analysis.graph.points import read_points
from opscope.analysis.graph.requests import Doing, Pieces
from opscope.analysis.run.groups import rows_by
from opscope.analysis.run.intervals import union
from opscope.formats.kinds import SampleState, Sleep
from opscope.reading.tables.dimensions import Frame
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store


class Share(str, Enum):
    QUEUE = "queue"
    WORK = "work"
    WAIT = "wait"


class Spent(NamedTuple):
    share: Share
    doing: Doing
    time: float  # nanoseconds, summed over the requests
    frame: int  # the stack, or 0. For time in line, it is that of the work ahead.
    state: SampleState
    is_on_own_thread: bool  # the thread that was in the way is the one that takes requests in
    is_suspended: bool = False  # the stack is that of a task that waits for a timer or a socket


def spent_on(store: Store, pieces: Pieces, serving: set[int]) -> list[Spent]:
    """`serving` has the tracks on which requests arrive."""
    found = []
    kinds = numbered(pieces.doing, pieces.track, pieces.frame)
    shift = np.zeros(len(store.dimensions.tracks) + 1, np.int64)
    on_threads = pieces.only(pieces.frame == 0)
    points = read_points(
        store, np.unique(on_threads.track).tolist(), shift, union(on_threads.start, on_threads.end)
    )
    points_of = rows_by(points.track)
    for rows in rows_by(kinds).values():
        own = pieces.only(rows)
        doing, track, time = Doing(own.doing[0]), int(own.track[0]), float((own.end - own.start).sum())
        seen = points.taking(rows[:0] if own.frame[0] else points_of.get(track, rows[:0]))
        # A moment counts once for each request that it held up.
        held = np.searchsorted(np.sort(own.start), seen.time, "right") - np.searchsorted(
            np.sort(own.end), seen.time, "right"
        )
        seen, weight = seen.taking(held > 0), (seen.weight * held)[held > 0]
        if not weight.any():
            state = SampleState.WAITING if own.frame[0] or doing == Doing.AWAITING else SampleState.PYTHON
            found.append(
                Spent(
                    _share(doing, state, Sleep.OTHER),
                    doing,
                    time,
                    int(own.frame[0]),
                    state,
                    track in serving,
                    bool(own.frame[0]),
                )
            )
            continue
        alike = numbered(seen.frame, seen.state, seen.sleep)
        for first, part in zip(
            np.unique(alike, return_index=True)[1], np.bincount(alike, weight) / weight.sum(), strict=True
        ):
            state = SampleState(seen.state[first])
            share = _share(doing, state, Sleep(seen.sleep[first]))
            found.append(
                Spent(share, doing, time * float(part), int(seen.frame[first]), state, track in serving)
            )
    return found


def frames_that_start_the_server(store: Store) -> set[Frame]:
    """Those that a thread which takes requests in never left from its first request to its last, down to
    the handling of one. All of the server's own work is below them, so they say nothing about it."""
    found: set[Frame] = set()
    for (numbers,) in store.rows(
        """SELECT list(DISTINCT frame) FROM samples JOIN (
               SELECT track, min(start + unread) AS first, max(start + dur) AS last FROM requests GROUP BY 1
           ) USING (track)
           WHERE start + dur BETWEEN first AND last AND frame > 0 GROUP BY track"""
    ):
        stacks = [_outside_a_request(store, number) for number in numbers]
        # A stack that was too deep or could not be read has another root.
        root = mode(stack[:1] for stack in stacks)
        found |= set.intersection(*(set(stack) for stack in stacks if stack[:1] == root))
    return found


def _outside_a_request(store: Store, number: int) -> tuple[Frame, ...]:
    """Outermost first."""
    frames: list[Frame] = []
    while number:
        frames.append(frame := store.dimensions.frames[number])
        if store.dimensions.functions[frame.function].has(FileRole.REQUEST):
            frames.clear()
        number = frame.parent
    return tuple(reversed(frames))


def _share(doing: Doing, state: SampleState, sleep: Sleep) -> Share:
    is_asleep = state == SampleState.WAITING
    if doing == Doing.IN_LINE or (is_asleep and (doing == Doing.GATHERING or sleep == Sleep.INTERPRETER)):
        return Share.QUEUE
    return Share.WAIT if is_asleep else Share.WORK
