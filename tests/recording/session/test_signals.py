"""Signals, job control and the terminal are as under plain `python`, with a summary and without one."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from recorded import write

pytestmark = pytest.mark.long

RUN = [sys.executable, "-m", "opscope", "run"]
LAUNCHERS = {"plain": [sys.executable], "quiet": [*RUN, "-q"], "summary": RUN}


@pytest.fixture(params=LAUNCHERS)
def command(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source: [*LAUNCHERS[request.param], str(write(tmp_path, source))]


def start(command):
    """As a shell does it: in a group of its own, in the same session."""
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, preexec_fn=os.setpgrp
    )


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def test_signal_handling_is_the_programs_own(command):
    source = """
        import os, signal, sys, threading
        print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(0, []))
        print([int(line[7:], 16) % 2**31 for line in open("/proc/self/status") if line.startswith("SigIgn")])
        print(threading.enumerate()[1:], sys.path, sys.argv, sys.getprofile(), sys.gettrace(), __name__)
        print([os.readlink(fd.path) for fd in os.scandir("/proc/self/fd") if "memfd" in os.readlink(fd.path)])
    """
    ours = [*command(source), "-o", "--quiet", "a b"]
    assert subprocess.check_output(ours) == subprocess.check_output([sys.executable, *ours[-4:]])


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os.kill(os.getpid(), 15)", "ctypes.string_at(0)"])
def test_the_exit_status_is_the_programs(command, ending):
    ours = command(f"import ctypes, os, sys; {ending}")
    assert subprocess.run(ours).returncode == subprocess.run([sys.executable, ours[-1]]).returncode != 0


@pytest.mark.parametrize("leaves_group", [False, True])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_reaches_the_program_once(command, send, leaves_group):
    names = ["SIGTERM", "SIGINT", "SIGRTMIN", "SIGPWR", "SIGPROF", "SIGTSTP", "SIGCONT", "SIGWINCH"]
    source = f"""
        import os, select, signal, time
        if {leaves_group}:
            os.setpgrp()
        for name in {names}:
            signal.signal(getattr(signal, name), lambda *_, name=name: print(name, flush=True))
        print("ready", flush=True)
        # In one long read, Python 3.14 does not handle a signal that came while the last handler ran.
        while not select.select([0], [], [], 0.01)[0]:
            pass
        time.sleep(0.5)
    """
    with start(command(source)) as running:
        running.stdout.readline()
        for name in names:
            send(running.pid, getattr(signal, name))
            assert running.stdout.readline() == f"{name}\n"
        assert running.communicate("")[0] == ""
    assert running.returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGTSTP, signal.SIGSTOP])
def test_a_job_stops_and_goes_on_as_one(command, stop):
    with start(command("import os; print(os.getpid(), flush=True); input()")) as running:
        program = int(running.stdout.readline())
        for target in (running.pid, -running.pid, program):
            os.kill(target, stop)
            assert os.WSTOPSIG(os.waitpid(running.pid, os.WUNTRACED)[1]) == stop
            wait_until(lambda: is_stopped(program))
            os.kill(target, signal.SIGCONT)
            wait_until(lambda: not is_stopped(program) and not is_stopped(running.pid))
            time.sleep(0.3)
        running.communicate("\n")
    assert running.returncode == 0


def test_killing_it_kills_the_program(command):
    with start(command("import time; print('ready', flush=True); time.sleep(60)")) as running:
        running.stdout.readline()
        running.kill()
        assert select.select([running.stdout], [], [], 30)[0]
        assert running.stdout.read() == ""


def test_the_terminal_serves_a_program_that_makes_its_own_group(command):
    source = """
        import os, sys, time
        os.setpgrp()
        try:
            print("waiting", flush=True)
            time.sleep(60)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        sys.exit(int(input()))
    """
    arguments = command(source)
    pid, terminal = pty.fork()
    if pid == 0:
        # As in a shell, the job is not the session's leader.
        try:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # which a test run in the background ignores
            job = subprocess.Popen(arguments, preexec_fn=os.setpgrp)
            os.tcsetpgrp(0, job.pid)
            os._exit(job.wait())
        finally:
            os._exit(1)
    shown = b""
    for awaited, typed in [(b"waiting", b"\x03"), (b"interrupted", b"42\n")]:
        while awaited not in shown:
            assert select.select([terminal], [], [], 30)[0], shown
            shown += os.read(terminal, 1000)
        time.sleep(0.3)  # any Python misses a signal that arrives just as `sleep` begins
        os.write(terminal, typed)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 42
    os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_during_the_summary_leaves_the_exit_status(number, tmp_path):
    script = write(tmp_path, "import os; print(os.getpid())")
    with start([*RUN, "-o", tmp_path / "out", script]) as running:
        program = running.stdout.readline().strip()
        wait_until(lambda: not os.path.exists(f"/proc/{program}"))
        time.sleep(0.05)
        os.killpg(running.pid, number)
    assert running.returncode == 0
