"""Shares, places and gains of one process, with exact times."""

import pytest
from handmade import Recording, at, store_of
from handmade_loops import findings, kinds, loop, shares, starts, waiting_for_data

from opscope.analysis.verdict.explain import explain, what_if
from opscope.errors import OpscopeError
from opscope.formats.kinds import Origin, Phase, SampleState, Sleep, SpanKind, Wait
from opscope.reading.tables.dimensions import Frame, Function


@pytest.mark.parametrize(
    ("steps", "verdict"), [(0, "not enough data"), (1, "not enough data"), (2, "problems")]
)
def test_one_step_after_the_first_is_enough(steps, verdict):
    explanation = explain(store_of(waiting_for_data(900, steps=steps)))
    assert (explanation.verdict, explanation.steps, bool(explanation.budget)) == (verdict, steps, steps > 0)


def test_a_cause_is_a_finding_once_it_could_save_a_fifth():
    assert kinds(waiting_for_data(190)) == []
    assert shares(waiting_for_data(190)) == pytest.approx({"input": 0.19, "arithmetic": 0.81})
    (finding,) = findings(waiting_for_data(210))
    assert (finding.kind, finding.where[:3]) == ("input-bound", ("load", "/app/train.py", 8))
    assert (finding.share, finding.gain) == pytest.approx((0.21, 0.21))


def test_steps_of_which_nothing_is_known_are_not_healthy():
    assert explain(store_of(loop())).verdict == "not enough data"


def test_our_own_delay_is_not_the_programs():
    run = waiting_for_data(600)
    for start in starts():
        run.span("restarting the profiler", start, start + 550, SpanKind.RANGE, "opscope")
    assert shares(run)["input"] == pytest.approx(50 / 450)


def test_the_cost_of_tracing_calls_is_not_the_programs():
    run = waiting_for_data(300)
    for start in starts():
        for call in range(1000):
            run.interval(
                "calls", start + call * 0.29, start + call * 0.29 + 0.1, function=run.function("load")
            )
    assert shares(run)["input"] == pytest.approx(150 / 850)


def beside_the_model(function, line):
    """Line 5 calls the model with what line 9 has made."""
    note = {"note": "dataflow", "file": "/app/main.py", "line": 1, "uses": [[5, [9]]]}
    run = loop(notes=[note])
    main = run.dimensions.functions.add(Function("main", "/app/main.py", 1, Origin.USER))
    for start in starts():
        for begin, dur, at_line, inner, state in ((0, 700, line, function, 0), (700, 300, 5, "lib.call", 1)):
            outer = run.dimensions.frames.add(Frame(0, main, at_line))
            frame = run.dimensions.frames.add(Frame(outer, run.function(inner), 20))
            run.add("samples", start=at(start + begin), dur=dur * 1000, frame=frame, state=state)
        run.phase(Phase.FORWARD, start + 700, start + 1000)
    return run


@pytest.mark.parametrize("name", ["next_batch", "log_metrics", "save_checkpoint", "forward", "client", "f"])
@pytest.mark.parametrize(("line", "kind"), [(9, "input-bound"), (4, "host-work")])
def test_renaming_a_function_changes_no_cause_share_or_gain(name, line, kind):
    (finding,) = findings(beside_the_model(name, line))
    assert (finding.kind, finding.where.function) == (kind, name)
    assert (finding.share, finding.gain) == pytest.approx((0.7, 0.7))


def test_what_happens_once_is_in_the_budget_and_no_finding():
    run = waiting_for_data(10)
    run.phase(Phase.STEP, 12_000, 112_000, "step", 12)
    run.phase(Phase.DATA, 12_000, 111_000)
    assert kinds(run) == [] and shares(run)["input"] > 0.85


def fed_by_a_producer(name="decode"):
    """It takes 1000 for an item, which the model needs 600 for."""
    run = waiting_for_data(400, "main:3 lib.get:1", SampleState.WAITING, steps=40)
    run.dimensions.processes[run.process].info["has_waits"] = True
    for row in run.rows["samples"]:
        row["sleep"] = Sleep.LOCK
    producer = run.thread("producer")
    run.wait(Wait.PUT, -600, -600, behind=-1, track=producer, stack="produce:3")
    for start in starts(40):
        run.layer_call(run.layer("fc"), start + 400, start + 1000)
        run.sample(f"produce:2 {name}:5", start - 600, 999, track=producer)
        run.wait(Wait.PUT, start + 399.9, start + 399.9, behind=-1, track=producer, stack="produce:3")
        run.wait(Wait.GET, start, start + 400, stack="main:3")
    return run


def test_a_stray_sample_of_a_wait_for_a_client_makes_no_server():
    run = fed_by_a_producer()
    producer = run.rows["waits"][0]["track"]
    run.sample("produce:4", 9300, 50, SampleState.WAITING, sleep=Sleep.CLIENT, track=producer)
    (found,), (plain,) = findings(run), findings(fed_by_a_producer())
    assert (found.share, found.gain) == pytest.approx((plain.share, plain.gain), abs=0.01)


def test_an_idle_thread_and_a_new_name_change_no_share_or_gain():
    def figures(run):
        return [(row.cause, row.share, row.gain) for row in explain(store_of(run)).budget]

    crowded = fed_by_a_producer("log_metrics")
    heartbeat = crowded.thread("heartbeat")
    for start in starts(40):
        crowded.sample("beat:2", start, 1000, SampleState.WAITING, track=heartbeat)
        crowded.wait(Wait.SET, start + 399.95, start + 399.95, channel=2, track=heartbeat)
    assert figures(crowded) == figures(fed_by_a_producer())
    assert sum(share for _, share, _ in figures(crowded)) == pytest.approx(1)
    assert all(gain <= share for _, share, gain in figures(crowded) if gain)


def test_a_wait_without_an_edge_has_no_gain_and_is_not_healthy():
    run = loop()
    for start in starts():
        run.sample("main:3 lib.get:1", start, 600, SampleState.WAITING, sleep=Sleep.LOCK)
        run.phase(Phase.FORWARD, start + 600, start + 1000)
    found = explain(store_of(run))
    assert (found.verdict, found.budget[0].cause, found.budget[0].gain) == (
        "not enough data",
        "unexplained wait",
        None,
    )
    assert "does not say who waits for whom" in " ".join(found.warnings)


def test_a_worker_bounds_what_a_quicker_model_gains():
    run = fed_by_a_producer()
    store = store_of(run)
    assert explain(store).findings[0].where.function == "decode"
    gains = [what_if(store, speedups).gain for speedups in ({"fc": 2}, {"decode": 1.25}, {"decode": 10})]
    assert gains == pytest.approx([0, 0.2, 0.4], abs=0.01)
    assert what_if(store, {"fc": 2, "decode": 10}).step_us == pytest.approx(300, abs=10)
    with pytest.raises(OpscopeError, match="Did you mean 'decode'"):
        what_if(store, {"decoed": 2})


def test_host_work_in_many_places_is_no_one_fix():
    def spread_over(lines):
        run = loop()
        for start in starts():
            for index in range(6):
                run.sample(f"main:5 lib.generate:{index % lines} lib.f{index}:1", start + 60 * index, 60)
            run.sample("main:5 lib.generate:9 lib._call_impl:1", start + 360, 640, SampleState.OPERATOR)
            run.phase(Phase.FORWARD, start + 360, start + 1000)
        return run

    assert shares(spread_over(6)) == shares(spread_over(1))
    assert (kinds(spread_over(6)), len(kinds(spread_over(1)))) == ([], 1)


@pytest.mark.parametrize(
    ("name", "gain"), [("prep_batch", 0.3), ("prep_norm", 0.05), ("prep*", 0.35), ("Net*", 0.2), ("*", 0.5)]
)
def test_a_wildcard_stands_for_all_that_it_matches_once(name, gain):
    run = waiting_for_data(600, "main:3 prep_batch:8")
    for start in starts():
        run.sample("main:4 Net.forward:20", start + 600, 400)
        run.layer_call(run.layer("prep_norm"), start + 600, start + 700)
        run.layer_call(run.layer("head"), start + 700, start + 1000)
    assert what_if(store_of(run), {name: 2}).gain == pytest.approx(gain, abs=0.01)


@pytest.mark.parametrize(("scale", "advice"), [(1, "no safe fix"), (10, "num_workers")])
def test_workers_are_advised_only_for_batches_that_take_longer_to_make_than_to_hand_over(scale, advice):
    run = loop(scale=scale)
    for start in starts():
        run.phase(Phase.DATA, start * scale, (start + 600) * scale)
        run.sample("main:3 load:8", start * scale, 600 * scale, SampleState.NATIVE)
        run.phase(Phase.FORWARD, (start + 600) * scale, (start + 1000) * scale)
    (finding,) = findings(run)
    assert finding.kind == "input-bound" and advice in finding.advice


def test_a_worker_that_is_barely_the_limit_is_explained():
    """It makes a batch in 1,000 us, and the model needs 900."""
    run = Recording(info={"options": {}, "has_waits": True})
    worker = run.thread("worker")
    run.wait(Wait.PUT, -900, -900, behind=-1, track=worker, stack="work:4")
    for step, start in enumerate(starts(40)):
        run.phase(Phase.STEP, start, start + 1000, "step", step)
        run.sample("work:3 make:8", start - 900, 990, track=worker)
        run.wait(Wait.PUT, start + 99, start + 99, behind=-1, track=worker, stack="work:4")
        run.wait(Wait.GET, start + 1, start + 100, stack="main:2")
        run.phase(Phase.FORWARD, start + 100, start + 1000)
        run.span("aten::mm", start + 100, start + 1000)
    verdict = explain(store_of(run))
    assert not verdict.findings
    assert "would save 10%: the loop's own work is then the limit" in verdict.observations[-1]
