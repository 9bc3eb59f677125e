"""Connects the `DetailPolicy` to the recorder: takes its readings, and wakes it at the ends of steps."""

import functools
from collections.abc import Callable

from opscope import _native
from opscope.recording.session.detail_policy import DetailPolicy, Level, Reading
from opscope.recording.session.step_lengths import Band

_SECOND = 1e9


class PolicyDriver:
    """`engine_cost` gives the nanoseconds that the probes have spent.

    `on_step_end` gets an alarm when an awaited step ends, and passes it to `at_step_end` or
    `wait_one_more_step`.
    """

    def __init__(self, engine_cost: Callable[[], int], on_step_end: Callable[[object], None]) -> None:
        self.switching_cost = 0  # nanoseconds
        self.forks = 0
        self._engine_cost = engine_cost
        self._on_step_end = on_step_end
        self._policy: DetailPolicy | None = None
        self._alarm: object = None  # tells the awaited step end from those that are out of date
        self._share = 1.0

    @property
    def detail(self) -> Level:
        return self._policy.detail if self._policy else Level.OPERATORS

    def follow(self, is_recording: bool, is_sparing: bool) -> None:
        """Each stretch of recording starts in full detail."""
        _native.set_sparing(is_sparing)
        if not is_recording:
            self._policy = self._alarm = None
            _native.set_sample_period(0)
        elif self._policy is None or (is_sparing and not self._policy.is_sparing):
            self._policy = DetailPolicy(self._read(), is_sparing, self._share)
            self._set_alarm()
        elif not is_sparing and self._policy.is_sparing:
            self._policy.stop_sparing()
            self._set_alarm()

    def poll(self) -> None:
        if policy := self._policy:
            waiting, now = policy.steps_to_wait, self._read()
            policy.poll(now)
            if policy.steps_to_wait != waiting:
                self._set_alarm()
            period = policy.sample_period(now.time, _native.sample_cost() / _SECOND)
            _native.set_sample_period(int(period * _SECOND))

    def at_step_end(self, alarm: object) -> None:
        if self._policy and alarm is self._alarm:
            self._policy.at_step_end(self._read())
            self._set_alarm()

    def wait_one_more_step(self, alarm: object) -> None:
        _native.call_after_steps(1, functools.partial(self._on_step_end, alarm))

    def start_over_in_child(self) -> None:
        """A loader may start new workers for every epoch. All of them together get a few allowances."""
        self._share /= (1 + self.forks / 8) ** 2
        self._policy = self._alarm = None
        self.forks = 0

    def _set_alarm(self) -> None:
        self._alarm = object()
        if self._policy and self._policy.steps_to_wait:
            callback = functools.partial(self._on_step_end, self._alarm)
            _native.call_after_steps(self._policy.steps_to_wait, callback)

    def _read(self) -> Reading:
        return Reading(
            _native.now() / _SECOND,
            _native.steps_ended(),
            _native.detail_events(),
            (self._engine_cost() + self.switching_cost + _native.cost_of_turn_readings()) / _SECOND,
            _native.tensor_bytes(),
            _native.steps_in_several_threads(),
            {number: Band(*rest) for number, *rest in _native.step_bands()},
            _native.source_of_steps(),
        )
