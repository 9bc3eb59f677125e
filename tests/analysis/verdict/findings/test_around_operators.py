"""Python code beside and inside operators: which of it is the model's dispatch, and which is host work."""

import time

import pytest
from handmade import Recording, at, store_of

import opscope
from opscope.analysis.verdict.budget.entry import Cause, time_of
from opscope.analysis.verdict.explain import explain, main_budget
from opscope.formats.kinds import Origin, Phase, SampleState
from opscope.reading.tables.dimensions import Frame, Function


def host_share(store):
    budget = main_budget(store)
    return time_of(budget.entries, Cause.HOST) / budget.total


@pytest.mark.parametrize("detailed", [range(40), [*range(4), 10, 11, 20, 21, 30, 31]], ids=["all", "some"])
def test_the_python_after_a_steps_last_operator_is_dispatch_before_a_light_step_too(detailed):
    run, was_detailed = Recording(info={"options": {}}), True
    for step, start in enumerate(range(0, 8000, 200)):
        if (step in detailed) != was_detailed:
            was_detailed = not was_detailed
            word = "on" if was_detailed else "off"
            run.add("marks", start=at(start), name=run.name(f"detail {word}", category="opscope"))
        run.phase(Phase.STEP, start, start + 200, "step", step)
        run.phase(Phase.FORWARD, start, start + 199)
        run.sample("main:1 lib._call_impl:1 forward:3", start - 50, 100, SampleState.NATIVE)
        run.sample("main:1 lib._call_impl:1 forward:3", start + 50, 100)
        if was_detailed:
            run.span("aten::mm", start + 10, start + 110)
    assert host_share(store_of(run)) < 0.01


@pytest.mark.parametrize(("was_inside", "share"), [(True, 0.1), (False, 0)])
def test_python_counts_as_an_operators_only_if_the_sampler_saw_it_inside(was_inside, share):
    run = Recording(info={"options": {}})
    for step, start in enumerate(range(0, 11_000, 1000)):
        run.phase(Phase.STEP, start, start + 1000, "step", step)
        run.phase(Phase.FORWARD, start, start + 999)
        run.span("aten::mm", start, start + 990)
        state = SampleState.PYTHON if step == 5 else SampleState.OPERATOR
        name = run.name("aten::mm") if was_inside or step != 5 else 0
        run.sample("main:1 lib._call_impl:1 forward:3", start - 20, 1000, state, name=name)
    assert host_share(store_of(run)) == pytest.approx(share, abs=0.02)


def test_a_slow_hook_in_backward_is_found_at_its_function(tmp_path):
    torch = pytest.importorskip("torch")

    def clip(gradient):
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            sum(range(5000))

    model = torch.nn.Linear(8, 8)
    model.weight.register_hook(clip)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with opscope.profile(tmp_path / "run"):
        for _ in range(20):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    finding = opscope.load(tmp_path / "run").explain().findings[0]
    assert finding["kind"] == "host-work" and finding["where"]["function"].endswith("clip")


def test_tracebacks_of_anomaly_mode_count_though_only_light_steps_have_samples_of_them():
    run = Recording(info={"options": {}})
    inside = run.dimensions.functions.add(Function("format_stack", "/env/traceback.py", 1, Origin.LIBRARY))
    frame = run.dimensions.frames.add(Frame(run.stack("main:3"), inside, 2))
    for step, start in enumerate(range(0, 40_000, 1000)):
        if step % 4 < 2:
            word = "off" if step % 4 else "on"
            run.add("marks", start=at(start), name=run.name(f"detail {word}", category="opscope"))
        run.phase(Phase.STEP, start, start + 1000, "step", step)
        run.phase(Phase.FORWARD, start, start + 800)
        run.phase(Phase.BACKWARD, start + 800, start + 1000)
        if step % 4:
            run.add("samples", start=at(start), dur=800_000, frame=frame, state=SampleState.PYTHON)
        else:
            run.span("aten::linear", start, start + 800)
            run.span("aten::mm", start + 800, start + 990)
            run.span("aten::_is_any_true", start + 990, start + 1000)
    budget = {row.cause: row.share for row in explain(store_of(run)).budget}
    assert budget["anomaly detection"] == pytest.approx(0.81, abs=0.01)


def rarely_sampled(steps, in_python):
    """Of 100 steps, 2 are detailed. A sample falls on every 50th, and never on those."""
    run = Recording(info={"options": {}})
    for step in range(steps):
        start = 1000 * step
        if step % 100 in (0, 2):
            word = "off" if step % 100 else "on"
            run.add("marks", start=at(start), name=run.name(f"detail {word}", category="opscope"))
        run.phase(Phase.STEP, start, start + 1000, "step", step)
        run.phase(Phase.FORWARD, start, start + 1000)
        if step % 100 < 2:
            run.span("aten::mm", start + 100, start + 1000)
            run.tensor(4096, start + 101, start + 1000, stack="main:1 forward:3")
        if step % 50 == 25 and step // 50 in in_python:
            run.sample("main:1 forward:3 dispatch:7 check:9", start - 49_500, 50_000)
        elif step % 50 == 25:
            run.sample("main:1 forward:3", start - 49_500, 50_000, SampleState.NATIVE)
    return explain(store_of(run))


def test_python_inside_operators_is_found_though_no_detailed_step_has_a_sample():
    (finding,) = rarely_sampled(3000, range(0, 60, 2)).findings
    assert (finding.kind, finding.where.function) == ("host-work", "check")
    assert finding.share == pytest.approx(0.5, abs=0.02)


def test_a_few_samples_of_python_do_not_outvote_the_detailed_steps():
    verdict = rarely_sampled(200, (0, 2))
    assert {row.cause for row in verdict.budget} == {"arithmetic", "dispatch"}
