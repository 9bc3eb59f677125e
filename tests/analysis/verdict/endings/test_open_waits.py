"""Hangs that only the recorded waits can explain. Each program has a heartbeat that feeds nothing."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from recorded import record

import opscope

pytestmark = pytest.mark.long

pytest.importorskip("torch")

TRAINING = """
import multiprocessing, queue, signal, socket, threading, time, torch
from concurrent.futures import ThreadPoolExecutor
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
silent, _ = socket.socketpair()
def start(job, *arguments):
    threading.Thread(target=job, args=arguments, name=job.__name__, daemon=True).start()
def heartbeat():
    while True:
        time.sleep(0.1)
def download(number):
    time.sleep(0.002) if number < 20 else silent.recv(1)  # stuck
def fetch(out, count=99):
    for number in range(count):
        out.put(download(number))
def train(next_batch):
    start(heartbeat)
    for step in range(99):
        signal.alarm(7)
        next_batch(step)
        optimizer.step()
raw, ready = queue.Queue(2), queue.Queue(2)
"""
PROGRAMS = {
    "chain": """
        def decode():
            while True:
                ready.put(raw.get())
        start(fetch, raw), start(decode), train(lambda _: ready.get())
        """,
    "pool": """
        pool = ThreadPoolExecutor(3)
        train(lambda step: pool.submit(download, step).result())
        """,
    "process": """
        import os
        def work(out):
            threading.Timer(12, os._exit, [0]).start()
            fetch(out)
        piped = multiprocessing.get_context("fork").Queue(2)
        multiprocessing.get_context("fork").Process(target=work, args=(piped,), daemon=True).start()
        train(lambda _: piped.get())
        """,
    "ended": """
        start(fetch, ready, 15)
        train(lambda _: ready.get())  # starved
        """,
    "cycle": """
        def answer():
            while True:
                ready.put(raw.get())
        def ask(step):
            step == 20 or raw.put(step)
            ready.get()  # deadlocked
        start(answer), train(ask)
        """,
    "server": """
        listener = socket.create_server(("127.0.0.1", 0))
        def receive():
            while True:
                ready.put(listener.accept())
        clients = [socket.create_connection(listener.getsockname()) for _ in range(20)]
        start(receive), train(lambda _: ready.get())
        """,
}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    def run(name, folder):
        source = TRAINING + textwrap.dedent(PROGRAMS[name])
        finding = opscope.load(record(folder, source, check=False).capture).explain().findings[0]
        return finding, source.splitlines()[(finding["where"]["line"] or 1) - 1].rpartition("# ")[2]

    with ThreadPoolExecutor(len(PROGRAMS)) as pool:
        return dict(
            zip(PROGRAMS, pool.map(run, PROGRAMS, [*map(tmp_path_factory.mktemp, PROGRAMS)]), strict=True)
        )


@pytest.mark.parametrize("name", ["chain", "pool", "process"])
def test_the_root_of_the_waits_is_the_place(endings, name):
    finding, comment = endings[name]
    assert (finding["kind"], comment) == ("hang", "stuck")
    assert "deadlock" not in finding["cause"] and "heartbeat" not in finding["evidence"]


def test_every_link_is_named(endings):
    assert "decode waits in decode" in endings["chain"][0]["evidence"]


def test_a_supplier_that_has_ended(endings):
    finding, comment = endings["ended"]
    assert comment == "starved" and "fetch, which served that queue, has ended" in finding["evidence"]


def test_only_a_cycle_is_a_deadlock(endings):
    finding, comment = endings["cycle"]
    assert comment == "deadlocked" and "deadlocked" in finding["cause"]


def test_a_wait_for_clients_is_no_hang(endings):
    assert endings["server"][0]["kind"] == "crash"
