"""Counts and totals of stages hold for the whole run, whichever of its steps the capture has kept."""

import json

import pytest
from recorded import record

import opscope
from opscope.formats.kinds import Phase

pytestmark = pytest.mark.long

pytest.importorskip("torch")

# The spans use up the million events after which steps are thinned out.
PRELUDE = """
import json, sys, time, torch, opscope
from opscope.recording.session import detail_policy
detail_policy.FIRST_ALLOWANCE = -1
time.sleep(0.3)
for _ in range(int(sys.argv[1])):
    with opscope.span("item"):
        pass
model, tokens = torch.nn.Embedding(4, 1), torch.ones(2, 5, dtype=torch.long)
"""
TRAINING = """
optimizer, evaluating, began = torch.optim.SGD(model.parameters(), 0.001), 0, time.perf_counter()
for step in range(6000):
    if step % 100 == 50:
        evaluating -= time.perf_counter()
        model.eval()
        model(tokens), time.sleep(0.01), model(tokens[:1])
        model.train()
        evaluating += time.perf_counter()
    if step % 1000 == 1:
        torch.save(tokens, sys.argv[0] + ".pt")
    model(tokens).sum().backward()
    optimizer.step()
print(json.dumps([time.perf_counter() - began - evaluating, evaluating]))
"""
GENERATION = """
with torch.no_grad():
    for request in range(4000):
        model(tokens)
        for _ in range(9):
            model(tokens[:, :1])
"""
LOSSES = pytest.mark.parametrize(
    ("spans", "options"), [(1_010_000, ()), (0, ("--keep", "200kB"))], ids=["thinned", "--keep"]
)


@LOSSES
def test_training(tmp_path, spans, options):
    done = record(tmp_path, PRELUDE + TRAINING, "--only", "steps,operators", *options, arguments=[spans])
    trace = opscope.load(done.capture)
    assert len(trace.stats("step")) < 5000
    stages = {row["stage"]: row for row in trace.stats("stage")}
    assert [stages[name]["count"] for name in ("train", "evaluate", "checkpoint")] == [6000, 60, 6]
    # The program's own clock also counts the checkpoints and opscope's delays.
    training, evaluating = (seconds * 1e6 for seconds in json.loads(done.stdout))
    ((ours,),) = trace.store.rows(
        f"SELECT coalesce(sum(dur), 0) FROM phase_sums WHERE phase = {Phase.OPSCOPE:d}"
    )
    total = sum(stages[name]["total_us"] for name in ("train", "evaluate", "checkpoint"))
    assert total + ours / 1000 == pytest.approx(training + evaluating, rel=0.1)
    assert 600_000 < stages["evaluate"]["total_us"] <= evaluating
    for name, tokens in (("train", 60_000), ("evaluate", 900)):
        assert stages[name]["tokens_per_s"] * stages[name]["total_us"] / 1e6 == pytest.approx(tokens)
    assert ("A larger --keep" in " ".join(trace.stats().warnings)) <= bool(options)
    counts = {row["name"]: row["b_count"] for row in opscope.diff(trace, trace, by="stage").rows}
    assert counts["evaluate"] in (59, 60)  # diff leaves out the first visit, as warm-up


@LOSSES
def test_generation(tmp_path, spans, options):
    trace = opscope.load(record(tmp_path, PRELUDE + GENERATION, *options, arguments=[spans]).capture)
    assert len(trace.stats("step")) < 39_000
    stages = {row["stage"]: row["count"] for row in trace.stats("stage")}
    assert (stages["prefill"], stages["decode"]) == (4000, 36_000)
