"""Loops before and after training, in programs that are recorded with the defaults."""

from pathlib import Path

import pytest
from recorded import record, write
from support import cli, python

import opscope

pytest.importorskip("torch")
pytestmark = pytest.mark.long

PARTS = """
import time, torch
from torch import nn
torch.set_num_threads(1)
def network(width, depth):
    return nn.Sequential(*(own for _ in range(depth) for own in (nn.Linear(width, width), nn.Tanh())))
def train(model, inputs, steps):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
@torch.no_grad()
def apply(model, inputs, batch_size):
    for batch in inputs.split(batch_size):
        model(batch)
def go_light():
    scratch = torch.ones(1)
    for _ in range(500_000):
        scratch.view(1).detach().neg_()
"""


def explain(folder, source):
    return opscope.load(record(folder, PARTS + source).capture).explain()


@pytest.mark.parametrize("encoder", ["network(32, 40)", "(kept := network(32, 40))"], ids=["freed", "kept"])
def test_features_that_are_extracted_one_by_one_before_training(tmp_path, encoder):
    source = f"apply({encoder}.eval(), torch.ones(2000, 32), 1)\n"
    verdict = explain(tmp_path, source + "train(network(512, 3), torch.ones(256, 512), 20)")
    (finding,) = verdict.findings
    assert (finding["kind"], finding["loop"]) == ("dispatch-bound", "before")
    assert finding["where"]["function"] == "apply" and "as one batch" in finding["advice"]
    assert "2,000 calls before the steps" in finding["cause"] and 0 < finding["wall_gain"] < finding["gain"]
    training = verdict.wall_us * sum(row["share"] for row in verdict.wall if row["stage"] == "train")
    assert verdict.steps == 20 and training < 2 * 20 * verdict.step_us


def test_predictions_one_by_one_after_light_steps(tmp_path):
    source = "go_light()\ntrain(model := network(32, 40), torch.ones(4096, 32), 12)\n"
    capture = record(tmp_path, PARTS + source + "apply(model.eval(), torch.ones(6000, 32), 1)").capture
    first = opscope.load(capture).explain().findings[0]
    assert (first["kind"], first["loop"], first["where"]["function"]) == ("dispatch-bound", "after", "apply")
    assert "of that loop, which is" in " ".join(cli("explain", capture).stdout.split())


def test_loops_over_whole_batches_are_healthy(tmp_path):
    source = """
apply(network(512, 3).eval(), torch.ones(256 * 60, 512), 256)
train(model := network(512, 3), torch.ones(256, 512), 20)
apply(model.eval(), torch.ones(256 * 60, 512), 256)
"""
    assert explain(tmp_path, source).verdict == "healthy"


def test_a_slow_loop_that_is_short_beside_the_steps_is_no_finding(tmp_path):
    source = "train(model := network(512, 3), torch.ones(256, 512), 200)\n"
    assert explain(tmp_path, source + "apply(model.eval(), torch.ones(600, 512), 1)").verdict == "healthy"


def test_a_run_is_not_healthy_while_a_long_loop_has_no_detail(tmp_path):
    """This recorder details steps only, and the last of these is light."""
    source = "train(model := network(512, 3), torch.ones(256, 512), 19)\n"
    script = write(tmp_path, PARTS + source + "apply(model.eval(), torch.ones(256 * 90, 512), 256)")
    python(Path(__file__).with_name("findings") / "programs/record.py", tmp_path / "out", "auto", script)
    verdict = opscope.load(tmp_path / "out" / Path(script).name).explain()
    assert verdict.verdict == "not enough data" and "90 calls after the steps" in verdict.headline
