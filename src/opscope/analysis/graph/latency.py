"""What the pieces of requests were spent on, from the stacks that were sampled in them."""

from enum import Enum
from statistics import mode
from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.operations import numbered
from opscope.analysis.graph.points import Points, read_points
from opscope.analysis.graph.requests import Doing, Pieces, read_requests
from opscope.analysis.run.engines import Engine
from opscope.analysis.run.groups import rows_by
from opscope.analysis.run.intervals import Times, union
from opscope.analysis.run.selection import one_of
from opscope.analysis.run.steps import find_steps
from opscope.formats.kinds import Cpu, Phase, SampleState, Sleep
from opscope.formats.nesting import find_innermost, of_rows
from opscope.reading.tables.dimensions import Frame
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store

_PAUSES = (Phase.COMPILE, Phase.GC, Phase.OPSCOPE)


class Share(str, Enum):
    QUEUE = "queue"
    WORK = "work"
    WAIT = "wait"


class Spent(NamedTuple):
    share: Share
    doing: Doing
    time: float  # nanoseconds, summed over the requests
    frame: int  # the stack, or 0 if none was sampled. For time in line, it is that of the work ahead.
    state: SampleState
    is_on_own_thread: bool  # the thread that was in the way is the one that takes requests in
    is_suspended: bool = False  # the stack is that of a task that waits for a timer or a socket
    phase: Phase = Phase.NONE  # one of `_PAUSES`
    cpu: Cpu = Cpu.UNKNOWN
    moments: Times = np.zeros(0, np.int64)  # at which it was seen


def spent_on(store: Store, pieces: Pieces) -> list[Spent]:
    requests = store.derived(read_requests)
    serving, found = set(requests.track[requests.task != 0].tolist()), []
    points, held = _points_in(store, pieces)
    pool = _pools(store, pieces)
    # A moment counts once for each request that it held up.
    seen_in = {doing: rows_by(pool[points.track] * (count > 0)) for doing, count in held.items()}
    phase = _pauses_at(store, points)
    for rows in rows_by(numbered(pieces.doing, pool[pieces.track], pieces.frame)).values():
        own = pieces.only(rows)
        doing, track, time = Doing(own.doing[0]), int(own.track[0]), float((own.end - own.start).sum())
        if (frame := int(own.frame[0])) or (here := seen_in[doing].get(pool[track])) is None:
            state = SampleState.WAITING if frame or doing == Doing.AWAITING else SampleState.PYTHON
            share = _share(doing, state, Sleep.OTHER)
            found.append(Spent(share, doing, time, frame, state, track in serving, bool(frame)))
            continue
        seen, weight = points.taking(here), (points.weight * held[doing])[here]
        for alike in rows_by(numbered(seen.frame, seen.state, seen.sleep, seen.cpu, phase[here])).values():
            first = alike[0]
            state, sleep = _doing(store, seen.taking(alike)), Sleep(seen.sleep[first])
            found.append(
                Spent(
                    _share(doing, state, sleep),
                    doing,
                    time * float(weight[alike].sum() / max(weight.sum(), 1)),
                    int(seen.frame[first]),
                    state,
                    track in serving,
                    phase=Phase(phase[here[first]]),
                    cpu=Cpu(seen.cpu[first]),
                    moments=seen.time[alike],
                )
            )
    return found


def _points_in(store: Store, pieces: Pieces) -> tuple[Points, dict[Doing, Times]]:
    """The samples of the pieces' threads, and for each kind of piece how many each sample lies in."""
    pieces = pieces.only(pieces.frame == 0)
    shift = np.zeros(len(store.dimensions.tracks) + 1, np.int64)
    points = read_points(store, np.unique(pieces.track).tolist(), shift, union(pieces.start, pieces.end))
    held = {}
    for doing in Doing:
        own = pieces.only(pieces.doing == doing)
        # Sorted by thread and time, each piece raises the count at its start and lowers it at its end.
        change = np.repeat([1, -1, 0], [len(own.track), len(own.track), len(points.track)])
        track, time = np.r_[own.track, own.track, points.track], np.r_[own.start, own.end, points.time]
        order, count = np.lexsort([time, track]), np.zeros(len(change), np.int64)
        count[order] = np.cumsum(change[order])
        held[doing] = count[change == 0]
    return points, held


def _pools(store: Store, pieces: Pieces) -> Times:
    """At the index of each track, the one that it shares its samples with.

    Most threads that serve one request or connection are never sampled, so the others stand for them.
    """
    requests, pool = store.derived(read_requests), np.arange(len(store.dimensions.tracks) + 1)
    tracks, served = np.unique(np.unique([pieces.track, pieces.request], axis=1)[0], return_counts=True)
    for alike in (tracks[served == 1], requests.track[requests.task == 0]):
        alike = np.setdiff1d(alike, requests.track[requests.task != 0])
        pool[alike] = alike[:1]
    return pool


def _pauses_at(store: Store, points: Points) -> Times:
    track, start, dur, phase = store.derived(_pauses)
    return of_rows(phase, find_innermost(track, start, dur, points.track, points.time))


def _pauses(store: Store) -> list[Times]:
    query = f"SELECT track, start, dur, phase FROM phases WHERE {one_of('phase', _PAUSES)}"
    return list(store.columns(f"{query} ORDER BY track, start, dur DESC").values())


def _doing(store: Store, seen: Points) -> SampleState:
    """The state of samples that are alike. A wait for an engine's own threads is the model's work."""
    engine = store.derived(_engines).get(store.dimensions.tracks[int(seen.track[0])].process)
    is_waiting = (seen.state[0], seen.sleep[0]) == (SampleState.WAITING, Sleep.LOCK)
    if engine and is_waiting and _is_in_a_call(store, int(seen.frame[0])) and engine.is_waited_for(seen.time):
        return SampleState.OPERATOR
    return SampleState(seen.state[0])


def _is_in_a_call(store: Store, frame: int) -> bool:
    """As against at a queue or a condition of Python's."""
    return not store.dimensions.functions[store.dimensions.frames[frame].function].has(FileRole.HANDOFF)


def _engines(store: Store) -> dict[int, Engine]:
    return {steps.process: Engine(store, steps) for steps in find_steps(store)}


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
    if doing in (Doing.IN_LINE, Doing.LOCKED_OUT) or (
        is_asleep and (doing == Doing.GATHERING or sleep == Sleep.INTERPRETER)
    ):
        return Share.QUEUE
    return Share.WAIT if is_asleep else Share.WORK
