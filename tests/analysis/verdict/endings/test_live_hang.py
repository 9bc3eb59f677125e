"""A job that is still stuck."""

import re
import subprocess
import sys

import pytest
from recorded import record, write
from support import cli, cli_json

pytestmark = pytest.mark.long

DEADLOCK = """
import threading, time, opscope

def take(first, second):
    with opscope.span("taking locks"), first:
        time.sleep(0.2)
        with second:
            pass

locks = threading.Lock(), threading.Lock()
for _ in range(5):
    opscope.step()
threading.Thread(target=take, args=locks, name="other", daemon=True).start()
take(*locks[::-1])
"""


def test_run_says_so_once_and_top_and_explain_show_where(tmp_path):
    capture, script = tmp_path / "out", write(tmp_path, DEADLOCK)
    command = [sys.executable, "-m", "opscope", "run", "-o", capture, script]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            notice = next(line for line in job.stderr if line.strip())
            assert "looks like a hang" in notice and "program.py:7" in notice
            assert cli_json("explain", capture)["findings"][0]["kind"] == "hang"
            glance = cli_json("top", capture)
            assert [own["kind"] for own in glance["endings"]] == ["hang"]
            threads = glance["processes"][0]["threads"]
            assert [(own["thread"], own["line"], own["spans"]) for own in threads] == [
                ("MainThread", 7, ["taking locks"]),
                ("other", 7, ["taking locks"]),
            ]
            assert "Now at" in cli("top", capture).stdout
            assert "other: waiting, inside taking locks" in cli("top", capture, "--stacks").stdout
            assert job.poll() is None
        finally:
            job.terminate()
        assert "looks like a hang" not in job.stderr.read()


def test_a_server_whose_threads_take_turns_to_wait_is_no_hang(tmp_path):
    source = """
        import queue, signal, threading, opscope
        requests, jobs, turn = queue.SimpleQueue(), queue.SimpleQueue(), threading.Lock()
        def serve():
            with turn:
                requests.get()
        def work():
            jobs.get()
        for target in (serve, serve, serve, work):
            threading.Thread(target=target).start()
        signal.alarm(6)
    """
    findings = cli_json("explain", record(tmp_path, source, check=False).capture)["findings"]
    assert [own["kind"] for own in findings] == ["crash"]


def test_run_says_when_the_job_moves_again_and_watches_on(tmp_path):
    source = """
        import os, threading, time, torch
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 40
            def __getitem__(self, index):
                while index == 0 and not os.path.exists("go on"):
                    time.sleep(0.1)
                if index == 30:
                    threading.Event().wait(60)
                return torch.ones(2)
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1):
            pass
    """
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "opscope", "run", write(tmp_path, source)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as job:
        notices = (line for line in job.stderr if line.startswith("opscope:"))
        try:
            assert re.search(r"looks like a hang.*program.py:8", next(notices))
            (tmp_path / "go on").touch()
            assert "moves again" in next(notices)
            assert re.search(r"looks like a hang.*program.py:10", next(notices))
        finally:
            job.terminate()


def test_an_idle_helper_reports_no_stall_until_the_job_stops(tmp_path):
    source = """
        import multiprocessing, os, threading, time, opscope
        multiprocessing.Process(target=threading.Event().wait, daemon=True).start()
        for _ in range(120):
            time.sleep(0.1)
            opscope.step()
        print(os.path.exists("out/stalled.opscope"))
        for _ in range(300):
            time.sleep(0.1)
            if os.path.exists("out/stalled.opscope"):
                raise SystemExit
        raise TimeoutError
    """
    # `--quiet` leaves a report lying, since nothing watches for it.
    command = [sys.executable, "-m", "opscope", "run", "-q", "-o", "out", write(tmp_path, source)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "False\n"
