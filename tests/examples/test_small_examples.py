"""Each example runs at a small size, and its trace holds exactly the work that it meant to profile."""

import json
import re

import pytest
from run_example import example, on_two_ranks

import opscope

pytestmark = pytest.mark.long

pytest.importorskip("torchvision")


def rows_of(trace):
    return {row["name"]: row for row in opscope.load(trace).stats()}


def counts_of(trace, *names):
    rows = rows_of(trace)
    return [rows[name]["count"] if name in rows else 0 for name in names]


def test_matmul_divides_the_window_by_its_own_iterations(tmp_path):
    printed = example("matmul", "--size", 64, cwd=tmp_path).stdout
    products = rows_of(tmp_path / "profile_matmul_20iter.json")["aten::mm"]
    seconds, each_ms = map(float, re.search(r"duration: (\S+) s.*\n(\S+) ms/operator", printed).groups())
    assert products["count"] == 20
    assert each_ms == pytest.approx(seconds * 1000 / 20, abs=2e-4)
    assert each_ms * 1000 >= products["mean_us"] * 0.99


def test_matmul_refuses_a_window_that_it_would_never_reach(tmp_path):
    done = example("matmul", "--iter_num", 10, cwd=tmp_path, check=False)
    assert done.returncode == 2 and "the window needs" in done.stderr


def test_executor_has_whole_steps_in_both_of_its_traces(tmp_path):
    example("executor", "--fc1", 8, "--fc2", 8, "--iter_num", 3, "--profile_filename", "t.json", cwd=tmp_path)
    names = ("forward", "backward", "update", "aten::addmm", "aten::threshold_backward")
    assert counts_of(tmp_path / "t.json", *names) == [3, 3, 3, 3 * 5, 3 * 4]
    assert counts_of(tmp_path / "t_window.json", *names) == [10, 10, 10, 10 * 5, 10 * 4]


def test_ndarray_records_every_checked_operator(tmp_path):
    assert "agree with NumPy" in example("ndarray", cwd=tmp_path).stdout
    names = ("aten::broadcast_to", "aten::sum", "aten::amax", "aten::amin", "aten::mm", "check_pickle")
    assert counts_of(tmp_path / "profile_ndarray.json", *names) == [1000, 200, 200, 200, 1, 1]


def test_imageiter_records_its_workers(tmp_path):
    printed = example("imageiter", "--num-batch", 4, "--batch-size", 3, "-j", 2, cwd=tmp_path).stdout
    trace = tmp_path / "profile_imageiter.json"
    assert float(re.match(r"(\S+) images/sec \(12 images\)", printed)[1]) > 0
    assert counts_of(trace, "decode", "augment") == [12, 12]
    events = json.loads(trace.read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "decode"}) == 2


def test_sparse_learns_on_two_ranks_with_a_trace_for_each(tmp_path):
    options = ["--kvstore", "dist_sync", "--profiler", 1, "--batch-size", 32, "--num-batch", 6]
    log = on_two_ranks("sparse_end2end", *options, "--num-epoch", 2, cwd=tmp_path).stderr
    assert float(re.search(r"epoch 1: accuracy = (\S+)", log)[1]) > 0.9
    assert re.search(r"without epoch 0 = (\S+)", log)[1] == re.search(r"epoch 1: time cost = (\S+)", log)[1]
    assert " rank 1 " not in log
    for rank in (0, 1):
        trace = tmp_path / f"rank{rank}_profile_avazu_cpu_nworker2_batchsize32_outdim4.json"
        # An epoch's last read finds the end of the file.
        assert counts_of(trace, "io", "compute", "communication", "aten::embedding_bag") == [14, 24, 12, 12]


@pytest.mark.parametrize(("only", "products"), [("io", 0), ("compute", 2)])
def test_sparse_measures_one_part_of_a_users_file(tmp_path, only, products):
    (tmp_path / "mine.svm").write_bytes(
        "-1 1:0.5 7:1\r\n\r\n+1 2:1 # note\r\n1\r\n-1 3:2\r\n".encode("utf-8-sig")
    )
    options = ["--dataset", "mine.svm", "--batch-size", 2, "--measure-only", only]
    example("sparse_end2end", *options, "--profiler", 1, cwd=tmp_path)
    trace = tmp_path / "profile_mine_cpu_nworker1_batchsize2_outdim4.json"
    assert counts_of(trace, "io", "aten::embedding_bag") == [3, products]
