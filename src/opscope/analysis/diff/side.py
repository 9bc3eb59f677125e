"""One of the two runs, cut into steps."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.coverage import unknown_note
from opscope.analysis.run.intervals import union
from opscope.analysis.run.launches import as_launched
from opscope.analysis.run.machine_load import Machine, without_interruptions
from opscope.analysis.run.selection import one_of, with_helpers
from opscope.analysis.run.step_kinds import detailed_sample, sample_of
from opscope.analysis.run.steps import Steps, find_steps
from opscope.analysis.verdict.endings import find_endings
from opscope.reading.tables.store import Store

# Of a long run, only this many stretches of consecutive steps are looked into, spread evenly over it.
STRETCHES, STRETCH_STEPS = 20, 50
LEAST_LIGHT_STEPS, LEAST_DETAILED_STEPS = 20, 3

Floats = NDArray[np.float64]
Chosen = NDArray[np.bool_]
Rows = NDArray[np.intp]
Key = tuple[Hashable, ...]


class Events(NamedTuple):
    """Which events to sum, and by what."""

    table: str
    code: str  # SQL for a whole number that tells the events apart
    key: Callable[[int], Key | None]  # what a code stands for in both runs; None leaves its events out
    value: str = "own"
    dropped: str = ""  # SQL that picks the totals of such events which --keep let go


@dataclass
class Series:
    """A row for each key and a column for each step. Times are nanoseconds."""

    keys: list[Key]
    values: Floats
    counts: Floats

    def of(self, keys: Sequence[Key]) -> "Series":
        """These rows, with zeros for those that it lacks."""
        index = {key: at for at, key in enumerate(self.keys)}
        rows = np.array([index.get(key, -1) for key in keys], np.intp)
        zeros = np.zeros((1, self.values.shape[1]))
        return Series(
            list(keys), np.vstack([self.values, zeros])[rows], np.vstack([self.counts, zeros])[rows]
        )

    def regrouped(self, new_key: Callable[[Any], Key | None]) -> "Series":
        return _summed([new_key(key) for key in self.keys], self.values, self.counts)


class Side:
    def __init__(self, store: Store, label: str) -> None:
        self.store, self.label = store, label
        self.ending = next(iter(find_endings(store).findings), None)  # if it ended badly
        # A rank may have several recordings: the cycles of a schedule, or runs that were repeated.
        self.ranks: dict[int | None, list[Steps]] = {}
        for steps in find_steps(store):
            self.ranks.setdefault(store.dimensions.processes[steps.process].rank, []).append(steps)
        self._timed: Callable[[Steps], Chosen] = lambda steps: steps.is_steady
        self._is_corrected = True
        self._time_steps()

    def time_like(self, other: "Side") -> None:
        """Detail slows a step, so light steps are compared with light ones, or detailed with detailed."""
        sides = [[steps for own in side.ranks.values() for steps in own] for side in (self, other)]
        if all(own and all(_light(steps).sum() >= LEAST_LIGHT_STEPS for steps in own) for own in sides):
            self._timed = _light
        elif all(_detailed(steps).sum() >= LEAST_DETAILED_STEPS for own in sides for steps in own):
            self._timed, self._is_corrected = _detailed, False
        self._time_steps()

    def _time_steps(self) -> None:
        self._timed_rows = {
            steps.process: sample_of(self.store, steps, self._timed(steps)).stand_ins()
            for own in self.ranks.values()
            for steps in own
        }
        times = {
            rank: np.concatenate(
                [(s.true_dur if self._is_corrected else s.dur)[self._timed_rows[s.process]] for s in own]
            )
            / 1000
            for rank, own in self.ranks.items()
        }
        self.slowest_rank = max(times, key=lambda rank: np.median(times[rank]), default=None)
        self.step_us: list[float] = times[self.slowest_rank].tolist() if times else []

    @property
    def process_count(self) -> int:
        return len(self.store.dimensions.processes)

    def machine(self) -> Machine:
        """The machine's load during each step of `step_us`."""
        own = self.ranks[self.slowest_rank]
        return Machine(
            *np.hstack(
                [np.array(without_interruptions(self.store, s))[:, self._timed_rows[s.process]] for s in own]
            )
        )

    def stretches(self, rank: int | None, detailed: bool = False) -> list[tuple[Steps, Rows]]:
        """Stretches of the timed steps, or of the detailed ones. A step recurs for each it stands for."""
        found = []
        for steps in self.ranks[rank]:
            rows = self._timed_rows[steps.process]
            if detailed and _detailed(steps).any():
                rows = detailed_sample(self.store, steps).stand_ins()
            found += [
                (steps, rows[first : first + STRETCH_STEPS]) for first in range(0, len(rows), STRETCH_STEPS)
            ]
        spread = np.unique(np.linspace(0, len(found) - 1, STRETCHES).round().astype(int))
        return [found[at] for at in spread]

    @property
    def steady_count(self) -> int:
        return sum(steps.count - steps.warm_up for steps in self.ranks.get(self.slowest_rank, ()))

    @property
    def unknown_note(self) -> str | None:
        """Says so if much of the time is in steps that no detailed step stands for."""
        samples = (detailed_sample(self.store, steps) for own in self.ranks.values() for steps in own)
        return next(filter(None, map(unknown_note, samples)), None)

    def per_step(self, rank: int | None, events: Events) -> Series:
        """An event counts for the step in which it began, and a kernel for the step that launched it."""
        found = list(self._stretch_sums(rank, events))
        codes = np.unique(np.concatenate([codes for codes, _ in found]))
        sums = np.zeros((2, len(codes), sum(part.shape[2] for _, part in found)))
        first = 0
        for own_codes, part in found:
            sums[:, np.searchsorted(codes, own_codes), first : first + part.shape[2]] = part
            first += part.shape[2]
        return _summed([events.key(code) for code in codes.tolist()], sums[0], sums[1])

    def whole(self, events: Events) -> Series:
        """The whole recording as one column."""
        joined = "e JOIN tracks t ON e.track = t.id"
        rows = self.store.rows(
            f"SELECT {events.code}, sum({events.value}), count(*) FROM {events.table} {joined} GROUP BY 1"
        )
        if events.dropped:
            rows += self.store.rows(
                f"SELECT {events.code}, sum(own), sum(count) FROM dropped {joined} "
                f"WHERE {events.dropped} GROUP BY 1"
            )
        sums = np.array([row[1:] for row in rows], np.float64).reshape(-1, 2)
        return _summed([events.key(row[0]) for row in rows], sums[:, :1], sums[:, 1:])

    def _stretch_sums(self, rank: int | None, events: Events) -> Iterator[tuple[NDArray[np.int64], Floats]]:
        stepping = {steps.process for own in self.ranks.values() for steps in own}
        for steps, rows in self.stretches(rank, detailed=events.table != "samples"):
            part, column = np.unique(rows, return_inverse=True)
            others = set(with_helpers(self.store, steps.process)) - stepping
            start, end = steps.start[part], np.maximum.accumulate(steps.end[part])
            found = self.store.columns(
                f"SELECT {events.code} AS code, start, {events.value} AS value "
                f"FROM {as_launched(self.store, events.table)} e "
                f"JOIN tracks t ON e.track = t.id WHERE ({_covering(start, end)}) "
                f"AND {one_of('process', [steps.process, *others])}"
            )
            step = np.searchsorted(start, found["start"], "right") - 1
            inside = found["start"] < end[step]
            for stage in steps.interruptions.values():
                inside &= ~stage.contains(found["start"])
            codes, row = np.unique(found["code"][inside], return_inverse=True)
            cell, size = row * len(start) + step[inside], len(codes) * len(start)
            sums = np.array([np.bincount(cell, found["value"][inside], size), np.bincount(cell, None, size)])
            yield (
                codes.astype(np.int64),
                sums.astype(np.float64).reshape(2, len(codes), len(start))[..., column],
            )


def _covering(start: NDArray[np.int64], end: NDArray[np.int64]) -> str:
    cover = union(start, end)
    return (
        " OR ".join(f"start BETWEEN {a} AND {z}" for a, z in zip(cover.start, cover.end, strict=True))
        or "false"
    )


def _light(steps: Steps) -> Chosen:
    return steps.is_steady & ~steps.detailed


def _detailed(steps: Steps) -> Chosen:
    return steps.is_steady & steps.detailed


def _summed(keys: Sequence[Key | None], values: Floats, counts: Floats) -> Series:
    rows: defaultdict[Key, list[int]] = defaultdict(list)
    for at, key in enumerate(keys):
        if key is not None:
            rows[key].append(at)

    def added(matrix: Floats) -> Floats:
        return np.array([matrix[own].sum(0) for own in rows.values()]).reshape(len(rows), matrix.shape[1])

    return Series(list(rows), added(values), added(counts))
