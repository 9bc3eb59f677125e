"""Operators outside the model are input or other host work, by their lines."""

import pytest
from handmade import Recording, store_of

from opscope.analysis.verdict.explain import explain
from opscope.formats.kinds import Phase, SampleState


@pytest.mark.parametrize("sampled", [(), ("main:3",), ("main:5",), ("main:3", "main:5", "main:5")])
def test_a_few_samples_do_not_decide_which_line_has_the_time(sampled):
    """Line 3 makes the batch in 300 us, line 4 calls the model for 600, and line 5 scores for 100."""
    run = Recording(info={"options": {}})
    for step, start in enumerate(range(0, 12_000, 1000)):
        run.phase(Phase.STEP, start, start + 1000, "step", step)
        run.phase(Phase.FORWARD, start + 300, start + 900, detail=run.detail(dims=[[8, 8]]))
        for name, line, since, until in (("randn", 3, 0, 300), ("mm", 4, 300, 900), ("sort", 5, 900, 1000)):
            run.span(f"aten::{name}", start + since, start + until - 1)
            run.tensor(4096, start + since + 1, start + 1000, stack=f"main:{line}")
    for step, stack in enumerate(sampled, 4):
        run.sample(
            stack, 1000 * step + {"main:3": 150, "main:5": 950}[stack] - 1000, 1000, SampleState.OPERATOR
        )
    found = {(row.cause, row.where.line): row.share for row in explain(store_of(run)).budget}
    expected = {("input", 3): 0.3, ("arithmetic", None): 0.6, ("other host work", 5): 0.1}
    assert {key: found.get(key) for key in expected} == pytest.approx(expected, abs=0.01)


def test_one_torn_stack_does_not_make_a_line_the_models_call():
    """Line 3 sleeps and line 4 calls the model. One sample has the model's frames below line 3."""
    run = Recording(info={"options": {}, "has_waits": True})
    run.dimensions.processes[run.process].info["notes"] = [
        {"note": "dataflow", "file": "/app/train.py", "line": 1, "at": 4, "uses": [[3, []], [4, []]]}
    ]
    for step, start in enumerate(range(0, 120_000, 10_000)):
        run.phase(Phase.FORWARD, start + 5000, start + 10_000, "Net", step)
        run.span("aten::mm", start + 5000, start + 10_000)
        run.sample("main:3", start, 5000, SampleState.WAITING)
        run.sample(f"main:{3 if step == 6 else 4} lib._call_impl:1", start + 5000, 5000, SampleState.OPERATOR)
    assert [own.kind for own in explain(store_of(run)).findings] == ["blocked"]


def test_what_a_torn_stack_has_below_the_next_line_is_no_call_of_the_model_either():
    """Line 3 calls an engine and line 4 a function that sleeps. One stack was read after the call."""
    run = Recording(info={"options": {}, "has_waits": True})
    run.dimensions.processes[run.process].info["notes"] = [
        {"note": "dataflow", "file": "/app/train.py", "line": 1, "at": 3, "uses": [[3, []], [4, []]]}
    ]
    for step, start in enumerate(range(0, 120_000, 10_000)):
        run.phase(Phase.FORWARD, start, start + 5000, "Net", step)
        run.span("aten::mm", start, start + 5000)
        run.sample("main:4 write_out:9" if step == 6 else "main:3", start, 5000, SampleState.OPERATOR)
        run.sample("main:4 write_out:9", start + 5000, 5000, SampleState.WAITING)
    assert [own.kind for own in explain(store_of(run)).findings] == ["blocked"]
