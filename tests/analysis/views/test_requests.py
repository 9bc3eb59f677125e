"""Real servers on 127.0.0.1. Their work is sleeps and spins of known length."""

import pytest
from recorded import record
from served import serve

import opscope

ASGI = """
import asyncio, sys, time
from fastapi import FastAPI
app, waiting = FastAPI(), asyncio.Queue()
def crunch():
    end = time.perf_counter() + 0.03
    while time.perf_counter() < end:
        pass
async def gather_batches():
    while True:
        batch = [await waiting.get()]
        await asyncio.sleep(0.08)
        while not waiting.empty():
            batch.append(waiting.get_nowait())
        for answer in batch:
            answer.set_result(1)
@app.get("/blocking/{user}")
async def blocking(user):
    crunch()
@app.get("/lookup/{user}")
async def lookup(user):
    await asyncio.sleep(0.05)
@app.get("/batched/{user}")
async def batched(user):
    app.state.task = getattr(app.state, "task", None) or asyncio.create_task(gather_batches())
    await waiting.put(answer := asyncio.get_running_loop().create_future())
    await answer
"""
FLASK = """
import time, flask
app = flask.Flask(__name__)
@app.get("/lookup/<user>")
def lookup(user):
    time.sleep(0.05)
    return ""
"""
DJANGO = """
import time, django.conf, django.core.wsgi, django.http, django.urls, sys, wsgiref.simple_server
django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
def lookup(request, user):
    time.sleep(0.05)
    return django.http.HttpResponse()
urlpatterns = [django.urls.path("lookup/", django.urls.include([django.urls.path("<user>", lookup)]))]
app = django.core.wsgi.get_wsgi_application()
wsgiref.simple_server.make_server("127.0.0.1", int(sys.argv[1]), app).serve_forever()
"""


@pytest.mark.parametrize(
    ("source", "command", "name"),
    [
        (ASGI, "-m uvicorn service:app --port {} --loop asyncio", "GET /lookup/{user}"),
        (ASGI, "-m uvicorn service:app --port {} --loop uvloop", "GET /lookup/{user}"),
        (ASGI, "-m hypercorn service:app --bind 127.0.0.1:{} --workers 0", "GET /lookup/{user}"),
        (FLASK, "-m gunicorn service:app --bind 127.0.0.1:{}", "GET /lookup/<user>"),
        (FLASK, "-m gunicorn service:app --bind 127.0.0.1:{} --threads 2", "GET /lookup/<user>"),
        (FLASK, "-m waitress --listen 127.0.0.1:{} service:app", "GET /lookup/<user>"),
        (FLASK, "-m flask --app service run --port {}", "GET /lookup/<user>"),
        (DJANGO, "service.py {}", "GET /lookup/<user>"),
    ],
    ids=["uvicorn", "uvloop", "hypercorn", "gunicorn", "gthread", "waitress", "flask", "django"],
)
def test_each_server_gives_routes_and_a_split(tmp_path, source, command, name):
    trace, times = serve(tmp_path, source, command, "lookup", 1)
    row, other = sorted(trace.stats("request"), key=lambda own: -own["count"])
    assert (row["name"], row["count"], other["name"]) == (name, 24, "GET (no route)")
    assert row["p50_us"] == pytest.approx(times[12] * 1e6, rel=0.15)
    assert row["wait_us"] > 40_000 and row["queue_us"] + row["work_us"] + row["wait_us"] == pytest.approx(
        row["mean_us"]
    )
    (finding,) = (own for own in trace.explain().findings if own["gain"])
    assert (finding["kind"], finding["where"]["function"]) == ("blocked", "lookup")


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize(
    ("route", "culprit", "words"),
    [("blocking", "crunch", "event loop"), ("batched", "gather_batches", "window")],
)
def test_time_in_line_is_tied_to_what_was_ahead(tmp_path, loop, route, culprit, words):
    trace, times = serve(tmp_path, ASGI, f"-m uvicorn service:app --port {{}} --loop {loop}", route, 4)
    row = trace.stats("request")[0]
    assert row["p50_us"] == pytest.approx(times[12] * 1e6, rel=0.15) and row["queue_us"] > row["mean_us"] / 2
    verdict = trace.explain()
    finding = next(own for own in verdict.findings if own["gain"])
    assert (finding["kind"], finding["where"]["function"]) == ("queueing", culprit) and words in finding[
        "cause"
    ]
    assert sum(own["share"] for own in verdict.latency["slowest"]) == pytest.approx(1)
    # Of the 25 requests, all but the first, which has no route, take at least 30 ms.
    assert route != "blocking" or 15 < verdict.latency["capacity_per_s"] < 25 / (24 * 0.03)


def test_a_request_that_arrived_before_its_worker_was_forked_is_recorded(tmp_path):
    source = """
        import os, socket, time, wsgiref.simple_server
        def app(environment, start):
            start("200 OK", [])
            return []
        server = wsgiref.simple_server.make_server("127.0.0.1", 0, app)
        client = socket.create_connection(server.server_address)
        client.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        time.sleep(0.2)
        if not os.fork():
            server.handle_request()
            raise SystemExit
        os.wait()
    """
    (row,) = opscope.load(record(tmp_path, source).capture).stats("request")
    assert row["count"] == 1 and row["mean_us"] > 150_000


def test_uvloop_reports_a_failed_callback_as_it_does_unrecorded(tmp_path):
    source = """
        import asyncio, fastapi
        app = fastapi.FastAPI()
        class Failing:
            def __call__(self):
                raise ValueError
            def __repr__(self):
                return "<the program's own>"
        @app.get("/fail/{user}")
        async def fail(user):
            loop = asyncio.get_running_loop()
            loop.set_exception_handler(lambda _, facts: open("said", "w").write(facts["message"]))
            handle = loop.call_soon(asyncio.sleep)
            open("handle", "w").write(repr(handle))
            handle.cancel()
            loop.call_soon(Failing())
    """
    serve(tmp_path, source, "-m uvicorn service:app --port {} --loop uvloop", "fail", 1)
    assert (tmp_path / "said").read_text() == "Exception in callback <the program's own>"
    assert (tmp_path / "handle").read_text() == "<Handle sleep>"
