"""`opscope.profiler`: what `dumps()` costs as a recording grows, and MXNet beside its own profiler."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Measure, interleaved

MXNET_PYTHON = Path(__file__).resolve().parent.parent / ".venv-mxnet" / "bin" / "python"

DUMPS = """
import os, statistics, sys, time
from opscope import profiler

profiler.set_config(aggregate_stats=True, fusion="keep", filename=sys.argv[2])
profiler.set_state("run")
spans = [profiler.Domain("work").new_task(f"task {number}") for number in range(20)]
for _ in range(int(sys.argv[1]) // len(spans)):
    for span in spans:
        span.start()
        span.stop()
times = []
for _ in range(21):
    began = time.perf_counter()
    profiler.dumps()
    times.append(time.perf_counter() - began)
print(statistics.median(times), flush=True)
os._exit(0)  # the dump at exit is not what is measured
"""

# From the start of recording until the trace and the table are there.
MXNET = """
import importlib, sys, time
import mxnet as mx

package, workload, api, count = sys.argv[1:]
profiler = importlib.import_module(f"{package}.profiler")

def tiny_operators(count, x=mx.nd.ones(4)):
    for _ in range(20 * count):
        x + x

net = mx.gluon.nn.Sequential()
net.add(*(mx.gluon.nn.Dense(256, "relu") for _ in range(3)), mx.gluon.nn.Dense(10))
net.initialize()
trainer = mx.gluon.Trainer(net.collect_params(), "sgd")

def training(count, x=mx.nd.ones((64, 256))):
    for _ in range(count):
        with mx.autograd.record():
            loss = net(x).mean()
        loss.backward()
        trainer.step(64)
        loss.asscalar()

work = globals()[workload]
work(3)
mx.nd.waitall()
profiler.set_config(aggregate_stats=True, profile_api=api)
began = time.perf_counter()
profiler.set_state("run")
work(int(count))
mx.nd.waitall()
profiler.set_state("stop")
profiler.dumps()
profiler.dump()
print(time.perf_counter() - began)
"""


def _seconds(python: Path | str, source: str, *arguments: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), "-c", source, *map(str, arguments)]
        return float(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)


def measure(scale: float) -> Iterator[Measure]:
    rounds = 3 if scale >= 1 else 1
    sizes = {"few": 10_000, "many": max(int(10_000_000 * scale), 20_000)}
    cases = {
        name: functools.partial(_seconds, sys.executable, DUMPS, size, "profile.json")
        for name, size in sizes.items()
    }
    took = interleaved(cases, rounds)
    yield Measure(
        f"dumps() after {sizes['many']:,} events, against 10,000",
        took["many"] / took["few"],
        f"{took['many'] * 1e6:.0f} us against {took['few'] * 1e6:.0f} us",
        at_most=2,
    )

    if not MXNET_PYTHON.exists():
        print("MXNet is not measured: there is no .venv-mxnet.", file=sys.stderr)
        return
    steps = max(int(500 * scale), 5)
    for title, workload, api in [
        ("tiny operators", "tiny_operators", True),
        ("tiny operators without profile_api", "tiny_operators", False),
        ("training an MLP", "training", True),
    ]:
        cases = {
            package: functools.partial(_seconds, MXNET_PYTHON, MXNET, package, workload, api, steps)
            for package in ("opscope", "mxnet")
        }
        took = interleaved(cases, rounds)
        yield Measure(
            f"MXNet, {title}: run time against mx.profiler",
            took["opscope"] / took["mxnet"],
            f"{took['opscope']:.2f} s against {took['mxnet']:.2f} s",
            at_most=1.15,
        )
