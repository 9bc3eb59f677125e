"""Real processes that hang, run out of memory, raise or are killed."""

import os
import pickle
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from recorded import record, write
from support import SHARED, TORCHRUN, cli, needs_shared, python

import opscope

pytest.importorskip("torch")
pytestmark = [pytest.mark.long, pytest.mark.usefixtures("in_turn")]

PROGRAM = Path(__file__).with_name("programs.py")
DUMPS = SHARED / "traces/gpu/flight-recorder"
# The kind, the comment on the line to look at, and the ranks at fault.
ENDINGS = {
    "skipping_rank": ("hang", "skipped ahead", [1]),
    "spinning_rank": ("hang", "spins", [1]),
    "locking_rank": ("hang", "holds the GIL", [1]),
    "subgroup_rank": ("hang", "lost its way", [2]),
    "async_rank": ("hang", "skipped ahead", [1]),
    "device_rank": ("hang", "launches nothing", [1]),
    "leaving_rank": ("crash", "leaves", None),
    "dead_producer": ("hang", "starved", []),
    "hungry_worker": ("out-of-memory", "too much", None),
    "crashing_worker": ("crash", "faults", None),
    "stuck_worker": ("hang", "stuck", []),
    "deadlock": ("hang", "deadlocked", []),
    "long_batch": ("out-of-memory", "attends", None),
    "error": ("crash", "raises", None),
    "silent_stage_rank": ("hang", "sends no more", [0]),
    "downloading_rank": ("crash", "after a pause", None),
    "quota": ("crash", "not ours", None),
    "wrapped": ("out-of-memory", "printed", None),
    "hungry_thread": ("out-of-memory", "in a thread", None),
    "first_batch": ("out-of-memory", "attends", None),
    "first_loss": ("out-of-memory", "in the loss", None),
}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")

    def run(case):
        launcher = [TORCHRUN] * (case in ("skipping_rank", "spinning_rank"))
        done = cli("run", "-o", folder / case, *launcher, PROGRAM, case, cwd=folder, check=False)
        return done, opscope.load(folder / case).explain()

    cases = [
        *ENDINGS,
        "idle",
        "segfault",
        "exit",
        "interrupt",
        "killed",
        "dead_rank",
        "evaluating_rank",
        "saving_rank",
    ]
    with ThreadPoolExecutor(3) as pool:  # most of them only wait
        return dict(zip(cases, pool.map(run, cases), strict=True))


@pytest.mark.parametrize("case", ENDINGS)
def test_the_ending_leads_with_its_line(ended, case):
    (done, verdict), (kind, comment, ranks) = ended[case], ENDINGS[case]
    first = verdict.findings[0]
    assert (first["kind"], first.get("ranks")) == (kind, ranks), verdict
    line = first["where"]["line"]
    assert f"# {comment}" in "".join(PROGRAM.read_text().splitlines()[line - 1 - (comment == "spins") : line])
    assert f"Verdict: {kind}" in done.stderr and verdict.budget


def test_out_of_memory_names_the_request_its_layer_and_what_set_the_step_apart(ended):
    finding = ended["long_batch"][1].findings[0]
    assert (finding["requested_bytes"], finding["step"], finding["where"]["layer"]) == (
        4 * 4 * 20_000**2,
        8,
        "0",
    )
    assert "[4, 20000, 8]" in finding["evidence"] and "ulimit -v" in finding["evidence"]


@pytest.mark.parametrize("case", ["first_batch", "first_loss"])
def test_the_first_step_is_step_0_and_its_graph_is_not_called_unused(ended, case):
    verdict = ended[case][1]
    assert verdict.findings[0]["step"] == 0 and "no_grad" not in repr(verdict)


def test_the_headline_gives_the_status_and_an_error_is_shown(ended):
    for case in ENDINGS:
        done, verdict = ended[case]
        assert verdict.exit_status == done.returncode
        if done.returncode:
            name = (
                f"status {done.returncode}" if done.returncode > 0 else signal.Signals(-done.returncode).name
            )
            assert name in verdict.headline
        if case in ("skipping_rank", "quota", "downloading_rank"):
            assert re.search(r"raised (Runtime|Value)Error", repr(verdict))
            assert re.search(r"Verdict: (?s:.*)raised\s+(Runtime|Value)Error", done.stderr)


def test_a_signal_is_named_and_a_secret_is_not(ended):
    done, verdict = ended["segfault"]
    assert done.returncode == -11 and "SIGSEGV in step 8" in verdict.findings[0]["cause"]
    assert verdict.findings[0]["where"]["function"] == "misbehave"
    assert "hunter2" not in repr(ended["error"][1]) and "bad label" in repr(ended["error"][1])


@pytest.mark.parametrize(("case", "endings"), [("exit", []), ("interrupt", []), ("idle", ["crash"])])
def test_leaving_and_waiting_for_work_are_no_hang(ended, case, endings):
    kinds = [finding["kind"] for finding in ended[case][1].findings]
    assert [kind for kind in kinds if kind in ("hang", "crash", "out-of-memory")] == endings


def test_a_hang_says_who_waits_in_which_collective(ended):
    evidence = ended["skipping_rank"][1].findings[0]["evidence"]
    assert re.fullmatch(
        r"Rank 1 is in barrier at \S+ after 11 collectives; "
        r"rank 0 has waited \S+ s in all_reduce number 12 at \S+",
        evidence,
    )


@pytest.mark.parametrize(("case", "rank"), [("killed", None), ("dead_rank", 1)])
def test_the_open_layer_and_span_survive_a_kill(ended, case, rank):
    finding = ended[case][1].findings[0]
    assert (finding["kind"], finding["where"]["layer"], finding["where"]["rank"]) == ("crash", "1", rank)
    assert "inside doomed part." in finding["evidence"]


@pytest.mark.parametrize("case", ["evaluating_rank", "saving_rank"])
def test_long_work_on_one_rank_is_no_hang(ended, case):
    assert "hang" not in [finding["kind"] for finding in ended[case][1].findings]


@needs_shared
@pytest.mark.parametrize(("job", "ranks"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])])
def test_flight_recorder_dumps_name_the_ranks_at_fault(tmp_path, job, ranks):
    assert opscope.load(DUMPS / job).explain().findings[0]["ranks"] == ranks
    for path in (DUMPS / job).glob("_dump_[1-9]*"):
        shutil.copyfile(path, tmp_path / path.name)
    os.truncate(tmp_path / "_dump_5", 300)
    verdict = opscope.load(tmp_path).explain()
    assert verdict.findings[0]["ranks"] == ranks and not verdict.complete
    assert "_dump_5 cannot be read" in repr(verdict) and "no dump of ranks 0, 5" in repr(verdict)


def test_a_dump_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "_dump_0").write_bytes(pickle.dumps({"version": "2.4", "entries": [Payload()]}))
    assert "only plain data" in repr(opscope.load(tmp_path).explain()) and not (tmp_path / "made").exists()


def test_workers_that_a_pool_ends_have_not_crashed(tmp_path):
    (script := tmp_path / "pool.py").write_text(
        "import multiprocessing, opscope\n"
        "def work(_): opscope.step()\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: pool.map(work, range(4))\n"
    )
    cli("run", "-o", tmp_path / "out", script)
    assert "crash" not in [finding["kind"] for finding in opscope.load(tmp_path / "out").explain().findings]


@pytest.fixture
def small_cgroup():
    """Inside the tests' own control group, so it only tightens the limits that there are."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
        if (own / "memory.limit_in_bytes").exists() and os.access(own, os.W_OK):
            (group := own / f"opscope-test-{os.getpid()}").mkdir()
            (group / "memory.limit_in_bytes").write_text(str(500 << 20))
            yield group
            group.rmdir()
            return
    pytest.skip("no control group for memory can be made here")


def test_the_kernels_kill_is_for_want_of_memory(tmp_path, small_cgroup):
    source = """
        import time, opscope
        kept = []
        for _ in range(40):
            kept.append(bytearray(b"x") * (25 << 20))
            time.sleep(0.02)
            opscope.step()
    """
    command = [sys.executable, "-m", "opscope", "run", "-o", tmp_path / "out", write(tmp_path, source)]
    done = python(
        "-c",
        f'echo $$ > {small_cgroup}/cgroup.procs && exec "$@"',
        "sh",
        *command,
        executable="sh",
        check=False,
    )
    finding = opscope.load(tmp_path / "out").explain().findings[0]
    assert (done.returncode, finding["kind"]) == (-9, "out-of-memory")
    assert "the container's limit of 500 MiB" in finding["evidence"]


def test_an_export_keeps_the_ending(tmp_path):
    source = "import os, opscope\nwith opscope.span('saving'): os.kill(os.getpid(), 9)"
    cli("export", record(tmp_path, source, check=False).capture, "-o", tmp_path / "out.json")
    assert "inside saving" in opscope.load(tmp_path / "out.json").explain().findings[0]["evidence"]
