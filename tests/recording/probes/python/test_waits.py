"""Real programs that wait, without a framework, so that every supported Python runs them."""

import socket
import struct
import textwrap

import pytest
from recorded import record
from support import python

import opscope
from opscope.formats.kinds import Wait

PRELUDE = """
import asyncio, concurrent.futures, multiprocessing, queue, socket, threading, time
import opscope

fork = multiprocessing.get_context("fork")

def slow(*_):
    time.sleep(0.04)

def nearly_as_slow(*_):
    time.sleep(0.02)

def background(target):
    threading.Thread(target=target, daemon=True).start()

def forever(act):
    def repeat():
        while True:
            act()
    return repeat

def heartbeat():
    time.sleep(0.015)

background(forever(heartbeat))

def loop(step):
    for _ in range(24):
        step()
        opscope.step()
"""
# In each, a step takes as long as `slow`, and without it half of that.
PROGRAMS = {
    "a chain of queues": """
        raw, ready = queue.Queue(2), queue.SimpleQueue()
        background(forever(lambda: raw.put(slow())))
        background(forever(lambda: ready.put(nearly_as_slow(raw.get()))))
        loop(ready.get)
    """,
    "a manager's queue": """
        manager = fork.Manager()
        ready = manager.Queue(1)
        fork.Process(target=forever(lambda: ready.put(slow())), daemon=True).start()
        loop(lambda: nearly_as_slow(ready.get()))
    """,
    "a full queue": """
        results = queue.Queue(1)
        background(forever(lambda: slow(results.get())))
        loop(lambda: results.put(nearly_as_slow()))
    """,
    "a queue that is polled": """
        ready = queue.Queue(1)
        background(forever(lambda: ready.put(slow())))
        def step():
            while True:
                try:
                    return nearly_as_slow(ready.get(timeout=0.008))
                except queue.Empty:
                    pass
        loop(step)
    """,
    "joined threads": """
        def step():
            threads = [threading.Thread(target=target) for target in (slow, nearly_as_slow)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        loop(step)
    """,
    "futures": """
        pool = concurrent.futures.ThreadPoolExecutor(2)
        loop(lambda: [future.result() for future in [pool.submit(slow), pool.submit(nearly_as_slow)]])
    """,
    "a lock": """
        lock, asked, taken = threading.Lock(), threading.Semaphore(0), threading.Event()
        def hold():
            with asked_for():
                taken.set()
                slow()
        def asked_for():
            asked.acquire()
            return lock
        def step():
            taken.clear(), asked.release(), taken.wait(), nearly_as_slow()
            with lock:
                pass
        background(forever(hold))
        loop(step)
    """,
    "a lock that the loop has held too": """
        lock, asked, taken = threading.Lock(), threading.Semaphore(0), threading.Event()
        def hold():
            asked.acquire()
            with lock:
                taken.set()
                slow()
        def step():
            taken.clear(), asked.release(), taken.wait(), nearly_as_slow()
            with lock:
                time.sleep(0.001)
        background(forever(hold))
        loop(step)
    """,
    "a condition": """
        changed, items = threading.Condition(), []
        def produce():
            slow()
            with changed:
                items.append(1), changed.notify()
        def step():
            with changed:
                changed.wait_for(lambda: items), items.pop()
            nearly_as_slow()
        background(forever(produce))
        loop(step)
    """,
    "a process' queue": """
        ready = fork.Queue(2)
        fork.Process(target=forever(lambda: ready.put(slow())), daemon=True).start()
        loop(lambda: nearly_as_slow(ready.get()))
    """,
    "a two-way pipe": """
        ours, theirs = fork.Pipe()
        fork.Process(target=forever(lambda: theirs.send(slow(theirs.recv()))), daemon=True).start()
        loop(lambda: (ours.send(1), nearly_as_slow(), ours.recv()))
    """,
    "a pool of processes": """
        with concurrent.futures.ProcessPoolExecutor(1, fork) as pool:
            loop(lambda: (future := pool.submit(slow), nearly_as_slow(), future.result()))
    """,
    "gathered tasks": """
        async def slow():
            await asyncio.sleep(0.04)
        async def main():
            for _ in range(24):
                await asyncio.gather(slow(), asyncio.sleep(0.02))
                opscope.step()
        asyncio.run(main())
    """,
    "a task's queue, filled from a pool": """
        async def produce(ready):
            while True:
                await ready.put(await asyncio.get_running_loop().run_in_executor(None, slow))
        async def main():
            ready = asyncio.Queue(2)
            producer = asyncio.create_task(produce(ready))
            for _ in range(24):
                await ready.get(), await asyncio.sleep(0.02)
                opscope.step()
        asyncio.run(main())
    """,
}


def load(tmp_path, program):
    return opscope.load(record(tmp_path, PRELUDE + textwrap.dedent(program)).capture)


def kernel_describes_unix_sockets():
    """It answers a request for all of them with a list, and not with an error. See sock_diag(7)."""
    request = struct.pack("IHHII BBHIIIII", 40, 20, 0x301, 0, 0, socket.AF_UNIX, 0, 0, 0, 0, 0, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 4) as kernel:
            kernel.send(request)
            kind, error = struct.unpack_from("4xH10xi", kernel.recv(4096))
    except OSError:
        return False
    return kind == 20 or not error


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_slow_side_is_found_and_gains_until_the_other_is_the_limit(tmp_path, name):
    if "manager" in name and not kernel_describes_unix_sockets():
        pytest.skip("this kernel does not say which sockets are connected")
    trace = load(tmp_path, PROGRAMS[name])
    verdict = trace.explain({"slow": 100})
    assert [finding["where"]["function"] for finding in verdict.findings] == ["slow"], verdict
    # A busy machine makes every sleep somewhat longer.
    assert 0.3 < verdict.findings[0]["gain"] < 0.56 and 0.3 < verdict.what_if["gain"] < 0.56, verdict
    assert trace.explain({"heartbeat": 100}).what_if["gain"] == pytest.approx(0, abs=0.01)


def test_a_call_that_blocks_the_event_loop_holds_up_every_task(tmp_path):
    program = """
        def look_up():
            time.sleep(0.005)
        async def handle(asked):
            look_up()
            asked.put_nowait(reply := asyncio.get_running_loop().create_future())
            await reply
        async def answer(asked):
            while True:
                replies = [await asked.get() for _ in range(8)]
                await asyncio.sleep(0.02)
                opscope.step()
                [reply.set_result(1) for reply in replies]
        async def main():
            task = asyncio.create_task(answer(asked := asyncio.Queue()))
            for _ in range(20):
                await asyncio.gather(*(handle(asked) for _ in range(8)))
        asyncio.run(main())
    """
    verdict = load(tmp_path, program).explain({"look_up": 2})
    first = verdict.findings[0]
    assert first["where"]["function"] == "look_up" and "asyncio.to_thread" in first["advice"], verdict
    assert (first["gain"], verdict.what_if["gain"]) == pytest.approx((2 / 3, 1 / 3), abs=0.1), verdict


# In each, `slow` could overlap with itself. The advice has to name what keeps it from that.
WITHOUT_OVERLAP = {
    "call it outside": """
        lock, ready = threading.Lock(), queue.Queue(8)
        def produce():
            with lock:
                slow()
            ready.put(1)
        [background(forever(produce)) for _ in range(3)]
        loop(lambda: [ready.get() for _ in range(2)])
    """,
    "Let more of them through": """
        async def slow():
            await asyncio.sleep(0.01)
        async def ask(limit):
            async with limit:
                await slow()
        async def main():
            limit = asyncio.Semaphore(2)
            for _ in range(24):
                await asyncio.gather(*(ask(limit) for _ in range(12)))
                opscope.step()
        asyncio.run(main())
    """,
    "Hand out all": """
        pool = concurrent.futures.ThreadPoolExecutor(4)
        loop(lambda: [pool.submit(slow).result() for _ in range(2)])
    """,
    "once, before the loop": """
        def step():
            process = fork.Process(target=slow)
            process.start(), process.join()
        loop(step)
    """,
    "Start that work earlier": """
        pool = concurrent.futures.ThreadPoolExecutor(4)
        loop(lambda: list(pool.map(slow, range(4))))
    """,
}


@pytest.mark.parametrize("advice", WITHOUT_OVERLAP)
def test_advice_names_what_keeps_the_work_from_overlapping(tmp_path, advice):
    verdict = load(tmp_path, WITHOUT_OVERLAP[advice]).explain()
    assert advice in verdict.findings[0]["advice"], verdict


def test_work_that_reports_its_progress_is_still_handed_out_once(tmp_path):
    program = """
        pool, progress = concurrent.futures.ThreadPoolExecutor(4), queue.Queue()
        def work(_):
            time.sleep(0.01), progress.put(1), time.sleep(0.04)
        loop(lambda: list(pool.map(work, range(4))))
    """
    verdict = load(tmp_path, program).explain()
    assert "Start that work earlier" in verdict.findings[0]["advice"], verdict


SERVER = """
    listener = socket.create_server(("127.0.0.1", 0))
    def client():
        with socket.create_connection(listener.getsockname()) as connection:
            for _ in range(24):
                time.sleep(0.03), connection.send(b"?"), connection.recv(1)
    fork.Process(target=client).start()
"""
SERVERS = {
    "on one thread": """
    connection = listener.accept()[0]
    loop(lambda: (connection.recv(1), nearly_as_slow(), connection.send(b"!")))
    """,
    "with tasks": """
    async def nearly_as_slow():
        await asyncio.sleep(0.02)
    async def main():
        async def handle(reader, writer):
            while await reader.read(1):
                await nearly_as_slow(), writer.write(b"!"), opscope.step()
            done.set()
        done = asyncio.Event()
        await asyncio.start_server(handle, sock=listener), await done.wait()
    asyncio.run(main())
    """,
}


@pytest.mark.parametrize("name", SERVERS)
def test_a_server_waits_for_its_clients_for_free_and_for_its_backend_not(tmp_path, name):
    verdict = load(tmp_path, SERVER + SERVERS[name]).explain()
    assert [finding["where"]["function"] for finding in verdict.findings] == ["nearly_as_slow"], verdict
    assert verdict.findings[0]["share"] > 0.7 and "waiting for requests" in " ".join(verdict.observations)


def test_a_socket_that_the_program_connected_is_its_own_time(tmp_path):
    program = """
    listener = socket.create_server(("127.0.0.1", 0))
    def store():
        connection = listener.accept()[0]
        while connection.recv(1):
            slow(), connection.send(b"!")
    fork.Process(target=store, daemon=True).start()
    connection = socket.create_connection(listener.getsockname())
    def download():
        connection.send(b"?"), connection.recv(1)
    loop(download)
    """
    (finding,) = load(tmp_path, program).explain().findings
    assert finding["where"]["function"] == "download" and finding["gain"] > 0.8


def test_a_thread_that_spins_is_blamed_for_the_waits_for_the_gil(tmp_path):
    program = """
    def poll():
        while True:
            pass
    background(poll)
    loop(lambda: [time.sleep(0.0001) for _ in range(8)])
    """
    finding = load(tmp_path, program).explain().findings[0]
    assert (finding["kind"], finding["where"]["function"]) == ("gil-contention", "poll")


def test_a_flood_of_handoffs_is_recorded_in_stretches(tmp_path):
    program = """
    items = queue.SimpleQueue()
    loop(lambda: [(items.put(1), items.get()) for _ in range(20_000)])
    """
    kinds = dict(load(tmp_path, program).store.rows("SELECT kind, count(*) FROM waits GROUP BY 1"))
    assert kinds[Wait.GAP] >= 1 and kinds[Wait.PUT] + kinds[Wait.GET] < 200_000


@pytest.mark.parametrize("trains", [True, False])
def test_the_waits_of_light_training_steps_are_thinned_and_a_servers_are_not(tmp_path, trains):
    program = f"""
    from opscope import _native
    if {trains}:
        _native.note_training()
    _native.set_detail(False)
    items = queue.SimpleQueue()
    for _ in range(2000):
        [(items.put(1), items.get()) for _ in range(10)]
        opscope.step()
    """
    kinds = dict(load(tmp_path, program).store.rows("SELECT kind, count(*) FROM waits GROUP BY 1"))
    recorded = kinds[Wait.PUT] + kinds[Wait.GET]
    # The loop may reach into a second epoch, whose first 3,000 are recorded too.
    assert (Wait.GAP in kinds and 19_000 < recorded <= 26_000) if trains else recorded == 40_000


SEEN_FROM_INSIDE = """
import asyncio, copy, inspect, pickle, queue, threading, traceback
from unittest import mock

for function in (queue.Queue.get, threading.Event.wait, asyncio.Handle._run):
    print(inspect.isfunction(function), function.__doc__, inspect.signature(function), type(function))
    print(pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function)
print(mock.create_autospec(queue.Queue, instance=True).put(1) is not None)
lock = threading.Lock()
for fail in (lambda: queue.Queue().get(timeout=0.001), queue.SimpleQueue().get_nowait, lock.release,
             queue.Queue.get, lambda: lock.acquire(False, 1), lambda: queue.SimpleQueue().get(block=False)):
    try:
        fail()
    except Exception:
        print(traceback.format_exc())
threading.Thread(target=queue.Queue().get, daemon=True).start()
"""


def test_the_program_sees_the_same_functions_and_tracebacks(tmp_path):
    done = record(tmp_path, SEEN_FROM_INSIDE)
    (script,) = tmp_path.glob("*.py")
    assert done.stdout == python(script).stdout
