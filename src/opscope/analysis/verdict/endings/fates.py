"""What became of each recorded process, and where its threads last were."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from opscope.analysis.run.selection import host_tracks, one_of
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.run.steps import Steps, find_steps
from opscope.analysis.run.where import Where
from opscope.formats.kinds import Origin, SampleState, Sleep, SpanKind
from opscope.formats.notes import AskedToEnd, CaughtError, CommandExit, Error, Exit, ThreadError
from opscope.reading.tables.dimensions import Frame, Name, Process
from opscope.reading.tables.store import Store

_SILENCE_NS = 120 * 10**9  # after which a process on another host is taken for dead
LAST_MOMENTS_NS = 2 * 10**9


class Sighting(NamedTuple):
    """All the samples of one thread in one stack."""

    track: int
    frames: tuple[Frame, ...]
    state: SampleState
    sleep: Sleep
    layer: int
    operator: int
    dur: int
    last: int


class Unfinished(NamedTuple):
    """A span or collective that has not ended, or with a `start` of 0, a thread's layer and operator."""

    track: int
    start: int
    name: Name | None
    layer: str | None


@dataclass(frozen=True)
class Fate:
    number: int
    process: Process
    steps: Steps | None
    last_seen: int
    error: Error | None  # that nothing caught
    exit: Exit | None

    @property
    def status(self) -> int | None:
        return self.exit.status if self.exit else None

    @property
    def is_running(self) -> bool:
        info, is_remote = self.process.info, self.process.host not in (None, os.uname().nodename)
        return not self.exit and bool(
            info["running"]
            or (is_remote and not info["ended"] and time.time_ns() - self.last_seen < _SILENCE_NS)
        )

    @property
    def is_worker(self) -> bool:
        """It does the job's work, where others only launch it or help."""
        return self.steps is not None or (self.process.rank is not None and not self.process.is_child)

    @property
    def was_killed(self) -> bool:
        """Of a helper with no status that is unknown, since helpers often end with their parent."""
        info = self.process.info
        is_open = not info["ended"] and info["state"] in ("recording", "paused") and not self.is_running
        if self.status is not None:
            return is_open and self.status < 0
        return is_open and (self.steps is not None or not self.process.is_child)

    @property
    def was_asked_to_end(self) -> bool:
        """By another process of the job, and that is why it ended."""
        return not is_root(self.process) and any(
            self.error.time_ns > asked.time_ns
            if self.error
            else self.status in (None, -asked.signal) or (self.status or 0) > 0
            for asked in self.process.read(AskedToEnd)
        )

    @property
    def label(self) -> str:
        return self.process.label


def is_root(process: Process) -> bool:
    """No recorded process started it."""
    return not process.is_child and not process.info.get("parent")


def read_fates(store: Store) -> list[Fate]:
    """Empty if all ended in order."""
    recorded = {n: own for n, own in store.dimensions.processes.items() if "ended" in own.info}
    if all(map(_ended_in_order, recorded.values())):
        return []
    steps = {own.process: own for own in find_steps(store)}
    last = dict(
        store.rows(
            """SELECT process, max(moment) FROM (
                SELECT track, start + dur AS moment FROM samples
                UNION ALL SELECT track, start + dur FROM phases
                UNION ALL SELECT track, start + dur FROM spans UNION ALL SELECT track, since FROM unfinished
            ) JOIN tracks ON track = id GROUP BY 1"""
        )
    )
    found = []
    for number, process in recorded.items():
        error = process.latest(Error)
        seen = (error and error.time_ns) or last.get(number, 0)
        found.append(Fate(number, process, steps.get(number), seen, error, process.latest(Exit)))
    return found


def _ended_in_order(process: Process) -> bool:
    errors = [error for kind in (Error, ThreadError, CaughtError) for error in process.read(kind)]
    exits = [*process.read(Exit), *process.read(CommandExit)]
    return process.info["ended"] and not errors and not any(own.status for own in exits)


def sightings(store: Store, processes: Iterable[int], since: int, until: int = 2**62) -> list[Sighting]:
    """The latest last."""
    rows = store.rows(
        "SELECT track, frame, state, sleep, layer, name, sum(dur), max(start + dur) FROM samples "
        f"JOIN tracks ON track = id WHERE {one_of('process', processes)} AND start + dur > {since} "
        f"AND start < {until} GROUP BY ALL ORDER BY 8, 1"
    )
    return [
        Sighting(track, frames, SampleState(state), Sleep(min(sleep, max(Sleep))), *rest)
        for track, frame, state, sleep, *rest in rows
        if (frames := stack_of(store, frame).frames)
    ]


def unfinished(store: Store, process: int) -> list[Unfinished]:
    """The outermost first. These are exact, where a sample may be a moment old."""
    return store.derived(_all_unfinished).get(process, [])


def _all_unfinished(store: Store) -> dict[int, list[Unfinished]]:
    dimensions, found = store.dimensions, defaultdict(list)
    for track, start, name, layer in store.rows(
        "SELECT track, since, name, layer FROM unfinished ORDER BY since"
    ):
        path = dimensions.layers[layer].name if layer else None
        own = Unfinished(track, start, dimensions.names[name] if name else None, path or None)
        found[dimensions.tracks[track].process].append(own)
    return found


class Inside(NamedTuple):
    layer: str | None
    operator: str | None
    spans: list[str]
    collective: str | None


def inside_of(store: Store, process: int, track: int) -> Inside:
    """What a thread is in the middle of. A collective may run on another thread of its process."""
    own = unfinished(store, process)
    place = next((one for one in own if one.track == track and not one.start), None)
    spans = [(one.name, one.track) for one in own if one.start and one.name]
    return Inside(
        layer=place.layer if place else None,
        operator=place.name.name if place and place.name else None,
        spans=[name.name for name, on in spans if on == track and name.kind != SpanKind.COLLECTIVE],
        collective=next((name.name for name, _ in spans if name.kind == SpanKind.COLLECTIVE), None),
    )


def leading_tracks(store: Store, process: int, steps: Steps | None) -> list[int]:
    """The thread that took the last step, or else the main one."""
    if steps:
        return [int(steps.track[-1])]
    tracks = store.dimensions.tracks
    return [own for own in host_tracks(store, process) if tracks[own].tid == tracks[own].pid]


def place_of(store: Store, sighting: Sighting | None, rank: int | None = None) -> Where:
    if sighting is None:
        return Where(rank=rank)
    functions = store.dimensions.functions
    frame = [
        sighting.frames[-1],
        *(own for own in sighting.frames if functions[own.function].origin == Origin.USER),
    ][-1]
    layer = store.dimensions.layers[sighting.layer].name if sighting.layer else None
    return Where(*functions[frame.function][:2], frame.line, layer or None, rank)


def last_sighting(store: Store, fate: Fate) -> Sighting | None:
    """Of its leading thread, in the user's code if it was there in its last moments."""
    tracks, functions = leading_tracks(store, fate.number, fate.steps), store.dimensions.functions
    seen = [
        own
        for own in sightings(store, [fate.number], fate.last_seen - LAST_MOMENTS_NS)
        if own.track in tracks
    ]
    users = [
        own for own in seen if any(functions[frame.function].origin == Origin.USER for frame in own.frames)
    ]
    return next(reversed(users or seen), None)
