"""Finds steps that are rare, take much of the time, and are like none that a window of detail has held.

A window of a few steps seldom falls on one of them by chance.
"""

from collections.abc import Mapping
from typing import NamedTuple

_LEAST_SHARE = 0.05  # of the time; `explain` warns once unknown steps have a tenth
_LEAST_COUNT = 3  # fewer may never come again
_TRIES = 3  # times their mean distance; 95% of random arrivals come within that
STEPS_OF_A_SEARCH = 3  # at least: the expected one, and one on each side


class Band(NamedTuple):
    """The steps so far whose lengths lie within a factor of 1.4."""

    steps: int
    time: int
    since: int  # steps that have ended after the latest
    distance: int  # in steps, from the one before that


Bands = Mapping[int, Band]  # by number; the next one has longer steps


class Search(NamedTuple):
    """A window that stays open until it has held a step of one band."""

    band: int
    delay: int  # the steps until it opens
    most_steps: int


class StepLengths:
    def __init__(self) -> None:
        self._covered: set[int] = set()

    def note_window(self, before: Bands, after: Bands) -> None:
        for number, band in after.items():
            if number not in before or band.steps != before[number].steps:
                # Detail slows a step, so as a light one it may be in the band below.
                self._covered |= {number, number - 1}

    def give_up(self, number: int) -> None:
        self._covered |= {number - 1, number, number + 1}

    def is_covered(self, number: int) -> bool:
        return number in self._covered

    def next_search(self, start: Bands, now: Bands) -> Search | None:
        """Among the steps since the detailed `start`. Most rare ones come at a fixed distance, so it opens
        just before the next is due.
        """
        later = {number: _less(band, start.get(number)) for number, band in now.items()}
        times = {number: band.time for number, band in later.items() if number not in self._covered}
        recurring = [number for number in times if later[number].steps >= _LEAST_COUNT]
        if not recurring:
            return None
        number = max(recurring, key=times.__getitem__)
        band, time = later[number], sum(times.get(number + side, 0) for side in (-1, 0, 1))
        if time < _LEAST_SHARE * sum(own.time for own in now.values()):
            return None
        mean_distance = sum(own.steps for own in later.values()) // band.steps
        delay = (-band.since - STEPS_OF_A_SEARCH) % band.distance + 1
        return Search(number, delay, _TRIES * mean_distance)


def _less(band: Band, earlier: Band | None) -> Band:
    return band._replace(steps=band.steps - earlier.steps, time=band.time - earlier.time) if earlier else band
