"""Verdicts on real servers on 127.0.0.1, under default settings."""

import textwrap

import pytest
from served import serve

pytestmark = pytest.mark.long

UVICORN = "-m uvicorn service:app --port {}"
FLASK = "-m flask --app service run --port {}"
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


def share_of(verdict, cause):
    return sum(row["share"] for row in verdict.budget if row["cause"] == cause)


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
    verdict = judge(tmp_path, source, "-m waitress --listen 127.0.0.1:{} service:app", 1, requests=100)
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
    verdict = judge(tmp_path, source, "-m waitress --listen 127.0.0.1:{} service:app", 1, requests=40)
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


def test_a_batch_that_waits_for_the_next_request_is_a_window(tmp_path):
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
    (finding,) = gains(judge(tmp_path, source, UVICORN, 3, requests=90))
    assert (finding["kind"], finding["where"]["function"]) == ("queueing", "collect")
    assert "window" in finding["cause"] and finding["gain"] > 0.7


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
