"""On a device, backward runs on a thread of autograd's while its caller sleeps."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import cli

import opscope
from opscope.formats.kinds import Phase

pytestmark = pytest.mark.long

pytest.importorskip("torch", "2.10", "a device cannot be written in Python")

PROGRAM = Path(__file__).with_name("autograd_device.py")
CASES = ("alone", "stuck_in_python", "stuck_in_compiled_code")


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autograd")

    def run(case):
        cli("run", "-q", "-o", case, PROGRAM, case, cwd=folder, check=case == "alone")
        return opscope.load(folder / case)

    with ThreadPoolExecutor(len(CASES)) as pool:
        return dict(zip(CASES, pool.map(run, CASES), strict=True))


def test_gradients_of_a_light_step_keep_their_role(traces):
    assert not traces["alone"].stats("step")[-1]["detailed"]
    roles = {row["name"]: row["bytes"] for row in traces["alone"].stats("memory") if row["by"] == "role"}
    assert roles["gradients"] == 2 * 256 * 256 * 4


def test_recomputation_is_no_forward_pass(traces):
    trace = traces["alone"]
    steps = trace.stats("step")
    assert trace.store.rows(f"SELECT count(*) FROM phases WHERE phase = {Phase.FORWARD:d}") == [(len(steps),)]
    assert all(0 < row["recompute_us"] < row["backward_us"] for row in steps)


@pytest.mark.parametrize(
    ("case", "comment"), [("stuck_in_python", "sticks"), ("stuck_in_compiled_code", "waits for the thread")]
)
def test_a_rank_that_is_stuck_in_backward_is_no_waiter(traces, case, comment):
    finding = traces[case].explain().findings[0]
    assert (finding["kind"], finding["ranks"]) == ("hang", [1])
    assert PROGRAM.read_text().splitlines()[finding["where"]["line"] - 1].endswith(f"# {comment}")
    assert "a collective of backward" not in finding["evidence"]
