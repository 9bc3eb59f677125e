"""Where a process spent a standstill, and whether it was stuck there or at work."""

from collections import Counter
from typing import NamedTuple

from opscope.analysis.run.selection import host_tracks
from opscope.analysis.run.stacks import passes_through
from opscope.analysis.run.where import Where
from opscope.analysis.verdict.endings.fates import Fate, Sighting, leading_tracks, place_of
from opscope.analysis.verdict.finding import Finding
from opscope.formats.kinds import Origin, SampleState
from opscope.formats.notes import CollectiveWait
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store

_MOST_LINES = 4  # of a loop that only spins
_DEVICE_THREAD = "pt_autograd_"


class Standing(NamedTuple):
    """Of the leading thread of one process."""

    fate: Fate
    sighting: Sighting | None  # None if it was gone
    is_stuck: bool
    collective: str | None = None  # that it waits in
    group: frozenset[int] | None = None  # the ranks of that, if they are known and not all

    @property
    def rank(self) -> int:
        return self.fate.process.rank or 0


def stays(store: Store, seen: list[Sighting]) -> Sighting | None:
    """Where a thread is stuck: nearly all of its time is in a few lines, and in no long job of a library."""
    places: Counter[Where] = Counter()
    for sighting in seen:
        places[place_of(store, sighting)] += sighting.dur
    heaviest = max(seen, key=lambda sighting: sighting.dur, default=None)
    is_still = sum(dur for _, dur in places.most_common(_MOST_LINES)) >= 0.9 * sum(places.values())
    is_busy = heaviest and passes_through(store, heaviest.frames, FileRole.LONG_JOB)
    return heaviest if is_still and not is_busy else None


def standing_of(store: Store, fate: Fate, seen: list[Sighting], running: str | None) -> Standing:
    """`running` is a collective on the backend's own thread, as after `async_op=True` or in backward."""
    tracks = leading_tracks(store, fate.number, fate.steps)
    own = [sighting for sighting in seen if sighting.track in tracks]
    if not (sighting := stays(store, own)):
        return Standing(fate, own[-1] if own else None, not own)
    threads = store.dimensions.tracks
    of_devices = [
        n for n in host_tracks(store, fate.number) if str(threads[n].label).startswith(_DEVICE_THREAD)
    ]
    if (
        of_devices
        and sighting.state == SampleState.WAITING
        and passes_through(store, sighting.frames[-1:], FileRole.AUTOGRAD)
    ):
        # A device's backward pass runs on a thread of autograd's, and its caller sleeps whatever that does.
        theirs = [own for own in seen if own.track in of_devices]
        if not theirs:  # it is in compiled code
            return Standing(fate, sighting, True, running)
        if not (inner := stays(store, theirs)):
            return Standing(fate, theirs[-1], False)
        sighting = inner._replace(frames=sighting.frames + inner.frames)
    collective = _collective(store, sighting, running)
    note = fate.process.latest(CollectiveWait)
    group = frozenset(note.ranks) if note and note.ranks and note.collective == collective else None
    return Standing(fate, sighting, True, collective, group)


def _collective(store: Store, sighting: Sighting, running: str | None) -> str | None:
    functions = [store.dimensions.functions[frame.function] for frame in sighting.frames]
    if called := next((own.name for own in functions if own.has(FileRole.COLLECTIVE)), None):
        return called
    if sighting.state not in (SampleState.WAITING, SampleState.OPERATOR):
        return None
    if running:
        return running
    innermost = functions[-1]
    if innermost.origin == Origin.USER:
        return None
    if innermost.has(FileRole.AUTOGRAD) and sighting.state == SampleState.WAITING:
        return "a collective of backward"
    return innermost.name if innermost.has(FileRole.PARALLEL) else None


class Hang(NamedTuple):
    finding: Finding
    waiters: list[Standing]  # as against those that they wait for
