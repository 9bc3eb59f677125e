"""Whole verdicts on the stand-in, under default settings, in runs whose steps are mostly light."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from stand_in_gpu import environment
from support import cli, cli_json

import opscope

pytestmark = pytest.mark.long

pytest.importorskip("torch")

PROGRAM = Path(__file__).with_name("loops.py")
KILLED = ("hanging", "toiling", "absent_rank")
CASES = (*KILLED, "gpu_bound", "losing", "input_bound", "syncing", "launch_bound")
STEP_US = 100 * 401  # of `gpu_bound`: the stand-in leaves a microsecond between kernels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    variables = environment() | {"OPSCOPE_GPU": "unchecked"}

    def run(case):
        command = [PROGRAM, case]
        if case == "absent_rank":
            command = [
                "sh",
                "-c",
                'export WORLD_SIZE=2; RANK=0 "$@" & RANK=1 "$@"; wait',
                "sh",
                sys.executable,
                *command,
            ]
        cli("run", "-q", "-o", case, *command, cwd=folder, env=variables, check=case not in KILLED)

    with ThreadPoolExecutor(len(CASES)) as pool:
        list(pool.map(run, CASES))
    return folder


def load(folder, case):
    trace = opscope.load(folder / case)
    detailed = [row["detailed"] for row in trace.stats("step")]
    assert 0 < sum(detailed) < len(detailed) / 2
    return trace


def share(trace, cause):
    return sum(row["share"] for row in trace.explain().budget if row["cause"] == cause)


def line(comment):
    return next(
        n for n, text in enumerate(PROGRAM.read_text().splitlines(), 1) if text.endswith(f"# {comment}")
    )


def test_a_device_that_is_always_busy(folder):
    trace = load(folder, "gpu_bound")
    assert (trace.explain().verdict, trace.store.complete) == ("healthy", True)
    assert share(trace, "arithmetic") > 0.97
    steps = [row for row in trace.stats("step") if not row["warm_up"]]
    assert {row["device_us"] for row in steps} == {40_000}
    for key in ("total_us", "forward_us"):
        assert np.percentile([row[key] for row in steps], [5, 95]) == pytest.approx(STEP_US, rel=0.01)
    (device,) = trace.stats("device")
    assert (device["count"], device["compute_us"]) == (20_001, 9_000_000)
    assert device["kernel_wait_us"] == pytest.approx(20_000, rel=0.02)
    assert trace.explain(what_if={"gemm": 2}).what_if["gain"] == pytest.approx(0.5, abs=0.1)


def test_top_and_an_export_have_the_devices_times_too(folder, tmp_path):
    (process,) = cli_json("top", folder / "gpu_bound")["processes"]
    assert process["step_us"] == pytest.approx(STEP_US, rel=0.01)
    cli("export", folder / "gpu_bound", "--steps", "150:160", "-o", tmp_path / "cut.json")
    assert [row["device_us"] for row in opscope.load(tmp_path / "cut.json").stats("step")] == [40_000] * 10


def test_a_host_that_launches_too_slowly(folder):
    trace = load(folder, "launch_bound")
    finding = trace.explain().findings[0]
    assert finding["kind"] == "device-idle" and " 300 kernels of typically 500 ns" in finding["evidence"]
    (device,) = trace.stats("device")
    assert (device["count"], device["compute_us"]) == (300_000, 150_000)
    assert device["host_wait_us"] > device["kernel_wait_us"] + device["other_wait_us"]


def test_a_slow_loader(folder):
    (finding,) = load(folder, "input_bound").explain().findings
    assert (finding["kind"], finding["where"]["line"]) == ("input-bound", line("reads"))


def test_a_sync_in_each_step(folder):
    trace = load(folder, "syncing")
    finding = trace.explain().findings[0]
    assert (finding["kind"], finding["where"]["line"]) == ("host-device-sync", line("syncs"))
    assert "cuStreamSynchronize" in finding["evidence"]
    assert share(trace, "host-device sync") > 3 * share(trace, "device idle")


def test_diff_compares_the_devices_steps(folder):
    step_time = cli_json("diff", folder / "gpu_bound", folder / "syncing")["overall"][0]
    assert (step_time["a"], step_time["verdict"]) == (pytest.approx(STEP_US, rel=0.01), "slower")


def test_steps_whose_records_were_lost_are_unknown_and_not_idle(folder):
    trace = load(folder, "losing")
    busy = [row["device_us"] for row in trace.stats("step")][1:]
    assert busy.count(None) >= 20 and set(busy) == {None, 40_000}
    assert trace.explain().findings == [] and share(trace, "unrecorded") > 0.1 > share(trace, "device idle")
    table = trace.stats("device")
    assert table[0]["idle_us"] < 0.03 * table[0]["window_us"] and "were not recorded" in str(table.warnings)


def test_light_steps_of_a_capture_from_before_sums_are_unknown(folder):
    trace = opscope.load(folder / "gpu_bound")
    for table in ("device_sums", "device_waits", "device_watch"):
        trace.store.rows(f"DELETE FROM {table}")
    steps = list(trace.stats("step"))[1:]
    assert {row["device_us"] for row in steps if not row["detailed"]} == {None}
    assert {row["device_us"] for row in steps if row["detailed"]} - {None} == {40_000}
    assert trace.explain().verdict == "not enough data" and share(trace, "device idle") < 0.02


def test_a_hung_kernel_is_a_hang(folder):
    finding = opscope.load(folder / "hanging").explain().findings[0]
    assert (finding["kind"], finding["where"]["line"]) == ("hang", line("launches"))
    assert "for the GPU" in finding["cause"]
    assert [own["kind"] for own in cli_json("top", folder / "hanging")["endings"]] == ["hang"]


def test_a_collectives_kernel_that_waits_for_a_rank_is_not_blamed(folder):
    for found in (
        cli_json("explain", folder / "absent_rank")["findings"],
        cli_json("top", folder / "absent_rank")["endings"],
    ):
        assert (found[0]["kind"], found[0]["ranks"], found[0]["where"]["line"]) == (
            "hang",
            [1],
            line("stays away"),
        )


def test_withheld_buffers_are_no_hang_while_the_host_launches(folder):
    assert [own["kind"] for own in opscope.load(folder / "toiling").explain().findings] == ["crash"]
