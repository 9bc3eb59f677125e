"""Work that only some steps of a run do: those after some point, or one in several."""

import pytest
from handmade import Recording, at, store_of
from handmade_loops import findings, shares

from opscope.analysis.verdict.explain import explain
from opscope.formats.kinds import Gauge, Phase, SampleState


def loading(times):
    """Each step loads for so many microseconds, and then calls the model for 1,000."""
    run, now = Recording(info={"options": {}}), 0
    for step, time in enumerate(times):
        run.phase(Phase.STEP, now, now + time + 1000, "step", step)
        run.phase(Phase.DATA, now, now + time)
        run.sample("main:3 load:8", now, time, SampleState.NATIVE)
        run.phase(Phase.FORWARD, now + time, now := now + time + 1000)
    return run


def observations(run):
    return explain(store_of(run)).observations


@pytest.mark.parametrize("change", [30, 50, 85])
def test_a_lasting_change_of_pace_is_told_with_its_step(change):
    (said,) = observations(loading([100] * change + [4000] * (100 - change)))
    assert said.startswith(f"From step {change} on, steps take 5.00 ms at the median, against 1.10 ms before")
    assert "3.90 ms more of" in said and "in load" in said


def test_so_is_a_change_for_the_better():
    (said,) = observations(loading([100] * 2 + [4000] * 28 + [100] * 70))
    assert said.startswith("Until step 30, steps take 5.00 ms at the median, against 1.10 ms afterwards")


def test_a_step_is_slow_only_against_its_own_part_of_the_run():
    times = [100] * 50 + [4000] * 50
    times[20] = 3000
    _, slow = observations(loading(times))
    assert slow.startswith("1 slow step (4.00 ms on average against 1.10 ms; the slowest is step 20)")


@pytest.mark.parametrize(
    "times", [range(100, 10_100, 100), [100, 100, 100, 9000] * 25], ids=["ramp", "cycle"]
)
def test_a_ramp_or_a_cycle_is_no_change_of_pace(times):
    assert not any(said.startswith(("From", "Until")) for said in observations(loading(times)))


@pytest.mark.parametrize(
    ("times", "grows"),
    [
        (range(100, 10_100, 100), True),
        ([100 + step**2 for step in range(100)], True),
        ([1000] * 50 + [9000] * 50, False),
        ([1000] * 37 + [9000] * 63, False),
    ],
    ids=["linear", "quadratic", "halfway", "earlier"],
)
def test_work_that_turns_slow_once_is_not_said_to_keep_growing(times, grows):
    (finding,) = findings(loading(times))
    assert finding.kind == "input-bound" and ("longer with each step" in finding.advice) == grows


def calling(count_of, passes=1):
    """Each step makes `count_of(step)` tiny calls of one operator in each pass, and one large call."""
    run, now = Recording(info={"options": {}}), 0
    for step in range(161):
        began = now
        for _ in range(passes):
            run.sample("main:2 unroll:9", now, 10 * count_of(step))
            for _ in range(count_of(step)):
                run.span("aten::add", now, now := now + 10)
            run.phase(Phase.BACKWARD, now, now := now + 1)
        run.span("aten::mm", now, now := now + 300)
        run.phase(Phase.STEP, began, now, "step", step)
    return run


def test_a_loop_that_runs_in_few_steps_is_a_loop():
    (finding,) = findings(calling(lambda step: 200 * (step % 8 == 7)))
    assert "Replace the loop" in finding.advice and finding.gain == pytest.approx(finding.share, rel=0.1)


@pytest.mark.parametrize(("passes", "is_loop"), [(8, False), (40, True)])
def test_many_backward_passes_are_a_loop_and_a_few_are_micro_batches(passes, is_loop):
    found = findings(calling(lambda step: 5, passes))
    assert any("Replace the loop" in own.advice for own in found) == is_loop


def saving(lost):
    """Every fourth step has a checkpoint, during which the thread waits for a CPU for so long."""
    run, now, waited = Recording(info={"options": {}}), 0, 0

    def read(gauge, value):
        run.add("gauges", start=at(now), name=run.name(gauge.value, category="opscope"), value=1000 * value)

    for step in range(81):
        began = now
        if step % 4 == 3:
            read(Gauge.PREEMPTED, waited)
            run.phase(Phase.CHECKPOINT, now, now := now + 100 + lost)
            read(Gauge.PREEMPTED, waited := waited + lost)
        run.phase(Phase.FORWARD, now, now := now + (3000 if step % 4 == 3 else 1000))
        run.phase(Phase.STEP, began, now, "step", step)
        read(Gauge.WAITING_FOR_CPU, waited)
        read(Gauge.ON_CPU, now - waited)
        read(Gauge.REFERENCE_LOOP, 5)
    return run


def test_a_wait_for_a_cpu_in_a_checkpoint_does_not_explain_a_slow_step():
    (said,) = (own for own in observations(saving(5000)) if "slow steps" in own)
    assert "2.00 ms more of forward" in said


def rare_backward(detailed, slowed=11):
    """Every fifth step has a backward pass of many operators. Each takes 10 us, or `slowed` with detail."""
    run, now, was_detailed = Recording(info={"options": {}}), 0, True
    for step in range(60):
        began = now
        if (step in detailed) != was_detailed:
            was_detailed = not was_detailed
            word = "on" if was_detailed else "off"
            run.add("marks", start=at(now), name=run.name(f"detail {word}", category="opscope"))
        run.phase(Phase.FORWARD, now, now + 1000)
        if was_detailed:
            run.span("aten::mm", now, now + 1000)
        now += 1000
        if step % 5 == 4:
            each = slowed if was_detailed else 10
            run.phase(Phase.BACKWARD, now, now + 1000 * each)
            run.sample("main:4", now, 1000 * each, SampleState.OPERATOR)
            for index in range(1000 * was_detailed):
                run.span("aten::add", now + index * each, now + (index + 1) * each)
            now += 1000 * each
        run.phase(Phase.STEP, began, now, "step", step)
    return run


def test_one_detailed_step_stands_for_the_rare_steps_like_it_though_it_is_the_slowest():
    assert shares(rare_backward({0, 1, 2, 29})) == pytest.approx(shares(rare_backward(range(60))), abs=0.03)


def test_it_does_so_too_where_detail_nearly_doubles_it_and_costs_the_usual_steps_nothing():
    found = shares(rare_backward({0, 1, 2, 29}, slowed=19))
    assert "unrecorded" not in found


def test_rare_steps_without_a_detailed_one_are_unknown():
    assert shares(rare_backward({0, 1, 2, 30}))["unrecorded"] == pytest.approx(
        12 * 11 / (12 * 11 + 47), abs=0.02
    )


def test_a_request_that_one_thread_served_in_detail_stands_for_those_of_the_others():
    """Three threads serve at once. Every tenth request is ten times as large."""
    run = Recording(info={"options": {}})
    tracks = [run.thread(f"worker {number}") for number in range(3)]
    for number in range(300):
        start, track = 11_000 * number, tracks[number % 3]
        end = start + (10_000 if number % 10 == 9 else 1000)
        if number in (0, 10):
            word = "off" if number else "on"
            run.add("marks", start=at(start), name=run.name(f"detail {word}", category="opscope"))
        run.phase(Phase.FORWARD, start, end, "Net", number, track=track)
        run.sample("serve:2 lib._call_impl:1", start, end - start, SampleState.NATIVE, track=track)
        if number < 10:
            run.span("aten::mm", start, end, track=track)
    budget = {row.cause: row.share for row in explain(store_of(run)).budget}
    assert budget == pytest.approx({"arithmetic": 1})
