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
        run.sample("main:1 lib._call_impl:1 forward:3", start, 150)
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
    assert 0.55 < budget["anomaly detection"] < 0.82
