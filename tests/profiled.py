"""Running programs that use `opscope.profiler`, and reading the trace files that they write."""

import json
import sys
import textwrap
from collections import Counter

import pytest
from support import ROOT, python

MXNET_PYTHON = ROOT / ".venv-mxnet" / "bin" / "python"

needs_mxnet = pytest.mark.skipif(
    not MXNET_PYTHON.exists(), reason="there is no .venv-mxnet; `make test` makes it"
)

PRELUDE = """
import json, os, signal, sys, threading, time
from opscope import profiler

def work(name, times=1):
    for _ in range(times):
        with profiler.Event(name):
            pass

def begin(**settings):
    profiler.set_config(**{"aggregate_stats": True, "fusion": "keep", "continuous_dump": False, **settings})
    profiler.set_state("run")

def statistics(**options):
    found = json.loads(profiler.dumps(format="json", **options))
    return found["Time"] | found["Memory"]

def counts(category="event", **options):
    return {name: row["Count"] for name, row in statistics(**options).get(category, {}).items()}

def in_file(path="profile.json"):
    return [event["name"] for event in json.load(open(path))["traceEvents"] if event["ph"] == "X"]

def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)

def give(value):
    print(json.dumps(value), flush=True)
"""


def run(folder, source, *before, executable=sys.executable, prelude=PRELUDE, **options):
    """The finished process. Its `given` is what it passed to `give`. `before` goes ahead of the script."""
    (folder / "program.py").write_text(prelude + textwrap.dedent(source))
    done = python(*before, "program.py", cwd=folder, executable=executable, **options)
    done.given = [json.loads(line) for line in done.stdout.splitlines()]
    return done


def run_mxnet(folder, source, *before, prelude=PRELUDE + "import mxnet as mx\n", **options):
    return run(folder, source, *before, executable=MXNET_PYTHON, prelude=prelude, **options)


def trace_events(path):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(path.read_bytes(), parse_constant=refuse)["traceEvents"]


def spans_in(path):
    return Counter(event["name"] for event in trace_events(path) if event["ph"] in "XB")


def left_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "program.py")
