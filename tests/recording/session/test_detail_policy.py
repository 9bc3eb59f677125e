"""The choice of detailed steps, on a simulated clock."""

import itertools
import math
import random
from collections import Counter

import pytest

from opscope.recording.session.detail_policy import (
    COST_OF_AN_EVENT,
    FIRST_ALLOWANCE,
    DetailPolicy,
    Level,
    Reading,
)
from opscope.recording.session.step_lengths import Band


def simulate(
    seconds,
    step_time=lambda now: 0.01,
    events=5000,
    held=lambda now: 0,
    is_sparing=True,
    start_events=0,
    factor=lambda step: 1,
    source=lambda now: 0,
):
    """The start of each step, and the least detail that it had."""
    now = Reading(0, 0, 0)
    policy, steps, next_poll, waiting = DetailPolicy(now, is_sparing), [], 0.1, None
    now = now._replace(events=start_events)
    bands = {}
    while now.time < seconds:
        steps.append((now.time, policy.detail))
        end = now.time + (took := step_time(now.time) * factor(now.steps))
        now = now._replace(events=now.events + events * bool(policy.detail), tensor_bytes=held(now.time))
        while next_poll < end:
            before = policy.steps_to_wait
            policy.poll(now._replace(time=next_poll))
            waiting = waiting if policy.steps_to_wait == before else None
            steps[-1] = steps[-1][0], min(steps[-1][1], policy.detail)
            next_poll += 0.1
        bands = {
            number: Band(count, time, since + 1, gap) for number, (count, time, since, gap) in bands.items()
        }
        band = bands.get(number := int(2 * math.log2(took * 1e9)), Band(0, 0, now.steps + 1, 0))
        bands[number] = Band(band.steps + 1, band.time + round(took * 1e9), 0, band.since)
        now = now._replace(time=end, steps=now.steps + 1, bands=bands, source=source(end))
        if policy.steps_to_wait and (waiting := (waiting or policy.steps_to_wait) - 1) == 0:
            policy.at_step_end(now)
    return steps


def detailed(steps, start, end):
    return [number for number, (time, detail) in enumerate(steps) if detail and start <= time < end]


def longest_window(details):
    return max(len(list(own)) for is_detailed, own in itertools.groupby(details, bool) if is_detailed)


def test_a_short_run_is_detailed_and_has_shapes_in_its_later_half_whenever_it_ends():
    details = [detail for _, detail in simulate(0.995)]
    assert len(details) == 100 and all(details)
    shaped = [number for number, detail in enumerate(details) if detail is Level.SHAPES]
    assert shaped == [0, 1, 2, 3, 7, 15, 31, 63]


def test_shapes_come_back_after_a_start_that_used_them_up():
    steps = simulate(3, step_time=lambda now: 0.05 if now else 2, events=1, start_events=300_000)
    assert Level.SHAPES in [detail for _, detail in steps[len(steps) // 2 :]]


def test_a_new_stage_gets_shapes_before_the_steps_have_doubled():
    steps = simulate(14, step_time=lambda now: 0.01 if now < 11 else 0.02, events=1000)
    assert all(detail for _, detail in steps)
    assert Level.SHAPES in [detail for time, detail in steps if time >= 11]


def test_a_long_run_has_less_and_less_detail():
    steps = simulate(4000)
    first = len(detailed(steps, 0, 5))
    assert FIRST_ALLOWANCE <= first * 5000 * COST_OF_AN_EVENT < 1.2 * FIRST_ALLOWANCE
    early, late = (len(detailed(steps, start, start + 1000)) for start in (5, 3000))
    assert 0 < late < early < 200


def test_windows_fall_on_every_step_of_a_cycle():
    counts = Counter(number % 4 for number in detailed(simulate(4000, events=500), 60, 4000))
    assert len(counts) == 4 and min(counts.values()) > max(counts.values()) / 3


def test_slower_steps_and_growing_memory_earn_detail_at_once():
    for change in (
        {"step_time": lambda now: 0.01 if now < 900 else 0.02},
        {"held": lambda now: 10**7 if now < 900 else 10**8},
    ):
        assert detailed(simulate(903, events=100_000, **change), 900, 902)


def test_every_step_is_detailed_when_that_was_asked_for():
    assert all(detail for _, detail in simulate(100, is_sparing=False))


def test_shapes_stay_on_where_operators_are_few():
    assert {detail for _, detail in simulate(20, events=50)} == {Level.SHAPES}


def test_steps_of_a_new_length_get_detail_however_little_is_saved_up():
    def step_time(now):
        return 0.01 if now < 3 else 0.05 if now < 6 else 0.002

    steps = simulate(9, step_time, events=100_000)
    assert detailed(steps, 3, 4.5) and detailed(steps, 6, 7.5)


def test_another_optimizers_steps_get_detail_though_they_take_as_long():
    assert detailed(simulate(903, events=100_000, source=lambda now: now > 900), 900, 902)


def test_a_length_that_comes_back_earns_no_more_than_the_allowance():
    steps = simulate(600, lambda now: 0.01 if now % 4 < 2 else 0.03, events=100_000)
    assert len(detailed(steps, 20, 600)) <= 10


@pytest.mark.parametrize("length", [20, 100], ids=["brief", "overdue"])
def test_rare_slow_steps_that_come_late_at_a_fixed_distance_cost_one_short_window(length):
    steps = simulate(200, factor=lambda step: length if step > 3000 and step % 101 == 0 else 1)
    chosen = detailed(steps, 30, 200)
    assert any(number % 101 == 0 for number in chosen if number > 3000)
    assert longest_window(detail for _, detail in steps[3000:]) < 10


def test_rare_slow_steps_that_come_at_random_are_waited_for():
    slow = set(random.Random(0).sample(range(3000, 20_000), 170))
    chosen = detailed(simulate(200, events=2000, factor=lambda step: 20 if step in slow else 1), 30, 200)
    assert slow.intersection(chosen) and len(chosen) < 600


def test_slow_steps_of_the_detailed_start_are_not_searched_for():
    steps = simulate(100, factor=lambda step: 20 if step < 100 and step % 10 == 0 else 1)
    assert longest_window(detail for _, detail in steps[1000:]) < 10


def test_a_search_for_steps_that_never_come_again_ends():
    policy, band = DetailPolicy(Reading(0, 0, 0), True), Band(1000, 10**10, 0, 1)
    policy.poll(Reading(1, 0, 10**7))
    now = Reading(10, 1003, 10**7, bands={46: band, 60: Band(3, 3 * 10**9, 5, 10)})
    details = []
    for step in range(5000):
        now = now._replace(time=now.time + 0.01, steps=now.steps + 1)
        if not policy.steps_to_wait or not step:
            policy.poll(now)
        elif policy.steps_to_wait == 1:
            policy.at_step_end(now)
        else:
            policy.steps_to_wait -= 1
        details.append(policy.detail)
    assert 1000 < longest_window(details) < 1300
