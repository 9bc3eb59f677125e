import pytest
from handmade import Recording, at, store_of
from json_views import by_name, by_step

from opscope.analysis.run.step_parts import PARTS
from opscope.analysis.run.steps import find_steps, steady_selection
from opscope.formats.kinds import Phase, SpanKind


def train(run, numbers, start=0, optimizer="SGD", lengths=None):
    """Steps of 100: 10 of data, 30 forward, 40 backward, 5 of nothing and 15 in the optimizer."""
    for number in numbers:
        scale = (lengths or {}).get(number, 1)
        for phase, name, begin, end in [
            (Phase.DATA, "DataLoader", 0, 10),
            (Phase.FORWARD, "Net", 10, 40),
            (Phase.BACKWARD, "", 40, 80),
            (Phase.OPTIMIZER, optimizer, 85, 100),
        ]:
            run.phase(phase, start + begin * scale, start + end * scale, name, number)
        start += 100 * scale
    return run


def parts(row):
    assert sum(row[f"{part}_us"] for part in PARTS) == pytest.approx(row["total_us"])
    return [row[f"{part}_us"] for part in PARTS]


def steps_of(*runs):
    return by_step(store_of(*runs)).rows


def test_steps_end_with_the_optimizer_and_start_up_stands_apart():
    run = train(Recording(), range(4), start=5000)
    run.switch("on", 0)
    result = by_step(store_of(run))
    assert [row["step"] for row in result.rows] == [0, 1, 2, 3]
    assert all(parts(row) == [10, 30, 40, 15, 0, 5] for row in result.rows)
    (summary,) = result.extra["summary"]
    assert (summary["start_up_us"], summary["warm_up_steps"], summary["median_us"]) == (5000, 1, 100)


def test_start_up_leaves_out_what_opscope_itself_took():
    run = train(Recording(), range(4), start=5000)
    run.switch("on", 0)
    run.phase(Phase.OPSCOPE, 1000, 4000)
    assert by_step(store_of(run)).extra["summary"][0]["start_up_us"] == 2000


def test_warm_up_is_the_slow_leading_steps_only():
    rows = steps_of(train(Recording(), range(10), lengths={0: 9, 1: 3, 2: 2, 6: 5}))
    assert [row["warm_up"] for row in rows] == [True] * 3 + [False] * 7


def test_a_slow_first_stage_is_no_warm_up():
    rows = steps_of(train(Recording(), range(100), lengths=dict.fromkeys(range(40), 5) | {0: 20, 1: 9}))
    assert [row["warm_up"] for row in rows] == [True] * 2 + [False] * 98


def test_a_single_step_is_steady():
    assert [row["warm_up"] for row in steps_of(train(Recording(), [0]))] == [False]


def test_the_gaps_of_a_schedule_are_no_steps_time():
    run = Recording(info={"options": {"steps": "100:102"}})
    for first, start in [(100, 0), (200, 9000)]:
        run.switch("on", start - 2)
        train(run, [first, first + 1], start)
        run.switch("off", start + 200)
    found = [(row["step"], row["total_us"], row["warm_up"]) for row in steps_of(run)]
    assert found == [(100, 102, False), (101, 100, False), (200, 102, False), (201, 100, False)]


def test_a_pause_is_no_steps_time_even_if_no_step_was_missed():
    run = train(train(Recording(), [0, 1]), [2, 3], start=7000)
    run.switch("off", 200)
    run.switch("on", 6000)
    assert [row["total_us"] for row in steps_of(run)] == [100] * 4


@pytest.mark.parametrize("critic_steps", [1, 2, 5])
def test_a_gan_has_one_step_an_iteration(critic_steps):
    run = Recording()
    for iteration in range(6):
        start = iteration * 100
        run.phase(Phase.DATA, start, start + 10, "DataLoader", iteration)
        for k in range(critic_steps):
            run.phase(Phase.OPTIMIZER, start + 20 + k, start + 21 + k, "Adam", iteration * critic_steps + k)
        run.phase(Phase.OPTIMIZER, start + 90, start + 100, "Adam#2", iteration)
    rows = steps_of(run)
    assert [(row["total_us"], row["optimizer_us"]) for row in rows] == [(100, 10 + critic_steps)] * 6


def test_an_optimizer_that_takes_over_carries_the_count_on():
    run = train(train(Recording(), range(3)), range(2), start=300, optimizer="LBFGS")
    assert [(row["step"], row["total_us"]) for row in steps_of(run)] == [(n, 100) for n in range(5)]


@pytest.mark.parametrize(("probing", "count"), [(20, 180), (1, 120)])
def test_optimizers_that_take_long_turns_all_have_steps(probing, count):
    run, start = Recording(), 0
    for turn in range(3):
        train(run, range(40 * turn, 40 * (turn + 1)), start)
        train(run, range(probing * turn, probing * (turn + 1)), start + 4000, optimizer="Adam")
        start += 4000 + 100 * probing
    assert [row["step"] for row in steps_of(run)] == list(range(count))


def test_an_optimizer_that_spans_the_turns_of_others_loses_none_of_the_pace_setters_steps():
    run = Recording()
    for turn in range(3):
        train(run, range(400 * turn, 400 * (turn + 1)), 50_000 * turn)
        train(run, range(20 * turn, 20 * (turn + 1)), 50_000 * turn + 40_000, optimizer="Adam")
    for number, start in enumerate((81, 142_081)):
        run.phase(Phase.OPTIMIZER, start, start + 1, "LBFGS", number)
    assert len(steps_of(run)) == 1200


def test_marked_steps_override_the_optimizer_and_cut_phases():
    run = train(Recording(), range(4))
    run.phase(Phase.STEP, 0, 220, number=0)
    run.phase(Phase.STEP, 220, 400, number=1)
    assert [parts(row) for row in steps_of(run)] == [[30, 70, 80, 30, 0, 10], [10, 50, 80, 30, 0, 10]]


def test_nested_phases_are_counted_once():
    run = Recording()
    run.phase(Phase.DATA, 0, 20)
    run.phase(Phase.FORWARD, 5, 15, "ColorJitter")
    run.phase(Phase.OPTIMIZER, 20, 100, "Adam")
    run.phase(Phase.FORWARD, 20, 60, "Net")
    run.phase(Phase.COMPILE, 25, 55)
    run.phase(Phase.BACKWARD, 60, 90)
    run.phase(Phase.GC, 58, 62)
    (row,) = steps_of(run)
    assert parts(row) == [20, 10, 30, 10, 0, 30]
    assert (row["compile_us"], row["gc_us"]) == (30, 4)


def test_communication_is_what_no_computation_hides():
    run = train(Recording(), [0])
    run.span("gloo:all_reduce", 50, 82, SpanKind.COLLECTIVE, track=run.thread("gloo"))
    run.span("autograd::engine::evaluate_function: MmBackward0", 45, 70, own=5)
    run.span("aten::mm", 45, 60)
    run.span("_c10d_functional::wait_tensor", 65, 70)
    (row,) = steps_of(run)
    assert parts(row) == [10, 30, 20, 15, 22, 3]


def test_inference_steps_are_calls_of_the_main_model_and_workers_take_none():
    run, worker = Recording(), Recording("DataLoader worker 0", is_child=True)
    for number in range(3):
        start = number * 100
        run.phase(Phase.DATA, start, start + 70, "DataLoader", number)
        run.phase(Phase.FORWARD, start + 1, start + 69, "Resize", number)
        run.phase(Phase.FORWARD, start + 70, start + 100, "Net", number)
        worker.phase(Phase.FORWARD, start, start + 90, "Resize", number)
    assert [parts(row) for row in steps_of(run, worker)] == [[70, 30, 0, 0, 0, 0]] * 3


def test_an_optimizer_inside_a_compiled_function_is_not_forward():
    run = Recording()
    run.phase(Phase.FORWARD, 0, 100, "train_step", 0)
    run.phase(Phase.OPTIMIZER, 70, 100, "SGD", 0)
    assert [parts(row) for row in steps_of(run)] == [[0, 70, 0, 30, 0, 0]]


@pytest.mark.parametrize(("calls", "length", "count"), [(20, 50, 60), (3, 500, 40), (20, 5, 40)])
def test_another_models_calls_are_steps_if_they_are_a_stage_of_the_job(calls, length, count):
    run = Recording()
    for number in range(40):
        run.phase(Phase.FORWARD, 100 * number, 100 * number + 90, "Embedder", number)
    for number in range(calls):
        run.phase(Phase.FORWARD, 5000 + length * number, 5000 + length * (number + 1), "Ranker", number)
    assert [row["step"] for row in steps_of(run)] == list(range(count))


def test_compiling_does_not_make_a_function_the_main_model():
    run = Recording()
    run.phase(Phase.FORWARD, 0, 1000, "init", 0)
    run.phase(Phase.COMPILE, 5, 995, "XLA", 0)
    for number in range(3):
        run.phase(Phase.FORWARD, 1000 + number * 100, 1100 + number * 100, "update", number)
    assert len(steps_of(run)) == 3


@pytest.mark.parametrize("threads", [2, 4])
def test_a_servers_idle_time_is_in_no_step(threads):
    run = Recording()
    for number, start in enumerate([0, 10, 500, 900]):
        run.phase(Phase.FORWARD, start, start + 30, "Net", number, track=run.thread(f"t{number % threads}"))
    assert [parts(row) for row in steps_of(run)] == [[0, 30, 0, 0, 0, 0]] * 4


def test_a_loop_without_an_optimizer_ends_its_step_after_backward():
    run = Recording()
    for number in range(2):
        run.phase(Phase.FORWARD, number * 100, number * 100 + 40, "Net", number)
        run.phase(Phase.BACKWARD, number * 100 + 40, number * 100 + 100, number=number)
    assert [parts(row) for row in steps_of(run)] == [[0, 40, 60, 0, 0, 0]] * 2


def test_a_selection_holds_one_ranks_steady_steps_with_its_workers():
    ranks = [train(Recording(f"rank {rank}", rank=rank), range(3)) for rank in (1, 0)]
    worker = Recording("worker", rank=0, is_child=True)
    for run, name in zip([*ranks, worker], ["one", "zero", "worker"], strict=True):
        for start in (10, 110, 210, 310):
            run.span(name, start, start + 1)
    store = store_of(*ranks, worker)
    first = find_steps(store)[0]
    assert first.steady_window == (at(100), at(300))
    rows = by_name(store, steady_selection(store, first)).rows
    assert {row["name"]: row["count"] for row in rows} == {"zero": 2, "worker": 2}


def test_without_steps_it_says_how_to_get_them():
    result = by_step(store_of(Recording()))
    assert result.rows == [] and "opscope.step()" in result.warnings[0]


@pytest.mark.parametrize(("without_backward", "count"), [({0}, 5), ({0, 3}, 6), (set(), 6)])
def test_a_first_call_that_only_builds_the_model_is_no_step(without_backward, count):
    run = Recording()
    for number in range(6):
        run.phase(Phase.FORWARD, number * 100, number * 100 + 30, "Net", number)
        if number not in without_backward:
            run.phase(Phase.BACKWARD, number * 100 + 40, number * 100 + 90)
    (steps,) = find_steps(store_of(run))
    assert steps.number.tolist() == list(range(count))
