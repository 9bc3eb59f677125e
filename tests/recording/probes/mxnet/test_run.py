"""MXNet programs under `opscope run` and `opscope.profile`."""

import shutil
import signal
from pathlib import Path

import pytest
from profiled import left_in, needs_mxnet, run_mxnet, spans_in, trace_events
from recorded import counts

import opscope

pytestmark = needs_mxnet

RUN = ("-m", "opscope", "run", "--quiet", "-o", "out.opscope")

WINDOWS = """
    import opscope
    from workloads import network, perceptron
    data, labels = mx.nd.ones((40, 4)), mx.nd.zeros(40)

    with opscope.profile("gluon", steps="4:7"):
        net, loss_of = network(), mx.gluon.loss.SoftmaxCrossEntropyLoss()
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
        for x, y in mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(data, labels), batch_size=4):
            with mx.autograd.record():
                loss = loss_of(net(x), y)
            loss.backward(); trainer.step(4)

    with opscope.profile("inference", steps="4:7"):
        for _ in range(10):
            loss_of(net(data), labels)

    with opscope.profile("module", steps="4:7", fusion="split"):
        mx.mod.Module(perceptron()).fit(mx.io.NDArrayIter(data, labels, 4), num_epoch=1)

    with opscope.profile("workers"):
        samples = mx.gluon.data.SimpleDataset(range(6)).transform(lambda _: mx.nd.ones(2).cos())
        loader = mx.gluon.data.DataLoader(samples, batch_size=2, num_workers=1)
        list(loader)
        wait_for(lambda: ("cos", 6) in [(r["name"], r["count"]) for r in opscope.load("workers").stats()])
"""


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    shutil.copy(Path(__file__).with_name("workloads.py"), folder)
    done = run_mxnet(folder, WINDOWS)
    assert "opscope:" not in done.stderr
    return folder


@pytest.mark.parametrize(
    ("program", "backward", "count"),
    [
        ("gluon", "ImperativeBulk", 3),
        ("inference", "ImperativeBulk", 0),
        ("module", "_backward_FullyConnected", 6),
    ],
)
def test_a_window_holds_exactly_its_steps(windows, program, backward, count):
    found = counts(windows / program)
    assert found["FullyConnected"] == 6
    assert found.get(backward, 0) == count
    steps = list(opscope.load(windows / program).stats("step"))
    assert [step["step"] for step in steps] == [4, 5, 6]
    parts = (
        ["forward_us"] if program == "inference" else ["data_us", "forward_us", "backward_us", "optimizer_us"]
    )
    assert all(step[part] > 0 for step in steps for part in parts)


def test_data_workers_are_recorded_without_their_parents_events(windows):
    assert counts(windows / "workers")["cos"] == 6


def test_a_program_that_calls_mx_profiler_itself(tmp_path):
    source = """
        import json, mxnet as mx
        from mxnet.profiler import *
        a = mx.nd.ones((500, 500)); mx.nd.dot(a, a)
        mx.profiler.set_config(profile_all=True, aggregate_stats=True, filename="own.json")
        set_state("run")
        task = Domain("mine").new_task("task"); task.start()
        kept = [mx.nd.dot(a, a), mx.nd.dot(a, a)]
        task.stop(); set_state("stop")
        print(json.dumps(json.loads(mx.profiler.dumps(format="json")))); mx.profiler.dump()
        mx.nd.dot(a, a)
    """
    (dumped,) = run_mxnet(tmp_path, source, *RUN, prelude="").given
    assert (dumped["Time"]["operator"]["dot"]["Count"], dumped["Time"]["mine"]["task"]["Count"]) == (2, 1)
    assert dumped["Memory"]["Device Storage"]["Memory: cpu/0"]["Max"] == 2000
    assert [e["ph"] for e in trace_events(tmp_path / "own.json") if e["name"] == "dot"] == list("BEBE")
    assert counts(tmp_path / "own.json")["dot"] == 2
    assert (counts(tmp_path / "out.opscope")["dot"], counts(tmp_path / "out.opscope")["task"]) == (4, 1)
    peak = opscope.load(tmp_path / "out.opscope").sql(
        "SELECT max(value) AS bytes FROM counters WHERE name LIKE 'Memory%'"
    )
    assert list(peak) == [{"bytes": 4_000_000}]
    assert left_in(tmp_path) == ["out.opscope", "own.json"]


def test_a_changed_import_starts_with_what_was_configured_through_mx_profiler(tmp_path):
    source = """
        import mxnet as mx
        from opscope import profiler
        mx.profiler.set_config(profile_api=False, filename="own.json")
        profiler.set_state("run")
        mx.nd.sqrt(mx.nd.ones(3))
        mx.profiler.set_state("stop")
        mx.nd.sqrt(mx.nd.ones(3))
    """
    run_mxnet(tmp_path, source, prelude="")
    assert left_in(tmp_path) == ["own.json"]
    spans = spans_in(tmp_path / "own.json")
    assert (spans["sqrt"], spans["MXImperativeInvokeEx"]) == (1, 0)


@pytest.mark.parametrize("launcher", [RUN, ()])
def test_autostart(tmp_path, launcher):
    source = (
        "import mxnet as mx\n"
        + ("" if launcher else "from opscope import profiler\n")
        + "mx.nd.ones(3).sqrt()"
    )
    run_mxnet(tmp_path, source, *launcher, prelude="", env={"MXNET_PROFILER_AUTOSTART": "1"})
    assert spans_in(tmp_path / "profile.json")["sqrt"] == 1


def test_operators_reach_the_file_and_the_capture_before_a_kill(tmp_path):
    source = """
        begin(continuous_dump=True, dump_period=0.05)
        for _ in range(7):
            mx.nd.ones(3).sqrt()
        wait_for(lambda: os.path.exists("profile.json") and in_file().count("sqrt") == 7)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_mxnet(tmp_path, source, check=False).returncode == -signal.SIGKILL
    (capture,) = tmp_path.glob("*.opscope")
    assert counts(capture)["sqrt"] == spans_in(tmp_path / "profile.json")["sqrt"] == 7


def test_eager_products_have_their_own_shapes_whatever_order_the_engine_takes(tmp_path, monkeypatch):
    source = """
        x, wide, narrow = mx.nd.ones((64, 512)), mx.nd.ones((2048, 512)), mx.nd.ones((4, 512))
        images, kernel = mx.nd.ones((2, 8, 16, 16)), mx.nd.ones((4, 8, 3, 3))
        import opscope, time
        for step in range(40):
            time.sleep(0.1 * (step < 10))  # warm-up, which outlasts the first steps with shapes
            mx.nd.FullyConnected(x.exp().exp(), wide, num_hidden=2048, no_bias=True)
            mx.nd.FullyConnected(x, narrow, num_hidden=4, no_bias=True)
            mx.nd.Convolution(images, kernel, kernel=(3, 3), num_filter=4, no_bias=True)
            mx.nd.waitall()
            opscope.step()
    """
    run_mxnet(tmp_path, source, *RUN)
    monkeypatch.setenv("OPSCOPE_PEAKS", "1e14,1e14")  # beside which any CPU is slow
    trace = opscope.load(tmp_path / "out.opscope")
    rows = sorted((row for row in trace.stats("shape") if row["flops"]), key=lambda row: row["flops"])
    assert [row["flops"] // row["count"] for row in rows] == [
        2 * 2 * 4 * 14 * 14 * 72,
        2 * 64 * 512 * 4,
        2 * 64 * 512 * 2048,
    ]
    # By the quickest calls: one with the other's shapes would show in them, and a stall does not.
    quickest = "SELECT min(duration_us) AS us FROM spans WHERE args::VARCHAR LIKE '%[{},512]]%'"
    wide, narrow = (trace.sql(quickest.format(size))[0]["us"] for size in (2048, 4))
    assert wide > 5 * narrow
    assert [own["operator"] for own in trace.explain().findings if own["kind"] == "slow-kernel"] == [
        "FullyConnected"
    ]


def test_a_product_keeps_its_shapes_if_the_log_is_read_before_its_call_returns(tmp_path):
    source = """
        import time
        from opscope.recording.probes.mxnet import shapes
        wait = shapes.wait_for_engine
        shapes.wait_for_engine = lambda: (wait(), time.sleep(0.3))  # as if the thread then got no CPU
        for _ in range(4):
            mx.nd.dot(mx.nd.ones((8, 8)), mx.nd.ones((8, 8)))
    """
    run_mxnet(tmp_path, source, *RUN)
    (row,) = (row for row in opscope.load(tmp_path / "out.opscope").stats("shape") if row["flops"])
    assert row["count"] == 4
