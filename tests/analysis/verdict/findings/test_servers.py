"""Verdicts on real servers on 127.0.0.1, under default settings."""

import os
import textwrap
import time

import pytest
from served import serve

pytestmark = pytest.mark.long

UVICORN = "-m uvicorn service:app --port {}"
FLASK = "-m flask --app service run --port {}"
WAITRESS = "-m waitress --listen 127.0.0.1:{} service:app"
SPIN = """
import time
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
"""


def judge(folder, source, command, clients, requests=24):
    trace, _ = serve(folder, SPIN + textwrap.dedent(source), command, "ask", clients, requests)
    return trace.explain()


def gains(verdict):
    return [own for own in verdict.findings if own["gain"]]


def without_load(verdict):
    """The part of the time that other tests do not add to. They take the CPUs, so threads wake late too."""
    return 1 - share_in(verdict, None, "waiting for a CPU") - share_in(verdict, None, "queueing")


def share_of(verdict, cause):
    return sum(row["share"] for row in verdict.budget if row["cause"] == cause) / without_load(verdict)


def share_in(verdict, function, cause=None):
    rows = [row for row in verdict.budget if row["where"]["function"] == function]
    return sum(row["share"] for row in rows if cause in (None, row["cause"]))


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_frameworks_work_is_named_and_not_laid_on_the_line_that_starts_the_server(tmp_path, loop):
    source = f"""
        import sys, fastapi, uvicorn
        app, rows = fastapi.FastAPI(), [{{"id": number}} for number in range(8000)]
        @app.get("/ask/{{user}}")
        async def read_rows(user):
            return rows
        def main():
            uvicorn.run(app, port=int(sys.argv[1]), loop="{loop}")
        main()
    """
    verdict = judge(tmp_path, source, "service.py {}", 3)
    assert "main" not in [row["where"]["function"] for row in verdict.budget]
    assert {own["where"]["function"] for own in gains(verdict)} == {"jsonable_encoder"}
    assert all("of fastapi" in own["cause"] for own in gains(verdict))
    assert sum(own["gain"] for own in gains(verdict)) > 0.5


def test_a_frameworks_usual_work_on_a_small_request_is_no_problem(tmp_path):
    source = """
        import fastapi
        app = fastapi.FastAPI()
        @app.get("/ask/{user}")
        async def ask(user):
            return {"label": 1}
    """
    assert not gains(judge(tmp_path, source, UVICORN, 1, requests=2000))


def test_a_wait_for_the_threads_of_jax_is_the_models_work(tmp_path):
    source = """
        import flask, jax, numpy
        app, weight = flask.Flask(__name__), numpy.ones((700, 700), "float32") / 700
        @jax.jit
        def model(x):
            return jax.numpy.tanh(x @ weight) @ weight @ weight
        model(weight).block_until_ready()
        @app.get("/ask/<user>")
        def ask(user):
            return str(numpy.asarray(model(weight))[0, 0])
    """
    verdict = judge(tmp_path, source, WAITRESS, 1, requests=100)
    assert "blocked" not in [own["kind"] for own in verdict.findings]
    assert share_of(verdict, "arithmetic") > 0.6


def test_compiling_for_each_length_is_one_finding_and_no_arithmetic(tmp_path):
    source = """
        import itertools, flask, jax, numpy
        app, lengths = flask.Flask(__name__), itertools.count(8)
        @jax.jit
        def model(x):
            return jax.numpy.tanh(x @ x.T).sum()
        model(numpy.ones((4, 16), "float32"))
        @app.get("/ask/<user>")
        def ask(user):
            return str(model(numpy.ones((next(lengths), 16), "float32")))
    """
    verdict = judge(tmp_path, source, WAITRESS, 1, requests=40)
    (finding,) = gains(verdict)
    assert finding["kind"] == "recompilation" and finding["gain"] > 0.6
    assert share_of(verdict, "compiling") > 0.6


def test_a_line_at_a_lock_names_the_work_that_holds_it(tmp_path):
    source = """
        import threading, flask
        app, guard = flask.Flask(__name__), threading.Lock()
        def look_up():
            time.sleep(0.03)
        @app.get("/ask/<user>")
        def ask(user):
            with guard:
                look_up()
            return ""
    """
    finding = gains(judge(tmp_path, source, FLASK, 4, requests=40))[0]
    assert (finding["kind"], finding["where"]["function"]) == ("queueing", "look_up")
    assert "lock" in finding["cause"] and "call it outside" in finding["advice"]


def assert_a_window_of_40_ms(verdict):
    (finding,) = gains(verdict)
    assert (finding["kind"], finding["where"]["function"]) == ("queueing", "collect")
    assert "window" in finding["cause"] and finding["gain"] * verdict.latency["mean_us"] > 0.75 * 40_000
    assert finding["gain"] > 0.7 * without_load(verdict)


@pytest.mark.parametrize("clients", [1, 3])
def test_a_batch_that_waits_for_the_next_request_is_a_window(tmp_path, clients):
    source = """
        import asyncio, contextlib, fastapi, torch
        app, waiting, model = fastapi.FastAPI(), asyncio.Queue(), torch.nn.Linear(8, 8)
        async def collect():
            while True:
                batch = [await waiting.get()]
                with contextlib.suppress(asyncio.TimeoutError):
                    while len(batch) < 16:
                        batch.append(await asyncio.wait_for(waiting.get(), 0.04))
                with torch.no_grad():
                    model(torch.ones(len(batch), 8))
                for answer in batch:
                    answer.set_result(1)
        @app.get("/ask/{user}")
        async def ask(user):
            app.state.task = getattr(app.state, "task", None) or asyncio.create_task(collect())
            await waiting.put(answer := asyncio.get_running_loop().create_future())
            await answer
    """
    assert_a_window_of_40_ms(judge(tmp_path, source, UVICORN, clients, requests=30 * clients))


@pytest.mark.parametrize("clients", [1, 3])
def test_a_thread_that_waits_for_the_next_request_has_a_window_too(tmp_path, clients):
    source = """
        import concurrent.futures, contextlib, queue, threading, flask, torch
        app, waiting, model = flask.Flask(__name__), queue.Queue(), torch.nn.Linear(8, 8)
        def collect():
            while True:
                batch = [waiting.get()]
                with contextlib.suppress(queue.Empty):
                    while len(batch) < 16:
                        batch.append(waiting.get(timeout=0.04))
                with torch.no_grad():
                    model(torch.ones(len(batch), 8))
                for answer in batch:
                    answer.set_result("")
        threading.Thread(target=collect, daemon=True).start()
        @app.get("/ask/<user>")
        def ask(user):
            waiting.put(answer := concurrent.futures.Future())
            return answer.result()
    """
    assert_a_window_of_40_ms(judge(tmp_path, source, FLASK, clients, requests=30 * clients))


def test_a_worker_that_polls_its_queue_and_asks_a_backend_has_no_window(tmp_path):
    source = """
        import asyncio, contextlib, fastapi
        app, waiting = fastapi.FastAPI(), asyncio.Queue()
        async def fetch():
            await asyncio.sleep(0.04)
        async def work():
            while True:
                with contextlib.suppress(asyncio.TimeoutError):
                    answer = await asyncio.wait_for(waiting.get(), 0.001)
                    await fetch()
                    answer.set_result(1)
        @app.get("/ask/{user}")
        async def ask(user):
            app.state.task = getattr(app.state, "task", None) or asyncio.create_task(work())
            await waiting.put(answer := asyncio.get_running_loop().create_future())
            await answer
    """
    (finding,) = gains(judge(tmp_path, source, UVICORN, 1))
    assert (finding["kind"], finding["where"]["function"]) == ("blocked", "fetch")


AFTER_THE_MODEL = """
    import flask, torch
    torch.set_num_threads(1)
    app, model, catalog = flask.Flask(__name__), torch.nn.Linear(256, 256), torch.ones(4000, 256)
    def search(queries):
        return len(queries @ catalog.T)
    def count(queries):
        return sum(1 for place in range(1500) if queries[0, place % 256] > 0)
    @app.get("/ask/<user>")
    def ask(user):
        with torch.inference_mode():
            return str({}(model(torch.ones(256, 256))))
"""


def test_a_large_operator_outside_the_model_is_arithmetic_in_light_steps_too(tmp_path):
    # Many operators make detail costly, and the warm-up uses up what a run's start may cost.
    costly = """
    model = torch.nn.Sequential(model, *(torch.nn.Unflatten(0, (256,)) for _ in range(100)))
    with torch.inference_mode():
        for _ in range(6000):
            model(torch.ones(256, 256))
    """
    trace, _ = serve(tmp_path, AFTER_THE_MODEL.format("search") + costly, WAITRESS, "ask", 1, 900)
    verdict = trace.explain()
    (product,) = (number for number, name in trace.store.dimensions.names.items() if name.name == "aten::mm")
    assert trace.store.rows(f"SELECT count(*) FROM spans WHERE name = {product}")[0][0] in range(1, 450)
    assert "host-work" not in [own["kind"] for own in verdict.findings]
    assert share_in(verdict, "search") > 0.5 * without_load(verdict)
    assert share_in(verdict, "search", "arithmetic") > 0.9 * share_in(verdict, "search")
    assert share_of(verdict, "arithmetic") > 0.7


def test_a_loop_over_the_elements_of_a_tensor_is_dispatch(tmp_path):
    verdict = judge(tmp_path, AFTER_THE_MODEL.format("count"), WAITRESS, 1, requests=400)
    (finding,) = gains(verdict)
    assert (finding["kind"], finding["where"]["function"]) == ("dispatch-bound", "count")
    assert finding["gain"] > 0.9 * share_in(verdict, "count")
    assert finding["gain"] > 0.6 * without_load(verdict)


def test_a_model_that_is_not_jitted_is_told_so(tmp_path):
    source = """
        import flask, flax.linen as nn, jax, numpy
        app, x = flask.Flask(__name__), numpy.ones((8, 16), "float32")
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.Dense(16)(nn.gelu(nn.Dense(16)(x)))
        class Stack(nn.Module):
            @nn.compact
            def __call__(self, x):
                for _ in range(4):
                    x = nn.LayerNorm()(Block()(x))
                return x
        model = Stack()
        weights = model.init(jax.random.PRNGKey(0), x)
        def forecast():
            return model.apply(weights, x)
        @app.get("/ask/<user>")
        def ask(user):
            return str(numpy.asarray(forecast())[0, 0])
    """
    (finding,) = gains(judge(tmp_path, source, WAITRESS, 1, requests=200))
    assert finding["kind"] == "not-compiled" and finding["where"]["file"].endswith("service.py")
    assert finding["gain"] > 0.7


def test_threads_that_are_too_brief_for_a_sample_are_judged_by_the_others(tmp_path):
    source = """
        import flask
        app = flask.Flask(__name__)
        def tokenize():
            return [word.lower() for word in ["Word"] * 40_000]
        @app.get("/ask/<user>")
        def ask(user):
            return str(len(tokenize()))
    """
    verdict = judge(tmp_path, source, FLASK, 1, requests=1500)
    (finding,) = gains(verdict)
    assert (finding["kind"], finding["where"]["function"]) == ("host-work", "tokenize")
    assert share_of(verdict, "unrecorded") < 0.05


def test_collections_are_not_laid_on_the_function_that_they_fall_in(tmp_path):
    source = """
        import gc, fastapi
        app, catalog = fastapi.FastAPI(), [[number] for number in range(600_000)]
        @app.get("/ask/{user}")
        async def ask(user):
            spin(0.002)
            gc.collect()
    """
    (finding,) = gains(judge(tmp_path, source, UVICORN, 1, requests=40))
    assert finding["kind"] == "gc-pause" and finding["gain"] > 0.6
    assert "gc.collect()" in finding["advice"]


def test_a_wait_for_a_cpu_does_not_make_the_frameworks_writes_slow(tmp_path):
    source = """
        import os, flask, torch
        torch.set_num_threads(1)
        app, model = flask.Flask(__name__), torch.nn.Linear(1024, 1024)
        @app.get("/ask/<user>")
        def ask(user):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(os.getppid()))})
            os.setpriority(os.PRIO_PROCESS, 0, 12)
            with torch.inference_mode():
                return str(model(torch.ones(32, 1024)).shape)
    """

    def take_the_servers_cpu():
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass

    trace, _ = serve(tmp_path, textwrap.dedent(source), WAITRESS, "ask", 1, 400, take_the_servers_cpu)
    verdict = trace.explain()
    assert share_in(verdict, None, "waiting for a CPU") > 0.1
    assert not gains(verdict)


def test_a_frameworks_compression_is_named_though_it_lets_go_of_the_interpreter(tmp_path):
    source = """
        import random, fastapi, fastapi.middleware.gzip
        api = fastapi.FastAPI()
        body = bytes(random.choices(b"0123", k=200_000))
        @api.get("/ask/{user}")
        async def ask(user):
            return fastapi.Response(body)
        app = fastapi.middleware.gzip.GZipMiddleware(api)
    """
    assert gains(judge(tmp_path, source, UVICORN, 1, requests=60))[0]["kind"] == "host-work"
