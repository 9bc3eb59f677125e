"""Where a capture goes, how large it grows, and what happens when the disk says no."""

import subprocess
import sys

import pytest
from recorded import counts, folder_size, record, rows, write
from support import cli

import opscope

BUSY = """
import opscope
for _ in range(400_000):
    with opscope.span("work"):
        pass
print("finished")
"""


def test_an_unwritable_path_is_an_error_before_the_program_starts(tmp_path):
    done = cli("run", "-o", "/proc/nowhere/x", write(tmp_path, "print('ran')"), check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot write a capture to /proc/nowhere/x" in done.stderr
    with pytest.raises(opscope.OpscopeError, match="cannot write"), opscope.profile("/proc/nowhere/x"):
        pytest.fail("the block ran")


def test_running_again_takes_the_next_name(tmp_path):
    script = write(tmp_path, "import opscope, sys\nwith opscope.span(sys.argv[1]): pass")
    for name in ("first", "second"):
        cli("run", "-q", script, name, cwd=tmp_path)
    assert counts(tmp_path / "program.opscope") == {"first": 1}
    assert counts(tmp_path / "program-2.opscope") == {"second": 1}


def span_into(path, name, **options):
    with opscope.profile(path, **options), opscope.span(name):
        pass


def test_a_named_capture_is_replaced_only_when_asked(tmp_path):
    span_into(tmp_path, "first")
    with pytest.raises(opscope.OpscopeError, match="earlier capture"):
        span_into(tmp_path, "second")
    assert counts(tmp_path) == {"first": 1}
    span_into(tmp_path, "third", overwrite=True)
    assert counts(tmp_path) == {"third": 1}


def test_the_users_own_files_are_never_replaced(tmp_path):
    span_into(tmp_path / "capture", "first")
    (tmp_path / "capture" / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "capture", tmp_path / "capture" / "notes.txt"):
        with pytest.raises(opscope.OpscopeError):
            span_into(path, "second", overwrite=True)
    assert (tmp_path / "capture" / "notes.txt").read_text() == "mine"
    assert counts(tmp_path / "capture") == {"first": 1}


def test_the_ranks_of_one_job_share_a_capture_and_the_next_job_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        span_into(tmp_path, "work")
    assert [process.rank for process in opscope.load(tmp_path).store.dimensions.processes] == [0, 1]
    with pytest.raises(opscope.OpscopeError, match="earlier capture"):
        span_into(tmp_path, "work")


@pytest.mark.parametrize("ending", ["", "import os; os._exit(0)"])
def test_keep_holds_the_newest_events_and_totals_for_the_whole_run(ending, tmp_path):
    source = """
import time, opscope
with opscope.span("early"):
    time.sleep(0.05)
"""
    done = record(tmp_path, source + BUSY + "with opscope.span('late'): pass\n" + ending, "--keep", "300kB")
    assert ending or folder_size(done.capture) <= 300_000
    assert counts(done.capture) == {"early": 1, "work": 400_000, "late": 1}
    assert rows(done.capture)["early"]["total_us"] >= 50_000
    trace = opscope.load(done.capture)
    assert 10_000 < trace.store.row_counts["spans"] < 200_000
    assert trace.sql("SELECT name FROM spans ORDER BY timestamp_ns DESC LIMIT 1").rows == [{"name": "late"}]
    assert not trace.stats().complete
    assert any("--keep" in warning for warning in trace.stats().warnings)


def test_memory_stays_flat(tmp_path):
    source = """
        import opscope
        for _ in range(3):
            for _ in range(1_000_000):
                with opscope.span("work"):
                    pass
            print(int(open("/proc/self/statm").read().split()[1]) * 4096)
    """
    done = record(tmp_path, source)
    first, _, last = map(int, done.stdout.split())
    assert last - first < 1_000_000
    assert folder_size(done.capture) < 16 * 3_000_000


def test_a_write_that_fails_stops_recording_with_one_message(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))"
    done = record(tmp_path, limit + BUSY)
    assert done.stdout == "finished\n"
    assert done.stderr.count("\n") == done.stderr.count("recording stopped") == 1
    table = opscope.load(done.capture).stats()
    assert 0 < table[0]["count"] < 400_000
    assert not table.complete
    assert "stopped recording early" in table.warnings[0]


def test_a_disk_that_really_fills(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1m none {disk}"
    if subprocess.run([*private, mount], capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a small filesystem")
    script = write(
        tmp_path, BUSY + "import threading; threading.Thread(target=opscope.span('x')(int)).start()"
    )
    run = f"{sys.executable} -m opscope run -o {disk}/out {script}"
    done = subprocess.run([*private, f"{mount} && {run}"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert done.stderr.count("recording stopped") == 1
    assert "No space left on device" in done.stderr


def test_a_capture_holds_no_environment_variable(tmp_path):
    done = record(tmp_path, "pass", env={"SOME_TOKEN": "very-secret"})
    assert not [
        path for path in done.capture.rglob("*") if path.is_file() and b"very-secret" in path.read_bytes()
    ]
