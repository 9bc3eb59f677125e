"""The ranks of one job share a capture, and no other job gets into it."""

import json
import os
import subprocess
import sys

import pytest
from recorded import counts, write

import opscope

pytestmark = pytest.mark.long


def start_job(folder, name, size, *options, ranks=None, **variables):
    """As `srun opscope run program.py NAME` does."""
    script = folder / "program.py"
    if not script.exists():
        write(folder, "import opscope, sys\nwith opscope.span(sys.argv[1]): pass")
    return [
        subprocess.Popen(
            [sys.executable, "-m", "opscope", "run", "-q", *options, script, name, f"cuda:{rank}"],
            cwd=folder,
            env=os.environ | {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(size)} | variables,
        )
        for rank in ranks or range(size)
    ]


def finish(processes):
    assert [process.wait() for process in processes] == [0] * len(processes)


def captures(folder):
    return sorted((counts(capture) for capture in folder.glob("*.opscope")), key=str)


def test_a_larger_job_does_not_join_a_smaller_one(tmp_path):
    finish(start_job(tmp_path, "work", 2))
    finish(start_job(tmp_path, "work", 4))
    assert captures(tmp_path) == [{"work": 2}, {"work": 4}]


def test_the_same_job_run_again_gets_a_new_capture(tmp_path):
    for _ in range(2):
        finish(start_job(tmp_path, "work", 3))
    assert captures(tmp_path) == [{"work": 3}, {"work": 3}]


def test_jobs_with_one_command_are_told_apart_by_their_ids(tmp_path):
    for step, rank in [("0", 0), ("1", 1), ("1", 0), ("0", 1)]:
        finish(start_job(tmp_path, "work", 2, ranks=[rank], SLURM_STEP_ID=step, SLURM_LOCALID=step))
        if rank != int(step):
            assert counts(tmp_path / ("program-2.opscope" if step == "1" else "program.opscope")) == {
                "work": 2
            }


def test_jobs_without_ids_are_told_apart_by_their_commands(tmp_path):
    finish(start_job(tmp_path, "a", 3) + start_job(tmp_path, "b", 3))
    assert captures(tmp_path) == [{"a": 3}, {"b": 3}]


def test_a_free_seat_in_an_old_capture_is_not_taken(tmp_path):
    finish(start_job(tmp_path, "work", 2, ranks=[0]))
    for path in (tmp_path / "program.opscope").rglob("*"):
        os.utime(path, (1e9, 1e9))
    finish(start_job(tmp_path, "work", 2, ranks=[1]))
    assert captures(tmp_path) == [{"work": 1}, {"work": 1}]


def test_every_rank_may_ask_to_overwrite(tmp_path):
    for attempt, size in enumerate([4, 4, 4, 2, 4, 4]):
        finish(start_job(tmp_path, f"try {attempt}", size, "-o", "same", "--overwrite"))
        assert counts(tmp_path / "same") == {f"try {attempt}": size}


def profile_as(rank, monkeypatch, path, name, **options):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", str(rank))
    with opscope.profile(path, **options), opscope.span(name):
        pass


def test_a_named_capture_is_for_one_run_of_a_job(tmp_path, monkeypatch):
    for rank in (0, 1):
        profile_as(rank, monkeypatch, tmp_path, "work")
    assert [process.rank for process in opscope.load(tmp_path).store.dimensions.processes] == [0, 1]
    with pytest.raises(opscope.OpscopeError, match="earlier capture"):
        profile_as(1, monkeypatch, tmp_path, "work")


def test_a_rank_that_records_again_replaces_only_itself(tmp_path, monkeypatch):
    for rank, name in [(0, "first"), (0, "second"), (1, "first"), (1, "second")]:
        profile_as(rank, monkeypatch, tmp_path, name, overwrite=True)
    assert counts(tmp_path) == {"second": 2}


def test_the_launchers_variables_are_not_stored(tmp_path):
    finish(start_job(tmp_path, "work", 2, SLURM_JOB_ID="job-of-the-year"))
    header = (tmp_path / "program.opscope" / "capture.json").read_text()
    assert json.loads(header)["job"]["size"] == 2
    assert "job-of-the-year" not in header
