"""Other people's code, unchanged, under `opscope run`."""

import runpy
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from recorded import rows
from support import TORCHRUN, cli, python
from traitlets.config import Config

import opscope

pytestmark = pytest.mark.long

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture
def run_both_ways(tmp_path, capsys, monkeypatch):
    """Checks that a program prints the same with and without opscope, and gives its trace and summary."""

    def run(name):
        recorded = cli("run", "-o", tmp_path / "out", PROGRAMS / name, cwd=tmp_path)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name])
        threads = torch.get_num_threads()
        runpy.run_path(str(PROGRAMS / name))
        torch.set_num_threads(threads)
        assert recorded.stdout == capsys.readouterr().out != ""
        trace = opscope.load(tmp_path / "out")
        assert trace.stats().complete
        assert "could not" not in recorded.stderr
        return trace

    return run


def layers(trace):
    return {row["name"]: row for row in trace.stats("layer")}


def assert_no_false_alarm(trace):
    verdict = trace.explain()
    assert verdict["verdict"] == "healthy", verdict


def test_a_hugging_face_trainer_with_gradient_accumulation(run_both_ways):
    trace = run_both_ways("trainer.py")
    assert len(trace.stats("step")) == 8
    layer = layers(trace)["distilbert.transformer.layer.1.ffn.lin1"]
    assert layer["count"] == 16
    assert layer["backward_us"] > 0
    assert_no_false_alarm(trace)


def test_generate_takes_a_step_for_each_token(run_both_ways):
    trace = run_both_ways("generate.py")
    assert len(trace.stats("step")) == 12
    assert layers(trace)["transformer.h.2.mlp.c_fc"]["count"] == 12
    assert_no_false_alarm(trace)  # the cache of keys and values is meant to grow


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module(run_both_ways):
    trace = run_both_ways("lightning_fit.py")
    steps = trace.stats("step")
    assert len(steps) == 12
    assert all(step[f"{part}_us"] > 0 for step in steps for part in ("forward", "backward", "optimizer"))
    assert layers(trace)["decoder.2"]["count"] == layers(trace)["criterion"]["count"] == 12 + 3 * 2
    assert_no_false_alarm(trace)


def test_a_program_that_uses_torch_profiler_itself(run_both_ways):
    trace = run_both_ways("own_profiler.py")
    assert len(trace.stats("step")) == 8
    assert layers(trace)["6"]["count"] == 8


def test_a_plain_numpy_script(run_both_ways):
    trace = run_both_ways("plain_numpy.py")
    assert "solve" in {row["name"] for row in trace.stats("function")}
    assert len(trace.stats("step")) == 0
    assert trace.explain()["findings"] == []


def test_a_threaded_onnx_runtime_server(run_both_ways):
    trace = run_both_ways("onnx_server.py")
    assert len(trace.stats("step")) == 121
    assert [layers(trace)[name]["count"] for name in ("first", "second", "third")] == [121] * 3
    assert_no_false_alarm(trace)


def test_two_ranks_of_ddp(tmp_path):
    recorded = cli("run", "-o", tmp_path / "out", TORCHRUN, PROGRAMS / "ddp.py")
    assert recorded.stdout == python(TORCHRUN, PROGRAMS / "ddp.py").stdout != ""
    trace = opscope.load(tmp_path / "out")
    assert trace.stats().complete
    assert [(row["rank"], row["steps"]) for row in trace.stats("rank")] == [(0, 10), (1, 10)]
    assert layers(trace)["module.2"]["count"] == 20


def test_a_notebook(tmp_path):
    cells = [
        "import opscope, torch\nmodel = torch.nn.Sequential(torch.nn.Linear(4, 4))",
        "def work():\n    return [model(torch.ones(4)) for _ in range(5)]",
        "with opscope.profile('cell', python=True) as recording:\n    work()\nrecording",
        "recording.stats('layer')",
        "%load_ext opscope",
        "%%opscope magic\nresults = work()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    # Over TCP, another test could take a port between its choice and its use.
    with tempfile.TemporaryDirectory() as sockets:
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
        nbclient.execute(notebook, str(tmp_path), config=config, startup_timeout=300, iopub_timeout=300)
    profile, table = (cell.outputs[-1].data["text/html"] for cell in notebook.cells[2:4])
    assert "<iframe" in notebook.cells[-1].outputs[-1].data["text/html"]
    assert len(opscope.load(tmp_path / "magic").stats("step")) == 5
    assert "<iframe" in profile
    assert "<table" in table
    assert len(opscope.load(tmp_path / "cell").stats("step")) == 5
    assert rows(tmp_path / "cell", "function")["work"]["count"] == 1


def test_the_pytest_fixture(opscope_profile):
    with opscope.span("work"):
        pass
    assert [row["count"] for row in opscope_profile.stats(match="work")] == [1]
    assert not opscope_profile.path.is_relative_to(Path.cwd())
