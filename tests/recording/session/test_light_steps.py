"""What holds for a whole long run, and what the tables say of the rest."""

import pytest
from recorded import counts, folder_size, record
from support import cli, cli_json

import opscope

pytestmark = pytest.mark.long

pytest.importorskip("torch")

STEPS = 4000
TRAINING = f"""
import sys, time, torch, opscope
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)))
optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.ones(4, 8)
def stall():
    time.sleep(0.6)
for step in range(int(sys.argv[1])):
    with opscope.span("mine"):
        model(x).sum().backward()
    if step == {STEPS - 100}:
        torch.empty(50_000_000, dtype=torch.uint8)
        stall()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("long"), TRAINING, arguments=[STEPS]).capture


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("short"), TRAINING, arguments=[200]).capture


def test_a_short_run_is_exact_and_has_flops_without_a_flag(short_run):
    trace = opscope.load(short_run)
    assert trace.stats()["detail"] == {"steps": 200, "detailed_steps": 200}
    assert counts(short_run)["aten::addmm"] == 12 * 200
    (addmm,) = [row for row in trace.stats("shape") if row["name"] == "aten::addmm"]
    assert addmm["flops"] == addmm["count"] * 2 * 4 * 8 * 8
    assert "Shapes and FLOPs are from" in trace.stats("layer").warnings[0]


def test_a_long_run_counts_every_step_and_says_which_have_detail(long_run):
    table = opscope.load(long_run).stats()
    detailed = table["detail"]["detailed_steps"]
    assert table.complete and table["detail"]["steps"] == STEPS > detailed > 500
    assert counts(long_run)["mine"] == STEPS
    assert 12 * detailed <= counts(long_run)["aten::addmm"] <= 12 * (detailed + 5)
    assert f"detail from {detailed:,} of 4,000 steps" in repr(table)
    assert sum(row["detailed"] for row in opscope.load(long_run).stats("step")) == detailed


def test_a_light_step_keeps_its_peak_and_its_stack(long_run):
    trace = opscope.load(long_run)
    memory = trace.stats("memory")
    assert 50_000_000 < memory["devices"][0]["peak_bytes"] < 50_100_000
    assert next(row["line"] for row in memory if row["by"] == "line") == 12
    assert (
        max(trace.stats("step"), key=lambda row: row["total_us"] * (row["step"] > 0))["step"] == STEPS - 100
    )
    (stall,) = [row for row in trace.stats("function") if row["name"] == "stall"]
    assert stall["total_us"] == pytest.approx(600_000, rel=0.25)


def test_runs_with_different_detail_compare_by_step(long_run, short_run):
    rows = {row["name"]: row for row in cli_json("diff", short_run, long_run, "--by", "name")["rows"]}
    assert (rows["aten::addmm"]["a_count"], rows["aten::addmm"]["b_count"]) == (12, 12)


def test_old_detail_goes_first_and_an_early_peak_stays(tmp_path):
    source = TRAINING.replace(f"== {STEPS - 100}", "== 50").replace("stall()\n    opt", "pass\n    opt")
    done = record(tmp_path, source, "--keep", "2MB", "--detail", "all", arguments=[1500])
    trace = opscope.load(done.capture)
    assert folder_size(done.capture) <= 2_000_000
    assert len(trace.stats("step")) == 1500
    assert counts(done.capture)["aten::addmm"] == 12 * 1500
    assert trace.stats("memory")["devices"][0]["peak_bytes"] > 50_000_000
    assert next(row["line"] for row in trace.stats("memory") if row["by"] == "line") == 12


def test_a_program_without_steps_goes_light_too(tmp_path):
    source = "import torch\nx = torch.ones(2)\nfor _ in range(2_500_000): x.add_(x)"
    done = record(tmp_path, source + "\nfor _ in range(1_500_000): x.add_(x)")
    assert 1_000_000 < counts(done.capture)["aten::add_"] < 3_500_000
    assert "detail from only a part of the run" in cli("stats", done.capture).stdout


def test_millions_of_tiny_steps_are_counted_exactly_and_the_slowest_is_kept(tmp_path):
    source = """
        import time, opscope
        from opscope.recording.session import detail_policy
        detail_policy.FIRST_ALLOWANCE = -1  # as once a model's operators have used it up
        time.sleep(0.3)
        for step in range(2_000_000):
            with opscope.span("work"):
                if step == 1_500_000:
                    time.sleep(0.4)
            opscope.step()
    """
    trace = opscope.load(record(tmp_path, source).capture)
    assert trace.store.row_counts["phases"] < 1_000_000
    assert trace.stats()["detail"]["steps"] == trace.stats()[0]["count"] == 2_000_000
    assert (
        trace.sql("SELECT arg_max(step, duration_us) AS step FROM steps WHERE steady")[0]["step"] == 1_500_000
    )
    assert "only stretches of them were kept" in trace.stats().warnings[0]


def test_a_forked_worker_writes_only_its_own_definitions(tmp_path):
    source = """
        import torch
        for _ in range(3):
            list(torch.utils.data.DataLoader(torch.ones(4, 2), 2, num_workers=2,
            multiprocessing_context="fork"))
    """
    capture = record(tmp_path, source).capture
    *workers, parent = sorted(path.stat().st_size for path in capture.glob("*/definitions"))
    assert len(workers) == 6 and max(workers) < parent / 5
    assert counts(capture)["aten::stack"] == 6
    assert opscope.load(capture).store.complete


def test_steps_without_any_operator_go_light_too(tmp_path):
    """Each nap makes a detailed step ask the kernel what its thread waited for."""
    source = """
        import time, opscope
        from opscope.recording.session import detail_policy
        from opscope.recording.session.process import State, recorder
        detail_policy.FIRST_ALLOWANCE = 0.01  # the whole of it would take half a minute
        end = time.monotonic() + 60
        while recorder.state is not State.LIGHT and time.monotonic() < end:
            time.sleep(0.001)
            opscope.step()
        for _ in range(200):
            time.sleep(0.001)
            opscope.step()
    """
    detail = opscope.load(record(tmp_path, source).capture).stats()["detail"]
    assert 0 < detail["detailed_steps"] < detail["steps"] - 100


def test_rare_slow_steps_that_begin_after_the_detailed_start_are_explained(tmp_path):
    program = """
import torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)))
optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.ones(4, 8)
large = torch.ones(80_000, 8)
for step in range(6000):
    model(large if step > 3000 and step % 97 == 0 else x).mean().mul(0).backward()
    optimizer.step()
"""
    trace = opscope.load(record(tmp_path, program).capture)
    steps = trace.stats("step")
    assert not all(row["detailed"] for row in steps[:3000])
    assert any(row["detailed"] for row in steps[3001:] if row["step"] % 97 == 0)
    assert sum(row["share"] for row in trace.explain().budget if row["cause"] == "unrecorded") < 0.1


SECOND_STAGE = """
import torch
torch.set_num_threads(1)
first = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)))
optimizer, x = torch.optim.Adagrad(first.parameters()), torch.ones(4, 8)
for _ in range(3000):
    first(x).sum().backward()
    optimizer.step()
backbone, head = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))), torch.nn.Linear(512, 2)
second, optimizer = torch.nn.Sequential(backbone, head), torch.optim.SGD(head.parameters(), 0)
x, kept = torch.ones(128, 512), []
for _ in range(900):
    second(x).sum().backward()
    optimizer.step()
    kept.append(x + 1)
"""


def test_a_shorter_second_stage_with_its_own_optimizer_is_followed(tmp_path):
    trace = opscope.load(record(tmp_path, SECOND_STAGE).capture)
    steps, found = trace.stats("step"), {own["kind"]: own for own in trace.explain().findings}
    assert not all(row["detailed"] for row in steps[:3000])
    assert found.keys() >= {"unused-gradients", "memory-growth"}
    assert found["memory-growth"]["where"]["holder"] == "kept"
