"""A standstill within one process: a stuck loader worker, a deadlock, or a queue that nobody serves."""

from collections import defaultdict
from typing import NamedTuple

from opscope.analysis.run.stacks import passes_through
from opscope.analysis.verdict.budget.culprits import function_of
from opscope.analysis.verdict.endings import open_waits
from opscope.analysis.verdict.endings.fates import Fate, Sighting, place_of
from opscope.analysis.verdict.endings.receiving import is_receiving
from opscope.analysis.verdict.endings.standing import Hang, Standing, stays
from opscope.analysis.verdict.finding import Finding
from opscope.formats.kinds import SampleState, Sleep
from opscope.formats.notes import LockWait, ThreadError
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store

_MOST_PLACES = 5


class _Wait(NamedTuple):
    holder: Sighting | None
    note: LockWait


def describe(
    store: Store, standing: Standing, fates: list[Fate], seen: dict[int, list[Sighting]], waited: str
) -> Hang | None:
    fate, waiting = standing.fate, standing.sighting
    if not standing.is_stuck or standing.collective or not waiting or waiting.state != SampleState.WAITING:
        return None
    rank = fate.process.rank

    def hang(cause: str, evidence: str, advice: str, culprit: Sighting) -> Hang:
        where, ranks = place_of(store, culprit, rank), [rank] * (rank is not None)
        return Hang(Finding("hang", 1, cause, evidence, advice, where, {"ranks": ranks}), [standing])

    everyone = list(_by_track(store, seen[fate.number]).values())
    threads = [own for own in everyone if own and own.state == SampleState.WAITING]
    waits = _lock_waits(store, fate, threads)
    if cycle := _cycle(waits):
        return hang(
            f"The program has been deadlocked for {waited}.",
            " ".join(_waits_for(store, own, waits[own]) for own in cycle[:_MOST_PLACES]),
            "Take locks in the same order in every thread, and never take one twice.",
            next(own for own in [waiting, *cycle] if own in cycle and not waits[own].note.is_join),
        )

    if passes_through(store, waiting.frames, FileRole.LOADER) and is_receiving(store, waiting.frames):
        for worker in (own for own in fates if own.process.is_child and own.process.rank == rank):
            for thread in filter(None, _by_track(store, seen.get(worker.number, [])).values()):
                if passes_through(store, thread.frames, FileRole.FETCH):
                    return hang(
                        f"The loop has waited {waited} for a batch.",
                        f"All that time, {worker.label} was in {place_of(store, thread, rank)}.",
                        "If that call is not just slow, give it a timeout. A lock or connection made before "
                        "the fork is a common cause.",
                        thread,
                    )
        return None

    # An idle server waits too.
    must_go_on = (fate.steps and fate.steps.basis == "optimizer") or fate.process.read(ThreadError)
    of_rank = [own for other in fates if other.process.rank == rank for own in seen.get(other.number, [])]
    if must_go_on and (chain := open_waits.follow(store, waiting, _by_track(store, of_rank))):
        return hang(*_describe_chain(store, chain, waited), chain.threads[0 if chain.is_a_cycle else -1])
    # Without earlier waits to go by, any thread might end this one.
    if not must_go_on or len(threads) < len(everyone) or any(own.sleep != Sleep.LOCK for own in threads):
        return None
    if passes_through(store, waiting.frames, FileRole.QUEUE):
        return hang(
            f"The loop has waited {waited} on a queue.",
            f"No other thread is at work. {_others(store, [own for own in threads if own != waiting])}",
            "See whether the thread that serves it has died or skipped `task_done`, and wait with a timeout.",
            waiting,
        )
    if waiting not in waits or any(own.note.will_wake for own in waits.values()):
        return None
    return hang(
        f"The loop has waited {waited} for another thread.",
        f"{_waits_for(store, waiting, waits[waiting])} No other thread is at work.",
        "Look for a lock that was never released, or that is held during a wait.",
        waiting,
    )


def _by_track(store: Store, seen: list[Sighting]) -> dict[int, Sighting | None]:
    """Where each thread stays, or None if it moves."""
    by_track: defaultdict[int, list[Sighting]] = defaultdict(list)
    for sighting in seen:
        by_track[sighting.track].append(sighting)
    return {track: stays(store, own) for track, own in by_track.items()}


def _describe_chain(store: Store, chain: open_waits.Chain, waited: str) -> tuple[str, str, str]:
    """The cause, the evidence and the advice."""
    tracks, processes = store.dimensions.tracks, store.dimensions.processes

    def name(track: int) -> str:
        is_here = tracks[track].process == tracks[chain.threads[0].track].process
        return str(tracks[track].label if is_here else processes[tracks[track].process].label)

    def place(thread: Sighting) -> str:
        return f"{name(thread.track)} {'is' if thread is root else 'waits'} in {place_of(store, thread)}"

    root = None if chain.is_a_cycle or chain.ended else chain.threads[-1]
    links = "; ".join(map(place, chain.threads[-_MOST_PLACES:]))
    if chain.is_a_cycle:
        return (
            f"The program has been deadlocked for {waited}.",
            f"Each waits for the next, and the last for one before it: {links}.",
            "One of them has skipped a put, a get or a set that another counts on. Wait with a timeout.",
        )
    if chain.ended:
        return (
            f"The loop has waited {waited} on a queue.",
            f"{links}. {name(chain.ended)}, which served that queue, has ended.",
            "See why it ended. Have it pass on an error or an end mark, and wait with a timeout.",
        )
    return (
        f"The loop has waited {waited} for {name(chain.threads[-1].track)}.",
        f"Each waits for the next, which ended its earlier waits: {links}.",
        "If that call is not just slow, give it a timeout.",
    )


def _others(store: Store, threads: list[Sighting]) -> str:
    places = [str(place_of(store, own)) for own in threads[:_MOST_PLACES]]
    return f"The others wait in {' and in '.join(places)}." if places else "It is the only one left."


def _lock_waits(store: Store, fate: Fate, threads: list[Sighting]) -> dict[Sighting, _Wait]:
    """The notes that still hold: the thread sleeps at that line, and its holder is where it was."""
    at: dict[object, Sighting] = {}
    for own in threads:
        place = function_of(store, own.frames[-1]).file, own.frames[-1].line
        at[store.dimensions.tracks[own.track].tid, place] = own
    found = {}
    for note in fate.process.read(LockWait):
        thread = at.get((str(note.thread), (note.file, note.line)))
        if thread and thread.sleep == Sleep.LOCK:
            stated = note.holder
            holder = at.get((str(stated.thread), (stated.file, stated.line))) if stated else None
            if holder or thread not in found:
                found[thread] = _Wait(holder, note)
    return found


def _cycle(waits: dict[Sighting, _Wait]) -> list[Sighting]:
    for first in waits:
        chain: list[Sighting] = []
        thread: Sighting | None = first
        while thread and thread in waits and thread not in chain:
            chain.append(thread)
            thread = waits[thread].holder
        if thread is first and not all(waits[own].note.is_join for own in chain):
            return chain
    return []


def _waits_for(store: Store, thread: Sighting, wait: _Wait) -> str:
    tracks = store.dimensions.tracks
    who = f"{tracks[thread.track].label} waits in {place_of(store, thread)}"
    if not wait.holder:
        return f"{who} for a {'thread to end' if wait.note.is_join else 'lock whose holder was not seen'}."
    holder = "it itself" if wait.holder is thread else tracks[wait.holder.track].label
    return f"{who} for {holder} to end." if wait.note.is_join else f"{who} for a lock that {holder} holds."
