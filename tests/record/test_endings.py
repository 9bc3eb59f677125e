"""However a program ends, its exit status is its own and its recording is there."""

import os
import signal
import subprocess
import sys
import time

import pytest
from recorded import counts, record, write

import opscope

SPANS = """
import ctypes, os, signal, sys, threading, opscope
def work():
    for _ in range(10_000):
        with opscope.span("work"):
            pass
thread = threading.Thread(target=work)
thread.start(); work(); thread.join()
"""


@pytest.mark.parametrize(
    ("ending", "status", "complete"),
    [
        ("pass", 0, True),
        ("sys.exit(3)", 3, True),
        ("raise ValueError", 1, True),
        ("raise KeyboardInterrupt", -signal.SIGINT, True),
        ("os._exit(4)", 4, False),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, False),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, False),
        ("ctypes.string_at(0)", -signal.SIGSEGV, False),
    ],
)
def test_every_ended_span_survives(ending, status, complete, tmp_path):
    done = record(tmp_path, SPANS + ending, check=False)
    assert done.returncode == status
    table = opscope.load(done.capture).stats()
    assert [(row["name"], row["count"]) for row in table] == [("work", 20_000)]
    assert table.complete is complete
    assert bool(table.warnings) is not complete


def test_without_mapped_files_a_kill_loses_only_the_last_moment_and_says_so(tmp_path):
    ending = "import time; time.sleep(1); os.kill(os.getpid(), 9)"
    done = record(tmp_path, SPANS + ending, env={"OPSCOPE_PLAIN_WRITES": "1"}, check=False)
    assert not list(done.capture.glob("*/*.ring"))
    assert counts(done.capture) == {"work": 20_000}
    assert "last 0.1 s" in opscope.load(done.capture).stats().warnings[0]


def test_signal_handling_is_the_programs_own(tmp_path):
    source = """
        import signal, sys, threading
        print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(0, []))
        print([int(line[7:], 16) % 2**31 for line in open("/proc/self/status") if line.startswith("SigIgn")])
        print(threading.enumerate()[1:], sys.path, sys.argv, sys.getprofile(), sys.gettrace(), __name__)
    """
    done = record(tmp_path, source, arguments=["-o", "--quiet", "a b"])
    plain = subprocess.check_output(
        [sys.executable, tmp_path / "program.py", "-o", "--quiet", "a b"], text=True
    )
    assert (done.stdout, done.stderr) == (plain, "")


def start(tmp_path, source):
    command = [sys.executable, "-m", "opscope", "run", "-q", "-o", tmp_path / "out", write(tmp_path, source)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_program_once(send, tmp_path):
    source = """
        import signal, sys, time
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        print("ready", flush=True)
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)
        sys.exit(40 + len(got))
    """
    with start(tmp_path, source) as running:
        running.stdout.readline()
        send(running.pid, signal.SIGTERM)
    assert running.returncode == 41


def test_killing_opscope_kills_the_program(tmp_path):
    with start(tmp_path, "import time; print('ready', flush=True); time.sleep(60)") as running:
        running.stdout.readline()
        began = time.monotonic()
        running.kill()
        assert running.stdout.read() == ""
        assert time.monotonic() - began < 30


def test_a_capture_reads_exactly_while_it_is_written(tmp_path):
    source = """
        import select, sys, opscope
        print("ready", flush=True)
        while not select.select([sys.stdin], [], [], 0.002)[0]:
            for _ in range(500):
                with opscope.span("first"):
                    pass
                with opscope.span("second"):
                    pass
    """
    with start(tmp_path, source) as running:
        running.stdout.readline()
        seen = []
        for _ in range(6):
            trace = opscope.load(tmp_path / "out")
            found = {row["name"]: row["count"] for row in trace.stats()}
            assert found.get("first", 0) - found.get("second", 0) in (0, 1)
            assert trace.store.rows("SELECT count(*) = count(DISTINCT start) FROM spans") == [(True,)]
            assert (
                trace.stats().warnings[0].endswith("is still running; this is what it has finished so far.")
            )
            seen.append(found.get("first", 0))
    assert seen == sorted(seen)
    assert seen[-1] > 0
    assert opscope.load(tmp_path / "out").stats().complete


def test_closing_every_descriptor_harms_neither_side(tmp_path):
    source = """
        import os, time, opscope
        os.closerange(3, 1024)
        with open("mine.txt", "w") as file:
            os.chdir("/")
            for _ in range(20_000):
                with opscope.span("work"):
                    pass
            file.write("mine")
    """
    done = record(tmp_path, source)
    assert (tmp_path / "mine.txt").read_text() == "mine"
    assert counts(done.capture) == {"work": 20_000}
