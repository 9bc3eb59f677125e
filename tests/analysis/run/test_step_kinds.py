"""A detailed step stands for the light steps of its kind, in every answer that is about the steady step."""

import io
import json

import numpy as np
import pytest
from handmade import Recording, at, store_of

from opscope.analysis.diff.comparison import Comparison
from opscope.analysis.diff.side import Side
from opscope.analysis.run.stages import stage_of_steps
from opscope.analysis.run.step_kinds import detailed_sample, weighted_selection
from opscope.analysis.run.steps import find_steps
from opscope.analysis.verdict.explain import explain, main_budget, what_if
from opscope.analysis.verdict.findings.steady_work import SteadyWork
from opscope.analysis.views import stats
from opscope.analysis.views.layers import by_layer
from opscope.analysis.views.operators import by_name
from opscope.formats.kinds import Phase, SampleState
from opscope.output.html.subject import Subject
from opscope.output.terminal.summary import print_summary
from opscope.reading.tables.dimensions import Detail

STEPS = 400
START = range(120)
WINDOWS = [*START, 205, 206, 330, 331]


def run_of(aux, detailed=WINDOWS, python=lambda step: 0, rows=lambda step: 8, has_shapes=False):
    """Four layers take 250 µs each. `aux` gives a fifth layer's arithmetic, and `python` its own code."""
    run, now, was_detailed = Recording(info={"options": {}}), 0, True
    layers = {name: run.layer(name) for name in ("a", "b", "aux", "c", "d")}
    shapes = {}
    for step in range(STEPS):
        if (step in detailed) != was_detailed:
            was_detailed = not was_detailed
            word = "on" if was_detailed else "off"
            run.add("marks", start=at(now), name=run.name(f"detail {word}", category="opscope"))
        began = now
        for name, layer in layers.items():
            work, code = (aux(step), python(step)) if name == "aux" else (250, 0)
            if code:
                run.sample("main:1 lib._call_impl:1 Aux.forward:7", now, code)
            if work:
                run.sample("main:1 lib._call_impl:1 forward:3", now + code, work, SampleState.NATIVE)
            if was_detailed:
                run.layer_call(layer, now, now + code + work + 1)
                operator = "aten::bmm" if name == "aux" else "aten::mm"
                dims = [[1, 8, 512], [1, 512, 512]] if name == "aux" else [[2048, 8], [8, 8]]
                shaped = {"detail": {"dims": dims, "types": ["float32"] * 2}} if has_shapes else {}
                run.span(operator, now + code, now + code + work + 1, layer=layer, **shaped)
            now += code + work + 1
        run.phase(Phase.STEP, began, now, "step", step)
        run.phase(Phase.FORWARD, began, now, "Net", step, detail=shapes.setdefault(rows(step), len(shapes)))
    for size in list(shapes)[1:]:
        run.span("input", -2, -1, detail={"dims": [[size]]})
    return store_of(run)


def from_step(first, time=4000):
    return lambda step: time * (step >= first)


def shares(store):
    found = {}
    for row in explain(store).budget:
        found[row.cause] = found.get(row.cause, 0) + row.share
    return found


SLOW = {
    "most of the run": from_step(140),
    "its end": from_step(280),
    "every third step, later on": lambda step: 9000 * (step > 140 and step % 3 == 1),
    "more and more": lambda step: 3000 * (step >= 140) + 3000 * (step >= 280),
}


@pytest.mark.parametrize("aux", SLOW.values(), ids=SLOW)
def test_a_layer_that_turns_slow_has_its_true_share(aux, monkeypatch):
    monkeypatch.setenv("OPSCOPE_PEAKS", "2e9,1e9")
    store, whole = run_of(aux, has_shapes=True), run_of(aux, range(STEPS), has_shapes=True)
    true = sum(map(aux, range(1, STEPS))) / sum(aux(step) + 1005 for step in range(1, STEPS))
    (finding,), (expected,) = explain(store).findings, explain(whole).findings
    assert (finding.kind, finding.where.layer) == ("dominant-layer", "aux")
    assert (finding.share, expected.share) == pytest.approx((true, true), abs=0.01)
    assert what_if(store, {"aux": 2}).gain == pytest.approx(true / 2, abs=0.01)
    works = SteadyWork(main_budget(store)).works
    of_aux = sum(work.dur for work in works if store.dimensions.layers[work.layer].name == "aux")
    assert of_aux / sum(work.dur for work in works) == pytest.approx(true, abs=0.01)
    selection = weighted_selection(store, *find_steps(store))
    layers = {row.name: row for row in by_layer(store, selection).rows}
    assert layers["aux"].total_us / layers[""].total_us == pytest.approx(true, abs=0.01)
    names = {row.name: row for row in by_name(store, selection).rows}
    assert names["aten::bmm"].self_us == pytest.approx(layers["aux"].total_us, rel=0.001)
    assert layers["aux"].count == names["aten::bmm"].count == STEPS - 1
    layers, names = ({row.name: row for row in stats(store, by).rows} for by in ("layer", "name"))
    assert layers["aux"].total_us / layers[""].total_us == pytest.approx(true, abs=0.01)
    assert names["aten::bmm"].self_us == pytest.approx(layers["aux"].total_us, rel=0.001)
    assert layers["aux"].count == names["aten::bmm"].count == len(WINDOWS)


def test_the_summary_and_the_report_say_that_they_estimate_and_stats_does_not_scale():
    store, screen = run_of(from_step(140)), io.StringIO()
    print_summary(store, screen)
    lines = screen.getvalue().splitlines()
    heading = next(at for at, line in enumerate(lines) if line.startswith("Layers, steady steps, estimated"))
    assert lines[heading + 1].startswith("aux") and lines[heading + 1].endswith("72.2%")
    subject = Subject(store, [])
    scope = subject.scopes[0]
    (aux,) = (row for row in subject.result(by_layer, scope).rows if row.name == "aux")
    assert aux.total_us / scope.steps_us == pytest.approx(0.722, abs=0.001)
    assert scope.steps == STEPS - 1 and "estimated from the 123 with detail" in scope.about
    assert {row.count for row in by_layer(store).rows if row.name} == {len(WINDOWS)}


@pytest.mark.parametrize("first", [140, 300])
def test_python_that_a_layer_runs_late_is_no_dispatch(first):
    store, whole = (run_of(lambda step: 0, own, from_step(first)) for own in (WINDOWS, range(STEPS)))
    assert shares(store) == pytest.approx(shares(whole), abs=0.01)
    (finding,) = explain(store).findings
    assert (finding.where.function, finding.where.layer) == ("Aux.forward", "aux")


@pytest.mark.parametrize("detailed", [WINDOWS, range(STEPS)], ids=["light", "detailed"])
@pytest.mark.parametrize("since", [140, 200, 300])
def test_diff_sees_the_layer(detailed, since):
    before, after = run_of(lambda step: 0, detailed), run_of(from_step(since))
    for a, b, verdict in ((after, before, "faster"), (before, after, "slower")):
        comparison = Comparison(Side(a, "a"), Side(b, "b"))
        first, *others = comparison.view("layer").rows
        assert (first.name, first.verdict) == ("aux", verdict)
        assert {row.verdict for row in others} == {"same"}
    share = (STEPS - since) / (STEPS - 1)
    assert first.b_us == pytest.approx(4001 if first.statistic == "median" else 1 + 4000 * share, rel=0.01)


def test_steps_that_no_detailed_step_is_like_are_unknown():
    store = run_of(from_step(140), START)
    verdict = explain(store)
    assert verdict.verdict == "not enough data" and not verdict.findings
    assert shares(store)["unrecorded"] == pytest.approx(0.9, abs=0.01)
    said = "No detailed step is like 260 steps of about 5.00 ms, from step 140 on"
    assert said in " ".join(verdict.warnings)
    rows = Comparison(Side(run_of(lambda step: 0), "a"), Side(store, "b")).view("layer")
    assert {row.verdict for row in rows.rows} == {"unknown"} and said in " ".join(rows.warnings)


def test_steps_of_one_length_are_told_apart_by_their_input():
    store = run_of(lambda step: 0, [*range(0, 200, 2), 301], rows=lambda step: 8 + step % 2)
    weight = detailed_sample(store, *find_steps(store)).weight
    assert (
        weight[1::2].sum() == weight[301] and weight[301] >= 150 and weight.sum() == pytest.approx(STEPS - 1)
    )


@pytest.mark.parametrize(("prefill", "is_known"), [(1100, True), (5000, False)])
def test_decoding_stands_for_a_prefill_that_takes_as_long(prefill, is_known):
    run, now = Recording(info={"options": {}}), 0
    for step in range(64):
        word = "off" if step % 8 == 0 else "on"
        run.add("marks", start=at(now), name=run.name(f"detail {word}", category="opscope"))
        inputs = {"dims": [[1, 1 if step % 8 else 20]], "types": ["int64"], "training": False}
        began, now = now, now + (1000 if step % 8 else prefill)
        detail = run.dimensions.details.add(Detail(json.dumps(inputs)))
        run.phase(Phase.FORWARD, began, now, "Net", step, detail=detail)
    store = store_of(run)
    (steps,) = find_steps(store)
    assert (stage_of_steps(store, steps) == "prefill").sum() == 8
    assert (detailed_sample(store, steps).unknown_share == 0) == is_known


def test_a_limit_on_the_examined_steps_spares_the_rare_kinds():
    store = run_of(from_step(140))
    sample = detailed_sample(store, *find_steps(store)).at_most(13, np.zeros(400, np.bool_))
    assert sample.known.sum() == 13 and list(np.flatnonzero(sample.known)[-4:]) == WINDOWS[-4:]
    assert sample.weight[140:].sum() == pytest.approx(260)


def test_a_limit_on_the_examined_steps_spares_those_with_shapes():
    """They are the last of a window, and several findings need them."""
    store = run_of(from_step(140))
    sample = detailed_sample(store, *find_steps(store)).at_most(3, np.arange(400) == WINDOWS[-1])
    assert sample.known[WINDOWS[-1]] and not sample.known[WINDOWS[-2]]


def test_a_step_is_detailed_though_its_thread_was_slow_to_switch():
    run = Recording(info={"options": {}})
    for step in range(4):
        run.phase(Phase.STEP, 1000 * step, 1000 * step + 1000, "step", step)
        run.phase(Phase.FORWARD, 1000 * step + 500, 1000 * step + 900, "Net", step)
    for word, moment in (("off", 1), ("on", 1400), ("off", 2001), ("on", 3600)):
        run.add("marks", start=at(moment), name=run.name(f"detail {word}", category="opscope"))
    assert find_steps(store_of(run))[0].detailed.tolist() == [False, True, False, False]


@pytest.mark.parametrize("waits_every", [1, 20])
def test_the_cost_of_detail_to_a_loop_that_runs_ahead_of_its_engine(waits_every):
    def stretch(count, pace, launch):
        return [(pace - launch) * waits_every * (n % waits_every == 0) + launch for n in range(1, count + 1)]

    run, now = Recording(info={"options": {}, "versions": {"jax": "0.10"}}), 0
    for step, dur in enumerate([1200, *stretch(60, 1200, 200), *[10] * 32, *stretch(600, 1000, 10)]):
        run.phase(Phase.STEP, now, now := now + dur, "step", step)
    run.add("marks", start=at(61 * 1200), name=run.name("detail off", category="opscope"))
    assert find_steps(store_of(run))[0].detailed_cost == pytest.approx(0.2)
