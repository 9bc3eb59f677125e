"""Shapes that live memory takes over the steps, and which of them are a leak."""

import random

import pytest
from handmade import Recording, at, store_of

from opscope.analysis.verdict.explain import explain
from opscope.formats.kinds import Phase

KIB, MIB = 2**10, 2**20
STEPS = 60


def judge(keeps, steps=STEPS, holders=(), limit=0, trains=False):
    """`keeps(step)` gives the bytes that the step leaves, and the step that frees them or None."""
    notes = [{"note": "holders", "holders": list(holders)}, {"note": "memory limit", "bytes": limit}]
    run = Recording(info={"notes": notes})
    noise = random.Random(1)
    run.tensor(50 * MIB, -5)
    for step in range(steps):
        run.phase(Phase.STEP, step * 100, (step + 1) * 100, "step", step)
        run.phase(Phase.FORWARD, step * 100, (step + 1) * 100)
        if trains:
            run.phase(Phase.OPTIMIZER, step * 100 + 99, (step + 1) * 100, "SGD", step)
        run.tensor(noise.randrange(20 * MIB), step * 100 + 5, step * 100 + 150, stack="main:3")
        run.tensor(4, step * 100 + 6, stack="main:9")
        size, freed = keeps(step)
        if size:
            run.tensor(
                size,
                step * 100 + 10,
                freed and freed * 100 + 20,
                stack="main:5 lib._call_impl:1 Net.forward:20",
            )
    return explain(store_of(run))


def ragged(step):
    return random.Random(step).randrange(MIB // 2, 3 * MIB // 2)


@pytest.mark.parametrize(
    ("keeps", "rate"),
    [
        (lambda step: (16 * KIB, None), 16 * KIB),
        (lambda step: (ragged(step), None), MIB),
        (lambda step: (MIB * (step % 10 == 0), None), MIB / 10),
        (lambda step: (MIB * (step > 30), None), MIB),
        (lambda step: (20 * MIB if step < 20 else MIB, None), MIB),
        (lambda step: (step * KIB, None), 43 * KIB),
    ],
    ids=["slow", "ragged", "each epoch", "late", "after a cache", "ever faster"],
)
def test_a_leak(keeps, rate):
    (finding,) = judge(keeps).findings
    assert finding.kind == "memory-growth"
    assert finding.figures["bytes_per_step"] == pytest.approx(rate, rel=0.15)
    assert (finding.where.function, finding.where.line, finding.where.holder) == ("main", 5, None)


@pytest.mark.parametrize(
    "keeps",
    [
        lambda step: (15 * KIB, None),
        lambda step: (100 * MIB * (step in (1, 30)), None),
        lambda step: (MIB * (step < 54), None),
        lambda step: (int(MIB * 0.96**step), None),
        lambda step: (MIB, step + 50),
        lambda step: (ragged(step), step + 10),
        lambda step: (ragged(step), step + 40),
        lambda step: (MIB, (step // 31 + 1) * 31),
        lambda step: (ragged(step), (step // 15 + 1) * 15),
        lambda step: (step * MIB, step + 2),
    ],
    ids=[
        *("too slow", "lazy start-up", "full cache", "nearly full cache", "queue", "short ragged queue"),
        *("long ragged queue", "emptied once", "emptied each epoch", "growing batches"),
    ],
)
def test_no_leak(keeps):
    assert judge(keeps).verdict == "healthy"


@pytest.mark.parametrize(("lasting", "verdict"), [(40, "problems"), (20, "healthy")])
def test_a_leak_at_the_end_of_a_long_run_must_last(lasting, verdict):
    assert judge(lambda step: (MIB * (step >= 400 - lasting), None), steps=400).verdict == verdict


def test_a_short_run_says_that_memory_was_not_judged():
    explanation = judge(lambda step: (MIB, None), steps=6)
    assert not explanation.findings and "needs 6 steady steps" in explanation.warnings[0]


def holder(name, born, **facts):
    return {"name": name, "born_ns": [at(born)], "bytes": MIB, "lines": [["log", "a.py", 7]], **facts}


def test_cutting_a_tensor_short_does_not_bound_its_graph():
    facts = {"is_tensor": True, "is_trimmed": True}
    assert not judge(lambda step: (MIB, None), holders=[holder("memory", 510, **facts)]).findings
    assert judge(lambda step: (MIB, None), holders=[holder("memory", 510, graph_bytes=MIB, **facts)]).findings


def test_the_holder_is_the_one_whose_tensors_pile_up():
    holders = [holder("recent", 505, bytes=99 * MIB, limit=3), holder("history", 510)]
    (finding,) = judge(lambda step: (MIB, None), holders=holders).findings
    assert finding.where == ("log", "a.py", 7, None, None, "history")


def test_a_batch_job_may_keep_its_results_while_a_day_of_them_fits():
    def kinds(limit, trains=False, **facts):
        found = judge(lambda step: (MIB, None), STEPS, [holder("vectors", 510, **facts)], limit, trains)
        assert found.findings or "vectors keeps 1.00 MiB of each step's results" in str(found.warnings)
        return [own.kind for own in found.findings]

    day = 86_400 * 10_000 * MIB
    assert kinds(2 * day) == []
    assert (
        kinds(day // 2) == kinds(2 * day, trains=True) == kinds(2 * day, graph_bytes=MIB) == ["memory-growth"]
    )
