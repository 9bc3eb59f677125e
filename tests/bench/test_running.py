"""`opscope bench` on real engines, with tiny networks."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from support import cli

import opscope

pytestmark = pytest.mark.long

pytest.importorskip("torchvision")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

NETWORKS = """
import os, pathlib, signal, time
import torch
from torch import nn

class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Linear(4, 5)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))

def greedy():
    print("noise on stdout")
    torch.empty(2**60, dtype=torch.uint8)

def killed():
    os.kill(os.getpid(), signal.SIGKILL)

def endless():
    pathlib.Path("pid.new").write_text(str(os.getpid()))
    os.rename("pid.new", "pid")
    time.sleep(600)

def words():
    return nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(32, 2))
"""
QUICK = {"batch_size": 2, "dry_run": 1, "iteration": 3, "threads": 1}


def configure(folder, **keys):
    (folder / "nets.py").write_text(NETWORKS)
    (folder / "config.json").write_text(json.dumps(QUICK | keys))
    return ["bench", "-c", "config.json"]


def results_in(folder):
    return {result["name"]: result for result in json.loads((folder / "out/results.json").read_text())}


def counts(folder, result, by="name"):
    return {row["name"]: row["count"] for row in opscope.load(folder / "out" / result["capture"]).stats(by)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    from PIL import Image

    folder = tmp_path_factory.mktemp("sweep")
    (folder / "photos/cats").mkdir(parents=True)
    Image.new("L", (40, 30)).save(folder / "photos/cats/grey.JPG")
    (folder / "photos/cut.png").write_bytes(b"\x89PNG")
    keys = {"network": "nets:Tiny", "input_shape": [3, 16, 16], "data": "photos"}
    done = cli(*configure(folder, **keys, mode=["imperative", "symbolic"], train=[False, True]), cwd=folder)
    return folder, results_in(folder), done.stdout


def test_every_case_is_timed_and_saved_as_json_and_csv(sweep):
    folder, results, _ = sweep
    engines = [result["engine"] for result in results.values()]
    assert engines == ["PyTorch", "PyTorch", "ONNX Runtime", "torch.export"]
    rows = list(csv.DictReader(io.StringIO((folder / "out/results.csv").read_text())))
    for result, row in zip(results.values(), rows, strict=True):
        assert (result["status"], result["input_shape"], len(result["times_ms"])) == ("ok", [3, 16, 16], 3)
        assert result["median_ms"] == sorted(result["times_ms"])[1] == float(row["median_ms"])
        assert result["samples_per_s"] == pytest.approx(2000 / result["median_ms"])
        assert result["peak_memory_bytes"] > 10**7
    assert "nets-Tiny-symbolic-train" in (folder / "out/run-1/report.html").read_text()


def test_a_capture_holds_exactly_the_profiled_iterations(sweep):
    folder, results, _ = sweep
    for result in results.values():
        layers = counts(folder, result, "layer")
        assert layers["body.0"] == layers["head"] == 3
        assert counts(folder, result).get("aten::convolution_backward", 0) == 3 * result["train"]


def test_modes_are_compared_layer_by_layer(sweep):
    _, results, printed = sweep
    for work in ("infer", "train"):
        symbolic = results[f"nets-Tiny-symbolic-{work}"]
        assert symbolic["baseline"] == f"nets-Tiny-imperative-{work}"
        assert any(gain["name"] == "head" and gain["ms"] > 0 for gain in symbolic["layer_gains"])
    assert printed.count("Fastest: ") == 2
    assert all(title in printed for title in ("Median", "p99", "Spread", "Samples/s", "Peak memory", "Gain"))


def test_each_case_saves_a_connected_graph(sweep):
    folder, results, _ = sweep
    for result in results.values():
        graph = json.loads((folder / "out" / result["graph"]).read_text())
        assert graph["inputs"] == [{"name": "input", "shape": [2, 3, 16, 16], "dtype": "float32"}]
        (first,) = [node for node in graph["nodes"] if "input" in node["inputs"]]
        assert first["layer"] == "body.0" and "conv" in first["op"].lower()
        assert (graph["nodes"][-1]["layer"], graph["nodes"][-1]["outputs"]) == ("head", graph["outputs"])


def test_hybrid_runs_compiled_code(tmp_path):
    cli(*configure(tmp_path, network="nets:words", input_shape=[8], mode="hybrid"), cwd=tmp_path)
    (result,) = results_in(tmp_path).values()
    found = counts(tmp_path, result)
    assert "aten::embedding" not in found
    assert [count for name, count in found.items() if "fused_embedding" in name] == [3]
    assert {"0", "2"} <= {layer["name"] for layer in result["layers"]}


def test_failed_cases_are_reported_and_the_others_go_on(tmp_path):
    networks = ["nets:greedy", "nets:killed", "squeezenet1_1"]
    command = configure(tmp_path, network=networks, input_shape=[3, 32, 32])
    done = cli(*command, "--format", "json", cwd=tmp_path, check=False)
    assert done.returncode == 1
    greedy, killed, last = json.loads(done.stdout)
    assert [greedy["status"], killed["status"], last["status"]] == ["out of memory", "out of memory", "ok"]
    assert greedy["median_ms"] is None and greedy["error"].startswith("while building the network")
    assert "noise on stdout" in (tmp_path / "out" / greedy["log"]).read_text()
    assert any(layer["name"].startswith("features") for layer in last["top_layers"])


def test_an_onnx_file_with_and_without_fusion_and_then_again(tmp_path):
    model = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x, int64[N, 1] n) => (float[N, 2] y, int64[N, 1] m) <float[2, 2] w = {1, 2, 3, 4}> {
            product = Gemm(x, w)  y = Relu(product)  m = Neg(n) }"""
    onnx.save(onnx.parser.parse_model(model), tmp_path / "net.onnx")
    cli(*configure(tmp_path, network="net.onnx", fusion=["keep", "split"]), cwd=tmp_path)
    first = results_in(tmp_path)
    cli(*configure(tmp_path, network="net.onnx", batch_size=7), cwd=tmp_path)

    assert [result["batch_size"] for result in results_in(tmp_path).values()] == [7]
    assert json.loads((tmp_path / "out/run-1/results.json").read_text()) == list(first.values())
    has_relu = [any(name.startswith("Relu") for name in counts(tmp_path, each)) for each in first.values()]
    assert has_relu == [False, True]
    assert sum(node["share"] for node in first["net.onnx-symbolic-split"]["top_layers"]) == pytest.approx(1)


def test_an_interrupted_run_ends_its_case_and_keeps_its_results(tmp_path):
    command = configure(tmp_path, network=["nets:endless", "nets:Tiny"], input_shape=[1])
    with subprocess.Popen([sys.executable, "-m", "opscope", *command], cwd=tmp_path) as bench:
        while not (tmp_path / "pid").exists():
            assert bench.poll() is None
            time.sleep(0.05)
        bench.send_signal(signal.SIGTERM)
        assert bench.wait() == 130
    assert [result["status"] for result in results_in(tmp_path).values()] == ["not run", "not run"]
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}")
