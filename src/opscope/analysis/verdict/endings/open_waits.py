"""Follows a wait that has not ended to the threads that should end it: those that did so before."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.handoffs import read_ends, read_handoffs
from opscope.analysis.graph.operations import NONE
from opscope.analysis.run.clocks import track_offsets
from opscope.analysis.run.intervals import union
from opscope.analysis.run.selection import one_of
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.verdict.budget.culprits import users_frames
from opscope.analysis.verdict.endings.fates import Sighting
from opscope.formats.kinds import SampleState, Sleep, Wait
from opscope.reading.tables.dimensions import Frame
from opscope.reading.tables.store import Store

_MOST_OPERATIONS = 20_000  # the newest

_Site = tuple[Frame, ...]  # the stack of a call that waits


class Suppliers(NamedTuple):
    """Who ended the earlier waits at one site."""

    tracks: set[int]
    jobs: set[int]  # the functions that those threads began with, for a thread that has taken another's place
    is_a_queue: bool


class Chain(NamedTuple):
    """Each thread waits for the next. The last is stuck by itself, unless one of these says otherwise."""

    threads: list[Sighting]
    is_a_cycle: bool = False  # the last waits for one of the others
    ended: int = 0  # the track of a thread that the last waits for, and that is gone


def follow(store: Store, first: Sighting, threads: dict[int, Sighting | None]) -> Chain | None:
    """None if nothing is known of its wait, or if that leads to a thread at work or an idle server.

    `threads` has where each living thread stays, by track, or None for one that moves.
    """
    known = _suppliers(store, {store.dimensions.tracks[track].process for track in threads})
    chains, reached, ends = [[first]], {first.track}, list[Chain]()
    for chain in chains:
        last = chain[-1]
        if last.sleep == Sleep.CLIENT:
            return None
        suppliers = _at(store, known[last.track], last) if last.state == SampleState.WAITING else None
        if not suppliers:
            ends.append(Chain(chain))
            continue
        living = [
            track
            for track, own in threads.items()
            if track != last.track
            and (track in suppliers.tracks or (own and _job(store, own.frames) in suppliers.jobs))
        ]
        if not living and not suppliers.is_a_queue:
            return None  # each earlier wait was for a thread of its own, and this one's is not known
        ends += [] if living else [Chain(chain, ended=max(suppliers.tracks))]
        for track in living:
            if not (thread := threads[track]):
                return None
            if thread in chain:
                ends.append(Chain(chain, is_a_cycle=True))
            elif track not in reached:
                reached.add(track)
                chains.append([*chain, thread])
    # Idle workers wait for the loop that waits for them. That is a deadlock only if nothing else explains it.
    best = min(ends, key=lambda own: own.is_a_cycle, default=None)
    return best if best and (best.ended or best.threads[1:]) else None


def _at(store: Store, sites: dict[_Site, Suppliers], thread: Sighting) -> Suppliers | None:
    """A sample is deeper than the call that waits, and a library's loop may wait at several of its lines."""
    place = users_frames(store, thread.frames)
    found = [
        own
        for site, own in sites.items()
        if (users_frames(store, site) == place if place else site == thread.frames[: len(site)])
    ]
    if not found:
        return None
    tracks, jobs, are_queues = zip(*found, strict=True)
    return Suppliers(set().union(*tracks), set().union(*jobs), all(are_queues))


def _suppliers(store: Store, processes: set[int]) -> defaultdict[int, dict[_Site, Suppliers]]:
    """By the track that waited. Tasks are left out, since a suspended one is on no thread."""
    found = defaultdict[int, dict[_Site, Suppliers]](dict)
    tracks = [track for (track,) in store.rows(f"SELECT id FROM tracks WHERE {one_of('process', processes)}")]
    shift = track_offsets(store)
    if not len(ends := np.sort(read_ends(store, tracks, shift))[-_MOST_OPERATIONS:]):
        return found
    ops = read_handoffs(store, tracks, shift, union(ends[:1], ends[-1:] + 1))
    rows = np.flatnonzero(
        (ops.source != NONE) & (ops.task == 0) & (ops.frame != 0) & (ops.track[ops.source] != ops.track)
    )
    source = ops.source[rows]
    edges = np.column_stack(
        [ops.track[rows], ops.frame[rows], ops.kind[rows], ops.track[source], ops.frame[source]]
    )
    for track, frame, kind, supplier, its_frame in np.unique(edges, axis=0).tolist():
        fresh = Suppliers(set(), set(), kind in (Wait.GET, Wait.PUT, Wait.RECEIVE))
        own = found[track].setdefault(stack_of(store, frame).frames, fresh)
        own.tracks.add(supplier)
        own.jobs.update(filter(None, [_job(store, stack_of(store, its_frame).frames)]))
    return found


def _job(store: Store, frames: tuple[Frame, ...]) -> int:
    """The program's function that a thread was started with. 0 for a main thread, and for a library's."""
    own = users_frames(store, frames)
    return own[0].function if own and own[0] != frames[0] else 0
