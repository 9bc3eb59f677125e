import os
import re
from collections import Counter

import pytest
from recorded import record, rows

import opscope
from opscope.formats.kinds import Cpu, Sleep

PROGRAM = """\
import hashlib, multiprocessing, threading, time

def compute():
    began = time.perf_counter()
    while time.perf_counter() - began < 0.8: sum(range(1000))

def naïve_wait():
    time.sleep(0.8)

def without_the_lock():
    began = time.perf_counter()
    while time.perf_counter() - began < 0.8:
        hashlib.sha256(DATA).digest()

def in_thread():
    time.sleep(0.8)

def in_worker():
    compute()

def brief_python_between_sleeps():
    for _ in range(300):
        burst()
        time.sleep(0.002)

def burst():
    began = time.perf_counter()
    while time.perf_counter() - began < 0.002:
        pass

DATA = bytes(5_000_000)
Process = multiprocessing.get_context("fork").Process
for helper in (threading.Thread(target=in_thread), Process(target=in_worker)):
    helper.start(); helper.join()
compute(); naïve_wait(); without_the_lock(); brief_python_between_sleeps()
"""


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return record(tmp_path_factory.mktemp("sampled"), PROGRAM).capture


@pytest.mark.parametrize(
    ("function", "column"),
    [("compute", "python_us"), ("naïve_wait", "waiting_us"), ("without_the_lock", "native_us")],
)
def test_python_time_stands_apart_from_waiting_and_native_code(capture, function, column):
    row = rows(capture, "function")[function]
    assert row["count"] is None
    assert row[column] > max(400_000, 0.7 * row["self_us"])


def test_threads_and_workers_are_sampled(capture):
    found = rows(capture, "function")
    assert found["in_thread"]["total_us"] > 400_000
    assert found["in_worker"]["total_us"] > 400_000


def test_lines_are_the_real_ones(capture):
    lines = {(row["name"], row["line"]): row["self_us"] for row in opscope.load(capture).stats("line")}
    assert min(lines["compute", 5], lines["naïve_wait", 8], lines["without_the_lock", 13]) > 400_000


def test_python_that_never_holds_the_lock_for_long_is_still_seen(capture):
    assert rows(capture, "function")["burst"]["total_us"] > 150_000


@pytest.mark.skipif(
    not os.path.exists("/proc/self/sched"), reason="the kernel does not say when a thread ran"
)
def test_samples_say_whether_their_thread_had_a_cpu_though_the_sampler_shares_it(tmp_path):
    source = """
        import os, subprocess, sys, time
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [max(os.sched_getaffinity(0))])
        spin = "from select import select\\nwhile not select([0], [], [], 0)[0]: sum(range(1000))"
        rival = subprocess.Popen([sys.executable, "-c", spin], stdin=subprocess.PIPE)
        def work():
            ran, began = time.thread_time(), time.perf_counter()
            while time.perf_counter() - began < 3:
                sum(range(1000))
            print((time.thread_time() - ran) / (time.perf_counter() - began))
        work()
        rival.communicate()
    """
    done = record(tmp_path, source)
    store = opscope.load(done.capture).store
    times = Counter()
    for frame, cpu, dur in store.rows("SELECT frame, cpu, dur FROM samples"):
        if frame and store.dimensions.functions[store.dimensions.frames[frame].function].name == "work":
            times[Cpu(cpu)] += dur
    assert times[Cpu.HAD] / times.total() == pytest.approx(float(done.stdout), abs=0.15)
    assert times[Cpu.IN_LINE] / times.total() == pytest.approx(1 - float(done.stdout), abs=0.15)


def test_stacks_that_change_fast_and_code_that_dies_do_no_harm(tmp_path):
    source = """
        import threading, time
        def dive(depth):
            return dive(depth - 1) if depth else sum(item for item in range(20))
        def churn():
            began = time.perf_counter()
            while time.perf_counter() - began < 0.01:
                exec("def made(): return dive(400)\\nmade()", {"dive": dive})
        for _ in range(25):
            threads = [threading.Thread(target=churn) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    found = opscope.load(record(tmp_path, source).capture).stats("function")
    own = {row["name"].split(".")[-1] for row in found if row["file"].endswith("program.py")}
    assert "dive" in own
    assert own <= {"<module>", "dive", "churn", "<genexpr>", "<listcomp>"}


@pytest.mark.parametrize(("callee", "work"), [("nested", "sum(nested(10))"), ("fibonacci", "fibonacci(15)")])
def test_a_caller_keeps_the_time_of_frames_that_change_while_they_are_read(callee, work, tmp_path):
    source = f"""
        import os, time
        cores = sorted(os.sched_getaffinity(0))  # on one core the program would stand still for the sampler
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, cores[:1] if thread == os.getpid() else cores[-1:])
        def nested(depth):
            for item in nested(depth - 1) if depth else range(1000):
                yield item
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        def caller():
            began = time.perf_counter()
            while time.perf_counter() - began < 1:
                {work}
        caller()
    """
    found = rows(record(tmp_path, source).capture, "function")
    assert found["caller"]["total_us"] > 0.9 * found[callee]["total_us"]


def test_code_that_is_freed_while_it_is_read_leaves_no_garbage(tmp_path):
    source = """
        import time
        began, number = time.perf_counter(), 0
        while time.perf_counter() - began < 2:
            number += 1
            text = f"def made_{number}(): return sum(range(2000))\\nmade_{number}()"
            exec(compile(text, "/made.py", "exec"), {})
    """
    functions = opscope.load(record(tmp_path, source).capture).store.dimensions.functions
    made = [function for function in functions if function.file == "/made.py"]
    assert made
    assert all(re.fullmatch(r"made_\d+|<module>", function.name) and function.line == 1 for function in made)
    assert all(re.fullmatch(r"/.*\.py|<.*>|~|", function.file) for function in functions)


def test_after_very_many_stacks_library_frames_give_way_and_say_so(tmp_path):
    source = """
        import json, time, opscope
        for number in range(100_001):
            with opscope.span(str(number)): pass
        def late():
            began = time.perf_counter()
            while time.perf_counter() - began < 1:
                json.dumps([[1.5]] * 500, indent=1, sort_keys=True)
        late()
    """
    found = rows(record(tmp_path, source).capture, "function")
    assert found["late"]["total_us"] > 500_000
    assert "(library frames left out)" in found


def test_a_server_that_starts_just_after_a_download_is_seen_to_wait_for_its_client(tmp_path):
    source = """
        import socket, threading, time
        def connect():
            listener = socket.create_server(("127.0.0.1", 0))
            client = socket.create_connection(listener.getsockname())
            return listener, client, listener.accept()[0]
        def download(client):
            client.recv(1)
        def serve(accepted):
            accepted.recv(1)
        listener, client, accepted = connect()
        threading.Timer(0.1, accepted.send, [b"!"]).start()
        download(client)
        time.sleep(0.1)
        other_listener, client, accepted = connect()
        threading.Timer(0.5, client.send, [b"?"]).start()
        serve(accepted)
    """
    store = opscope.load(record(tmp_path, source).capture).store
    slept = Counter()
    for frame, sleep, time in store.rows("SELECT frame, sleep, sum(dur) FROM samples GROUP BY ALL"):
        slept[store.dimensions.functions[store.dimensions.frames[frame].function].name, sleep] += time
    assert slept["serve", Sleep.CLIENT] > 0.4e9
    assert slept["download", Sleep.OTHER] and not slept["download", Sleep.CLIENT]
