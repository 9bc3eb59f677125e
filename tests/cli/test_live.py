"""`opscope top` and `opscope ctl`, on jobs that really run."""

import contextlib
import json
import os
import pty
import select
import shutil
import subprocess
import sys
import termios
import time

import pytest
from recorded import write
from support import cli, cli_json, python

import opscope
from opscope.analysis.live import watcher
from opscope.analysis.live.watcher import Watcher
from opscope.output.terminal.live import screen
from opscope.reading.capture.reader import process_folders, read_process
from opscope.recording.session.capture_folder import create_capture

pytestmark = pytest.mark.long

TWO_RANKS = """
    import json, os, time, torch, torch.distributed as dist

    def train(rank):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        times = []
        for batch in torch.utils.data.DataLoader(torch.ones(50_000, 256), num_workers=1):
            model(batch).sum().backward()
            optimizer.step()
            times.append(time.time_ns())
            time.sleep(0.03)
            if len(times) == 2:
                open(f"ready{rank}", "w").close()
            done = torch.tensor(float(os.path.exists("done")))
            dist.all_reduce(done)
            if done:
                break
        with open(f"times{rank}", "w") as file:
            json.dump(times, file)

    torch.optim.SGD([torch.ones(1)])  # its imports are slow, and need happen only once
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""

MARKED = """
    import os, time, opscope

    def stuck():
        while os.path.exists("hang"):
            time.sleep(0.01)

    while not os.path.exists("done"):
        for _ in range(300):
            with opscope.span("work"):
                pass
        time.sleep(0.02)
        stuck()
        opscope.step()
"""


# A busy machine may take longer to switch than a person would wait.
PATIENT = "import opscope.cli as cli, sys; sys.modules['opscope.cli.ctl']._PATIENCE_SECONDS = 120; cli.main()"


def switch(capture, *arguments):
    return python("-c", PATIENT, "ctl", capture, *arguments).stdout


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def glance_when(capture, holds):
    return eventually(lambda: holds(glance := Watcher(capture).glance()) and glance)


def steps_of(glance):
    return [row.step for row in glance.processes if row.steps >= 3]


@contextlib.contextmanager
def running(folder, source, *options):
    capture = folder / "job.opscope"
    command = [sys.executable, "-m", "opscope", "run", "-q", "-o", capture, *options, write(folder, source)]
    with subprocess.Popen(command, cwd=folder) as job:
        try:
            eventually((capture / "capture.json").exists)
            yield capture, job
        finally:
            (folder / "hang").unlink(missing_ok=True)
            (folder / "done").touch()


def test_two_ranks_and_their_workers_are_switched_on_and_off_twice(tmp_path):
    with running(tmp_path, TWO_RANKS, "--paused") as (capture, job):
        eventually(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        paused = cli("top", capture).stdout
        assert "paused, 5 processes" in paused
        assert f"opscope ctl {capture} run" in paused
        last = 0
        for _ in range(2):
            assert switch(capture, "run") == "Recording: 5 of 5 running processes.\n"
            glance = glance_when(
                capture, lambda g, last=last: sum(step > last + 8 for step in steps_of(g)) == 2
            )
            ranks = [row for row in glance.processes if row.steps]
            assert [row.rank for row in ranks] == [0, 1]
            assert all(row.memory[0].live_bytes >= 256 * 256 * 4 for row in ranks)
            assert "aten::addmm" in {row.name for row in glance.operators}
            assert {"0", "1"} <= {row.name for row in glance.layers}
            answer = json.loads(switch(capture, "stop", "--format", "json"))
            assert answer == {"state": "paused", "processes": 5, "switched": 5, "warnings": []}
            glance = Watcher(capture).glance()
            assert {device.live_bytes for row in glance.processes for device in row.memory} == {None}
            last = max(steps_of(glance))
            time.sleep(0.5)
    assert job.returncode == 0

    rows = opscope.load(capture).stats("step")
    for rank in (0, 1):
        ended = json.loads((tmp_path / f"times{rank}").read_text())
        own = {row["step"]: row["total_us"] * 1000 for row in rows if row["rank"] == rank}
        assert sum(step - 1 not in own for step in own) == 2
        for step, dur in own.items():
            # By the program's own clock, it ran after the step before the previous one had ended.
            assert 0 < dur < ended[step] - ended[step - 2]
    refused = cli("ctl", capture, "run", check=False)
    assert refused.returncode == 2
    assert "has ended, so there is nothing to switch" in refused.stderr


def test_a_terminal_is_refreshed_until_the_job_ends(tmp_path):
    ours, theirs = pty.openpty()
    before, seen = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text in seen

    with running(tmp_path, MARKED) as (capture, _):
        command = [sys.executable, "-m", "opscope", "top", capture.name]
        environment = {**os.environ, "TERM": "xterm"}
        top = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment, cwd=tmp_path)
        eventually(lambda: shows(b"Self a step"))
        cli("ctl", capture, "stop")
        eventually(lambda: shows(b"paused, 1 process"))
    eventually(lambda: shows(b"the job has ended"))
    assert top.wait(60) == 0
    assert seen.rindex(b"\x1b[?1049l") < seen.rindex(b"the job has ended")
    assert termios.tcgetattr(theirs) == before
    os.close(ours), os.close(theirs)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A job that hung and was killed, and a glance at it while it hung."""
    folder = tmp_path_factory.mktemp("killed")
    with running(folder, MARKED) as (capture, job), pytest.MonkeyPatch.context() as patch:
        glance_when(capture, lambda glance: max(steps_of(glance), default=0) > 100)
        (folder / "hang").touch()
        patch.setattr(watcher, "WINDOW_NS", 300_000_000)
        hung = glance_when(capture, lambda g: g.stalled and [row.name for row in g.functions] == ["stuck"])
        os.kill(hung.processes[0].pid, 9)
        job.wait()
    return capture, hung


@pytest.mark.parametrize(("width", "height"), [(80, 24), (50, 8), (20, 2)])
def test_a_stalled_job_is_shown_as_such_within_the_terminal(killed, width, height):
    lines = screen(killed[1], "job", width, height, None, styled=False).split("\n")
    assert len(lines) <= height
    assert max(map(len, lines)) <= width
    assert "No step has ended for" in lines[1] if height > 2 else lines == ["recording, 1 process"]


def test_json_of_a_killed_job(killed):
    found = cli_json("top", killed[0])
    [process], [work] = found["processes"], found["operators"]
    assert (found["state"], found["stalled"], found["warnings"]) == ("killed", False, [])
    assert (work["name"], work["count"]) == ("work", 300 * process["steps"])


def test_only_the_newest_events_of_a_huge_capture_are_read(killed, tmp_path):
    capture = shutil.copytree(killed[0], tmp_path / "huge.opscope")
    [segment] = capture.glob("*/*.events")
    events = segment.read_bytes()
    with segment.open("wb") as file:
        file.seek(2 << 30)  # a hole, which no reader could get past
        file.write(events)
    huge, small = Watcher(capture).glance(), Watcher(killed[0]).glance()
    assert (huge.operators, huge.warnings) == (small.operators, [])


def test_the_newest_events_are_an_unbroken_end_of_all(killed):
    def starts(newest):
        part = read_process(process_folders(killed[0])[0], newest)
        found = [start for table, columns in part.batches if table == "spans" for start in columns["start"]]
        assert newest is None or part.complete
        return sorted(found)

    everything = starts(None)
    size = sum(path.stat().st_size for path in killed[0].glob("*/*.events"))
    for newest in (size // 2, size // 2 + 1, 2 * size // 3):
        tail = starts(newest)
        assert 0 < len(tail) < len(everything)
        assert tail == everything[-len(tail) :]


def test_a_capture_with_no_process_yet(tmp_path):
    capture = create_capture(tmp_path / "early.opscope", "early")
    assert screen(Watcher(capture).glance(), "early", 80, 24, None, False).startswith("early: waiting for")
    assert "Any that starts will be paused" in cli("ctl", capture, "stop").stdout


def test_ctl_run_says_that_a_step_window_is_still_closed(tmp_path):
    with running(tmp_path, MARKED, "--steps", "1000000:") as (capture, _):
        glance_when(capture, lambda glance: glance.state == "paused")
        done = cli("ctl", capture, "run")
    assert done.stdout == "Recording: 0 of 1 running process.\n"
    assert "begins at the --steps window" in done.stderr


@pytest.mark.parametrize("arguments", [["top", "."], ["ctl", ".", "run"]])
def test_a_folder_that_is_no_capture_is_left_alone(tmp_path, arguments):
    done = cli(*arguments, cwd=tmp_path, check=False)
    assert (done.returncode, os.listdir(tmp_path)) == (2, [])
    assert "is no capture" in done.stderr
