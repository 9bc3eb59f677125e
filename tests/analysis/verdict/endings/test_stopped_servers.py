"""Real servers on 127.0.0.1, which are ended by SIGTERM as a container's is."""

import textwrap

import pytest
from served import serve
from support import cli

pytestmark = pytest.mark.long

APP = """
import flask, multiprocessing, os, threading, time, urllib.request, opscope
app = flask.Flask(__name__)
@app.get("/ask/<user>")
def ask(user):
    return answer()
"""


def stop(folder, source, requests=24):
    command = "-m flask --app service run --port {}"
    trace, _ = serve(folder, APP + textwrap.dedent(source), command, "ask", 1, requests)
    return trace.explain()


def kinds(verdict):
    return [own["kind"] for own in verdict.findings]


def test_a_server_that_is_stopped_has_not_crashed(tmp_path):
    verdict = stop(tmp_path, "def answer(): return time.sleep(0.03) or ''")
    assert (kinds(verdict), verdict.exit_status) == (["blocked"], -15)
    assert verdict.headline.startswith("1 problem in 25 requests")
    assert verdict.headline.endswith("It was ended by SIGTERM.")
    assert "unanswered" not in repr(verdict.warnings)
    assert "ended badly" not in cli("diff", tmp_path / "run", tmp_path / "run").stderr


def test_a_server_that_was_stuck_in_a_request_has_ended_badly(tmp_path):
    source = """
        @app.get("/stuck")
        def ask_the_backend():
            time.sleep(600)
        def answer():
            if flask.request.path.endswith("alice0"):
                url = flask.request.host_url + "stuck"
                threading.Thread(target=urllib.request.urlopen, args=[url], daemon=True).start()
            return time.sleep(0.25) or ""
    """
    verdict = stop(tmp_path, source)
    assert kinds(verdict)[0] == "crash"
    (note,) = (own for own in verdict.warnings if "unanswered" in own)
    assert "ask_the_backend" in note


def test_a_training_job_that_serves_on_the_side_is_cut_short(tmp_path):
    source = """
        import torch
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def train():
            while True:
                model(torch.ones(8)).sum().backward()
                optimizer.step()
        threading.Thread(target=train, daemon=True).start()
        def answer(): return ""
    """
    assert kinds(stop(tmp_path, source))[0] == "crash"


@pytest.mark.parametrize(("lasts", "has_crashed"), [(None, False), (8, True)])
def test_a_models_process_goes_with_its_server_unless_it_went_long_before(tmp_path, lasts, has_crashed):
    source = f"""
        def work(parent):
            for _ in range({lasts} or 10**6):
                if os.getppid() != parent:
                    break
                time.sleep(0.005)
                opscope.step()
            os.kill(os.getpid(), 9)
        multiprocessing.get_context("fork").Process(target=work, args=[os.getpid()]).start()
        def answer(): return time.sleep(0.15) or ""
    """
    assert ("crash" in kinds(stop(tmp_path, source))) == has_crashed
