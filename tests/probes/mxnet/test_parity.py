"""The same programs under `mx.profiler` and `opscope.profiler`."""

import json
from pathlib import Path

import pytest
from profiled import MXNET_PYTHON, needs_mxnet, spans_in, trace_events
from support import python

import opscope

pytestmark = needs_mxnet

WORKLOADS = ["imperative", "symbolic", "hybrid", "objects", "custom"]
# A wait is an operator only if the array happens not to be ready. Custom operators run on threads that
# start as needed, each with its own seed, and that may free arrays after the stop, so they come last.
BY_CHANCE = {"custom": ("WaitForVar", "DeleteVariable", "SetSeed", "Memory: cpu/0")}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = {}
    for package in ("mxnet", "opscope"):
        folder = tmp_path_factory.mktemp(package)
        script = Path(__file__).with_name("workloads.py")
        found[package] = json.loads(
            python(script, package, *WORKLOADS, cwd=folder, executable=MXNET_PYTHON).stdout
        )
    return found["mxnet"], found["opscope"], folder


def _counts(results, workload):
    left_out = BY_CHANCE.get(workload, ("WaitForVar",))
    return {
        (group, category): {name: row["Count"] for name, row in rows.items() if not name.endswith(left_out)}
        for group in ("Time", "Memory")
        for category, rows in results[workload][group].items()
    }


@pytest.mark.parametrize("workload", WORKLOADS)
def test_categories_names_and_counts_are_the_originals(results, workload):
    original, ours, _ = results
    assert _counts(ours, workload) == _counts(original, workload)
    assert ours[workload]["Unit"] == original[workload]["Unit"]


def test_custom_operators_have_their_rows(results):
    rows = results[1]["custom"]["Time"]["Custom Operator"]
    assert {"Double::pure_python", "_backward_Double::pure_python", "Double::_mul_scalar"} <= set(rows)


@pytest.mark.parametrize("workload", [name for name in WORKLOADS if name != "objects"])
def test_f21_the_file_holds_each_span_once_and_loads_back(results, workload):
    _, ours, folder = results
    expected = {
        name: row["Count"]
        for rows in ours[workload]["Time"].values()
        for name, row in rows.items()
        if not name.startswith("MXNet C API")
    }
    assert spans_in(folder / workload) == expected
    assert {row["name"]: row["count"] for row in opscope.load(folder / workload).stats()} == expected
    assert all(max(event["pid"], event["tid"]) < 2**31 for event in trace_events(folder / workload))
