"""Threads that wait for locks. Only a cycle is a deadlock."""

import re
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from recorded import record

import opscope

pytestmark = pytest.mark.long

START = """
import signal, threading, time, types, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(5):
    optimizer.step()
state = types.SimpleNamespace(locks={"a": threading.Lock(), "b": threading.RLock()})
lock = threading.Lock()
def start(work):
    thread = threading.Thread(target=work, name="other", daemon=True)
    thread.start()
    time.sleep(0.1)
    return thread
signal.alarm(6)
"""
CASES = {
    "acquired in turn": (
        """
        def other():
            state.locks["b"].acquire()
            time.sleep(0.3)
            state.locks["a"].acquire()
        start(other)
        with state.locks["a"], state.locks["b"]:
            pass
        """,
        r"deadlocked.*MainThread waits .* for a lock that other holds",
    ),
    "joined under a lock": (
        """
        def other():
            with lock:
                pass
        with lock:
            start(other).join()
        """,
        r"deadlocked.*for other to end",
    ),
    "taken twice": (
        """
        def log():
            with lock: pass
        with lock: log()
        """,
        r"deadlocked.*that it itself holds",
    ),
    "never released": (
        """
        start(lock.acquire)
        with lock:
            pass
        """,
        r"has waited \S+ s for another thread.*holder was not seen",
    ),
    "used as a signal": (
        """
        start(lambda: (time.sleep(60), lock.release()))
        lock.acquire()
        lock.acquire()
        """,
        None,
    ),
    **{
        f"held by {upload}": (
            f"""
            def upload():
                with lock:
                    {upload}(60)
            start(upload)
            optimizer.step()
            with lock:
                pass
            """,
            None,
        )
        for upload in ("time.sleep", "threading.Event().wait")
    },
}


@pytest.fixture(scope="module")
def hangs(tmp_path_factory, in_turn):
    pytest.importorskip("torch")

    def run(case, folder):
        capture = record(folder, START + textwrap.dedent(CASES[case][0]), check=False).capture
        return [own for own in opscope.load(capture).explain().findings if own["kind"] == "hang"]

    folders = [tmp_path_factory.mktemp("locks") for _ in CASES]
    with ThreadPoolExecutor(len(CASES)) as pool:  # they only wait
        return dict(zip(CASES, pool.map(run, CASES, folders), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_what_is_said_of_a_wait_for_a_lock(hangs, case):
    said = [f"{own['cause']} {own['evidence']}" for own in hangs[case]]
    if pattern := CASES[case][1]:
        assert len(said) == 1 and re.search(pattern, said[0]), said
    else:
        assert said == []
