"""Statuses, errors in threads and children, and what the job did after them. All under --quiet."""

import sys
import textwrap

import pytest
from recorded import record, write
from support import cli, cli_json

import opscope

START = """
import logging, multiprocessing, os, signal, sys, threading, time, opscope
def train(steps=8):
    for _ in range(steps):
        time.sleep(0.005)
        opscope.step()
def start(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child
def hungry():
    train()
    bytearray(1 << 50)
"""


def verdict_on(folder, source):
    return opscope.load(record(folder, START + textwrap.dedent(source), check=False).capture).explain()


def endings(verdict):
    return [own["kind"] for own in verdict.findings if own["kind"] in ("hang", "crash", "out-of-memory")]


@pytest.mark.parametrize(
    ("source", "status", "headline"),
    [
        ("sys.exit(3)", 3, "program.py exited with status 3 in step 8."),
        ("os._exit(4)", 4, "program.py exited with status 4 in step 8."),
        ("os.kill(os.getpid(), 15)", -15, "program.py was ended by SIGTERM in step 8."),
        ("{}['lr']", 1, "program.py raised KeyError in step 8. The job exited with status 1."),
    ],
)
def test_the_headline_gives_a_bad_status(tmp_path, source, status, headline):
    verdict = verdict_on(tmp_path, f"train(); {source}")
    assert (verdict.exit_status, verdict.headline, endings(verdict)) == (status, headline, ["crash"])


def test_leaving_at_once_with_status_0_is_no_crash(tmp_path):
    verdict = verdict_on(tmp_path, "train(); os._exit(0)")
    assert (verdict.exit_status, endings(verdict)) == (0, [])


@pytest.mark.parametrize(
    ("last", "after", "headline"),
    [
        ("sys.exit(5)", "| cat", "program.py exited with status 5 in step 8."),
        ("pass", "; exit 7", "The command exited with status 7."),
    ],
)
def test_a_shell_hides_no_status(tmp_path, last, after, headline):
    script = write(tmp_path, f"{START}train(); {last}")
    cli(
        "run",
        "-q",
        "-o",
        tmp_path / "out",
        "--",
        "sh",
        "-c",
        f"{sys.executable} {script} {after}",
        check=False,
    )
    assert opscope.load(tmp_path / "out").explain().headline.startswith(headline)


@pytest.mark.parametrize(
    "handler",
    [
        "print(error); sys.exit(1)",
        "logging.exception('failed'); return 1",
        "print(error); os._exit(1)",
        "print(error); return 1",
        "logging.error('failed: %s', error); return 1",
    ],
)
def test_memory_that_ran_out_counts_though_a_wrapper_caught_it(tmp_path, handler):
    source = f"""
        def main():
            try:
                hungry()
            except Exception as error:
                {handler}
        sys.exit(main())
    """
    verdict = verdict_on(tmp_path, source)
    assert endings(verdict) == ["out-of-memory"] and verdict.findings[0]["where"]["function"] == "hungry"


def test_an_error_that_was_dealt_with_is_not_blamed_for_a_later_status(tmp_path):
    source = """
        try:
            hungry()
        except MemoryError:
            logging.exception("trying a smaller batch")
        train()
        sys.exit(2)
    """
    verdict = verdict_on(tmp_path, source)
    assert endings(verdict) == ["crash"] and verdict.findings[0]["error"] is None


@pytest.mark.parametrize("between", ["train()", "pass"])
def test_a_worker_that_was_ended_on_purpose_takes_no_blame(tmp_path, between):
    source = f"""
        actor = start(lambda: train(10_000))
        train(40)
        actor.terminate()
        actor.join()
        {between}
        raise KeyError("lr")
    """
    verdict = verdict_on(tmp_path, source)
    assert verdict.headline.startswith("program.py raised KeyError")
    assert "SIGTERM" not in repr(verdict)


def test_a_job_that_recovered_says_so_and_shows_the_error(tmp_path):
    verdict = verdict_on(tmp_path, "start(hungry).join(); train()")
    assert endings(verdict) == [] and verdict.headline.endswith("went on after 1 failure, and finished.")
    assert any("raised MemoryError in hungry" in warning for warning in verdict.warnings)


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        ("start(hungry).join()", "out-of-memory", "ran out of memory"),
        ("start(lambda: (train(), os.abort())).join()", "crash", "was ended by SIGABRT"),
        (
            "threading.Thread(target=lambda: (train(), 1 / 0), name='fit').start()",
            "crash",
            "thread fit raised",
        ),
    ],
)
def test_status_0_does_not_hide_that_the_work_failed(tmp_path, source, kind, words):
    verdict = verdict_on(tmp_path, source)
    assert endings(verdict) == [kind] and words in verdict.headline
    assert verdict.headline.endswith("The job still finished with status 0.")


def test_a_bystanders_error_is_shown_and_the_programs_own_hook_still_gets_it(tmp_path):
    source = """
        threading.excepthook = lambda failed: print("hook", failed.exc_type.__name__)
        threading.Thread(target=lambda: 1 / 0, name="logger").start()
        train()
    """
    done = record(tmp_path, START + textwrap.dedent(source))
    verdict = opscope.load(done.capture).explain()
    assert done.stdout == "hook ZeroDivisionError\n" and endings(verdict) == []
    assert any("thread logger raised ZeroDivisionError" in warning for warning in verdict.warnings)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("sys.exit('loss is NaN')", "program.py:15) It said: loss is NaN."),
        ("open('no/such.bin')", "'no/such.bin'"),
        ("import subprocess; subprocess.run(['false'], check=True)", "returned non-zero exit status 1"),
    ],
)
def test_the_programs_last_words_are_kept(tmp_path, source, words):
    finding = verdict_on(tmp_path, f"train()\n{source}").findings[0]
    assert words in f"program.py:{finding['where']['line']}) {finding['evidence']}"


def test_a_second_try_in_a_shell_sets_the_status(tmp_path):
    first, second = (
        write(tmp_path, f"{START}train(); 1 / 0", "a.py"),
        write(tmp_path, f"{START}train()", "b.py"),
    )
    cli(
        "run",
        "-q",
        "-o",
        tmp_path / "out",
        "--",
        "bash",
        "-c",
        f"{sys.executable} {first} || {sys.executable} {second}",
    )
    verdict = opscope.load(tmp_path / "out").explain()
    assert (verdict.exit_status, endings(verdict)) == (0, []) and "ZeroDivisionError" in repr(verdict)


def test_an_error_counts_though_a_thread_keeps_the_process_alive(tmp_path):
    source = """
        threading.Thread(target=lambda: (time.sleep(1.5), os.kill(os.getpid(), 9))).start()
        train()
        raise ValueError("bad label")
    """
    assert verdict_on(tmp_path, source).headline.startswith("program.py raised ValueError in step 8")


@pytest.mark.parametrize(
    "start",
    [
        "asyncio.create_task(work(), name='fit'); await asyncio.sleep(0.1)",
        pytest.param(
            "async with asyncio.TaskGroup() as group: group.create_task(work())",
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="there are no task groups"),
        ),
    ],
)
def test_an_error_counts_in_a_task(tmp_path, start):
    source = f"""
        import asyncio
        async def work():
            hungry()
        async def main():
            {start}
        asyncio.run(main())
    """
    verdict = verdict_on(tmp_path, source)
    assert endings(verdict) == ["out-of-memory"] and verdict.findings[0]["where"]["function"] == "hungry"


def test_a_pools_dead_worker_leads_and_the_pools_error_follows(tmp_path):
    source = """
        import concurrent.futures
        train()
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(os.abort).result()
    """
    verdict = verdict_on(tmp_path, source)
    assert "was ended by SIGABRT" in verdict.headline and "BrokenProcessPool" in repr(verdict)


def test_a_call_site_that_runs_often_is_still_seen(tmp_path):
    source = """
        def send(pid, number):
            os.kill(pid, number)
        for _ in range(3000):
            send(os.getpid(), 0)
        actor = start(lambda: train(10_000))
        time.sleep(0.2)
        send(actor.pid, signal.SIGKILL)
        actor.join()
    """
    assert endings(verdict_on(tmp_path, source)) == []


def test_a_run_that_ended_badly_fails_the_gate_in_every_output(tmp_path):
    for name, source in (("good", "train(30)"), ("bad", "train(22); hungry()")):
        cli("run", "-q", "-o", tmp_path / name, write(tmp_path, START + source), check=False)
    gate = ("diff", "good", "bad", "--fail-over", "1000")
    for options in (
        [],
        ["--format", "markdown"],
        ["--format", "csv"],
        ["--format", "json"],
        ["-o", "d.html"],
    ):
        done = cli(*gate, *options, cwd=tmp_path, check=False)
        assert (
            done.returncode == 1
            and "B ended badly: program.py ran out of memory" in done.stdout + done.stderr
        )
    page = (tmp_path / "d.html").read_text()
    assert "ran out of memory" in page and '"tone":"bad"' in page
    assert opscope.diff(tmp_path / "bad", tmp_path / "good", 1000).gate["outcome"] == "cannot judge"
    assert cli_json("diff", tmp_path / "good", tmp_path / "bad")["b"]["ending"]["kind"] == "out-of-memory"


def test_a_worker_that_is_killed_once_its_work_is_done_has_not_failed(tmp_path):
    source = """
        import subprocess
        work = "import opscope, time; [opscope.step() for _ in range(9)]; print(flush=True); time.sleep(60)"
        command = ["sh", "-c", '"$0" -c "$1" & echo $!; wait', sys.executable, work]
        shell = subprocess.Popen(command, stdout=subprocess.PIPE)
        pid = int(shell.stdout.readline())
        shell.stdout.readline()
        subprocess.run(["kill", "-9", str(pid)])
        shell.wait()
    """
    verdict = verdict_on(tmp_path, source)
    assert not endings(verdict) and "failure" not in verdict.headline
