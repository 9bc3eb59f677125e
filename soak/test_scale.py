"""Inputs past the limits of other tools."""

import json
import os
import subprocess
import sys

import onnx_models
import onnxruntime
import pytest
from recorded import counts
from support import ROOT

import opscope


def test_twice_as_many_events_as_onnx_runtime_can_hold(tmp_path):
    with opscope.profile(tmp_path):
        session = onnxruntime.InferenceSession(onnx_models.chain(100))
        for _ in range(20_000):
            session.run(None, onnx_models.FEED)
    table = opscope.load(tmp_path).stats()
    assert [row["count"] for row in table if row["category"] == "operator"] == [20_000] * 100
    assert table.complete


def peak_bytes_of(*arguments, output):
    with output.open("w") as file:
        command = subprocess.Popen([sys.executable, "-m", "opscope", *map(str, arguments)], stdout=file)
        _, status, usage = os.wait4(command.pid, 0)
    command.returncode = status
    assert status == 0
    return usage.ru_maxrss * 1024


@pytest.fixture
def huge_trace(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("OPSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    from bench_import import write_trace

    write_trace(tmp_path / "huge.json", 16_516_500)
    yield tmp_path / "huge.json"
    (tmp_path / "huge.json").unlink()


def test_a_trace_of_two_gigabytes_is_summarised_in_one_and_a_step_cut_out(huge_trace, tmp_path):
    assert huge_trace.stat().st_size > 2 * 10**9
    peak = peak_bytes_of("stats", huge_trace, "--format", "json", output=tmp_path / "stats")
    assert peak < 10**9
    assert sum(row["count"] for row in json.loads((tmp_path / "stats").read_text())["rows"]) == 16_516_500
    peak = peak_bytes_of(
        "export", huge_trace, "--steps", "700:701", "-o", tmp_path / "step.json", output=tmp_path / "log"
    )
    assert peak < 10**9
    assert sum(counts(tmp_path / "step.json").values()) == 1001
