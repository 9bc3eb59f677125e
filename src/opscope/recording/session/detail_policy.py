"""Chooses the steps that are recorded in detail, so that a long run costs next to nothing.

A run starts detailed. Once that has used up its first allowance, detail comes in short windows, paid for
from an allowance that grows with the square root of the time. A change in the program earns a window early.
Steps of a length that no window has seen get one at once, since no other detailed step can stand for them.
If they are rare, it waits for one of them. All times here are seconds.
"""

import math
import random
from collections import defaultdict
from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

from opscope.recording.session.step_lengths import STEPS_OF_A_SEARCH, Bands, Search, StepLengths

COST_OF_AN_EVENT = 0.35e-6
FIRST_ALLOWANCE = 0.5
LATER_ALLOWANCE = 0.005  # times the square root of the seconds since light steps began

STEPS_WITH_SHAPES = 4  # at the start
_MOST_EVENTS_WITH_SHAPES = 200_000
_FREE_SHAPES_RATE = 20_000  # events a second; with fewer, shapes cost too little to be turned off
_WINDOWS_PER_SHAPES = 4

_STEPS_PER_WINDOW, _STEPS_PER_WINDOW_OF_SERVER = 2, 12
_LONGEST_OVERRUN = 0.25  # the cost that a window may run up while it waits for the end of a step
_COST_WITHOUT_STEPS, _LONGEST_WITHOUT_STEPS = 0.005, 2.0  # either ends a window that no step will
_SLOWER = 1.3
_SECONDS_OF_NEW_PACE, _MOST_STEPS_OF_NEW_PACE = 0.05, 24  # the window for a new length of step
_LONGEST_DELAY = 2.0  # of a window that waits for a rare step; no other opens meanwhile
_MORE_MEMORY = 1.05, 1 << 20  # a factor and bytes
_DENSE_SAMPLING = 10
_SAMPLING_SHARE, _SAMPLING_SHARE_OF_SLOW_STEP = 0.002, 0.03


class Level(IntEnum):
    LIGHT = 0
    OPERATORS = 1
    SHAPES = 2


_ONE_STEP_WITH_SHAPES = [(Level.SHAPES, 1), (Level.OPERATORS, None)]


class Reading(NamedTuple):
    """Running totals, and the live tensor bytes."""

    time: float
    steps: int
    events: int
    other_cost: float = 0  # of the engines' profilers, of switching, and of the gauges in detailed steps
    tensor_bytes: int = 0
    is_server: bool = False  # several threads take steps
    bands: Bands = MappingProxyType({})
    source: int = 0  # the optimizer or model that ends the steps

    @property
    def cost(self) -> float:
        return self.events * COST_OF_AN_EVENT + self.other_cost


class DetailPolicy:
    """Call `poll` several times a second, and `at_step_end` once `steps_to_wait` more steps have ended.

    Either may change `detail`. Without `is_sparing`, every step is detailed and only shapes come and go.
    `share` scales the allowances.
    """

    def __init__(self, start: Reading, is_sparing: bool, share: float = 1) -> None:
        self.detail = Level.SHAPES
        self.is_sparing = is_sparing
        self.steps_to_wait: int | None = STEPS_WITH_SHAPES
        self._plan: list[tuple[Level, int | None]] = []  # what follows each wait, with the next wait
        self._share = share
        self._random = random.Random()  # its own, so that the program's random numbers stay as they were
        self._start = self._polled = self._stepped = self._opened = self._tempo_since = start
        self._went_light: Reading | None = None
        self._loop_began = start.time  # once there is a step, its end: imports may take long
        self._price = 0.0  # what must be saved up for the next window
        self._windows = 0
        self._step_time: float | None = None
        # Each differs from the others by `_SLOWER`, so a run has few, and their windows cost little.
        self._paces_seen: defaultdict[int, list[float]] = defaultdict(list)  # by source
        self._new_pace: float | None = None
        self._lengths = StepLengths()
        self._search: Search | None = None
        self._opened_at_a_step = False
        self._recent_bytes: list[int] = []
        self._known_bytes: int | None = None
        self._is_new = self._was_overdue = False

    def poll(self, now: Reading) -> None:
        self._follow_program(now)
        if self.detail is Level.LIGHT:
            self._consider_window(now)
        elif self._went_light is None or not self.is_sparing:
            self._watch_start(now)
        else:
            self._watch_window(now)
        self._polled = now

    def at_step_end(self, now: Reading) -> None:
        self.steps_to_wait = None
        if self.detail is Level.LIGHT:
            self._opened_at_a_step = True
        elif self._went_light and self._opened_at_a_step:
            self._lengths.note_window(self._opened.bands, now.bands)
        if self._search:
            self._go_on_searching(self._search, now)
        elif self._plan:
            detail, self.steps_to_wait = self._plan.pop(0)
            self._switch(detail, now)
        elif self.detail is Level.SHAPES and self._is_busy(self._stepped_or_start(now), now):
            self.detail = Level.OPERATORS
        if self.detail is Level.OPERATORS and not self._plan and not (self._went_light and self.is_sparing):
            # Up to half of a run can be warm-up, so shapes return each time that the steps have doubled.
            self._plan = list(_ONE_STEP_WITH_SHAPES)
            self.steps_to_wait = max(now.steps - self._start.steps - 1, 1)

    def stop_sparing(self) -> None:
        self.is_sparing, self._plan, self._search, self.steps_to_wait = False, [], None, 1
        self.detail = max(self.detail, Level.OPERATORS)

    def sample_period(self, now: float, cost_of_a_sample: float) -> float:
        """Stacks are sampled more rarely as the run goes on, except in a step that is overdue."""
        age = now - self._start.time
        if not self.is_sparing or (self._went_light is None and now - self._loop_began < _DENSE_SAMPLING):
            return 0
        if self._was_overdue and self._step_time is not None and now - self._stepped.time < 2:
            return cost_of_a_sample / _SAMPLING_SHARE_OF_SLOW_STEP
        return max(cost_of_a_sample / _SAMPLING_SHARE, min(age / 200, 0.1))

    def _stepped_or_start(self, now: Reading) -> Reading:
        """A reading from after start-up, when there is one."""
        return self._stepped if self._start.steps < self._stepped.steps < now.steps else self._polled

    def _is_busy(self, before: Reading, now: Reading) -> bool:
        return now.events - before.events > _FREE_SHAPES_RATE * (now.time - before.time)

    def _watch_start(self, now: Reading) -> None:
        has_shapes_enough = (
            self.steps_to_wait is None or now.events > _MOST_EVENTS_WITH_SHAPES + self._start.events
        )
        if self.detail is Level.SHAPES and has_shapes_enough and self._is_busy(self._polled, now):
            self._request(Level.OPERATORS, now)
        overrun = now.cost - self._start.cost - FIRST_ALLOWANCE * self._share
        if self.is_sparing and overrun > _LONGEST_OVERRUN * self._share:
            self._cut(now)
        elif self.is_sparing and overrun > 0:
            self._request(Level.LIGHT, now)

    def _request(self, detail: Level, now: Reading) -> None:
        if detail is not Level.LIGHT and self._is_overdue(now):
            self.detail, self._plan, self.steps_to_wait = detail, [], 1
        elif not self._plan or self._plan[0][0] > detail:
            self._plan, self.steps_to_wait = [(detail, None)], 1

    def _watch_window(self, now: Reading) -> None:
        cost, age = now.cost - self._opened.cost, now.time - self._opened.time
        has_enough = cost > _COST_WITHOUT_STEPS or age > _LONGEST_WITHOUT_STEPS
        if cost > _LONGEST_OVERRUN or (has_enough and self._is_overdue(now) and not self._search):
            self._cut(now)

    def _go_on_searching(self, search: Search, now: Reading) -> None:
        waited = now.steps - self._opened.steps if self.detail else 0
        if waited >= search.most_steps or self._lengths.is_covered(search.band):
            self._cut(now)
        else:
            self.steps_to_wait = max(STEPS_OF_A_SEARCH, waited // 4)
            self._switch(Level.OPERATORS, now)

    def _cut(self, now: Reading) -> None:
        if self._search:
            self._lengths.give_up(self._search.band)
        self._plan, self._search, self.steps_to_wait = [], None, None
        self._switch(Level.LIGHT, now)

    def _consider_window(self, now: Reading) -> None:
        assert self._went_light
        earned = LATER_ALLOWANCE * self._share * math.sqrt(now.time - self._went_light.time)
        # What is new may borrow as much again, and the price of one window.
        saved = earned - (now.cost - self._went_light.cost) + (earned + self._price) * self._is_new
        if (self._plan or self._search) and not self._is_overdue(now):
            return
        new_pace, self._new_pace = self._new_pace if not self._is_overdue(now) else None, None
        if not (new_pace or self._is_overdue(now)) and self._starts_a_search(self._went_light, now):
            return
        if saved < self._price and not self._plan and not new_pace:
            return
        with_shapes = self._is_new or new_pace or self._windows % _WINDOWS_PER_SHAPES == 0
        self._windows, self._is_new = self._windows + 1, False
        if self._is_overdue(now):
            self._plan, self.steps_to_wait = [(Level.LIGHT, None)], _STEPS_PER_WINDOW
            self._search, self._opened_at_a_step = None, False
            self._switch(Level.SHAPES if with_shapes else Level.OPERATORS, now)
            return
        steps = _STEPS_PER_WINDOW_OF_SERVER if now.is_server else _STEPS_PER_WINDOW
        shapes = [(Level.SHAPES, steps // 2)] if with_shapes else []
        if new_pace:
            self._paces_seen[now.source].append(new_pace)
            steps = max(steps, min(int(_SECONDS_OF_NEW_PACE / new_pace), _MOST_STEPS_OF_NEW_PACE))
        self._plan, self.steps_to_wait = [(Level.OPERATORS, steps), *shapes, (Level.LIGHT, None)], 1

    def _starts_a_search(self, went_light: Reading, now: Reading) -> bool:
        search = self._lengths.next_search(went_light.bands, now.bands)
        if search and (search.delay - 1) * (self._step_time or 0) <= _LONGEST_DELAY:
            self._search, self.steps_to_wait = search, search.delay
        return bool(self._search)

    def _switch(self, detail: Level, now: Reading) -> None:
        if self.detail is Level.LIGHT:
            self._opened = now
        elif detail is Level.LIGHT:
            cost = now.cost - self._opened.cost
            if self._went_light is None:
                self._went_light = now
                cost *= min(_STEPS_PER_WINDOW / max(now.steps - self._start.steps, 1), 0.05)
            # Irregular, so that windows cannot fall in step with an epoch or a cycle of accumulation.
            self._price = max(cost, 0.001) * self._random.uniform(0.5, 1.5)
            self._tempo_since = now
        self.detail = detail

    def _is_overdue(self, now: Reading) -> bool:
        """No step has ended for unusually long: the program is in another stage, or takes no steps."""
        return self._step_time is None or now.time - self._stepped.time > max(0.25, 3 * self._step_time)

    def _follow_program(self, now: Reading) -> None:
        if now.steps != self._stepped.steps:
            if self._stepped is self._start:
                self._loop_began = now.time
            if self._step_time is None and self._stepped.steps != self._start.steps:
                self._step_time = (now.time - self._stepped.time) / (now.steps - self._stepped.steps)
            self._stepped = now
        is_overdue = self._is_overdue(now)
        self._is_new |= is_overdue and not self._was_overdue and self.detail is Level.LIGHT
        self._was_overdue = is_overdue
        self._recent_bytes.append(now.tensor_bytes)
        steps, took = now.steps - self._tempo_since.steps, now.time - self._tempo_since.time
        if steps < 3 or took < 0.5:
            del self._recent_bytes[:-100]
            return
        held, self._recent_bytes = min(self._recent_bytes), []
        grew = self._known_bytes is not None and held > self._known_bytes * _MORE_MEMORY[0] + _MORE_MEMORY[1]
        slowed = self._step_time is not None and took / steps > _SLOWER * self._step_time
        self._is_new |= (grew or slowed) and self.detail is Level.LIGHT
        if grew or self._known_bytes is None:
            self._known_bytes = held
        if self._step_time and not _is_same_pace(took / steps, self._step_time):
            self._bring_shapes_forward()
        self._step_time, self._tempo_since = took / steps, now
        is_seen = any(_is_same_pace(took / steps, pace) for pace in self._paces_seen[now.source])
        if self.detail is Level.LIGHT and not is_seen:
            self._new_pace = took / steps

    def _bring_shapes_forward(self) -> None:
        """A new stage may be over before the steps have doubled."""
        if self.detail is Level.OPERATORS and self._plan == _ONE_STEP_WITH_SHAPES:
            self.steps_to_wait = 1


def _is_same_pace(one: float, other: float) -> bool:
    return 1 / _SLOWER < one / other < _SLOWER
