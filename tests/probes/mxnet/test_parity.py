"""The same programs under `mx.profiler` and `opscope.profiler`."""

import json
from pathlib import Path

import pytest
from profiled import MXNET_PYTHON, needs_mxnet, spans_in, trace_events
from support import python

import opscope

pytestmark = needs_mxnet

WORKLOADS = ["imperative", "symbolic", "hybrid", "custom", "objects"]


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


def _counts(dumped):
    # A wait is an operator only if the array happens not to be ready.
    return {
        (group, category): {name: row["Count"] for name, row in rows.items() if name != "WaitForVar"}
        for group in ("Time", "Memory")
        for category, rows in dumped[group].items()
    }


@pytest.mark.parametrize("workload", WORKLOADS)
def test_categories_names_and_counts_are_the_originals(results, workload):
    original, ours, _ = results
    assert _counts(ours[workload]) == _counts(original[workload])
    assert ours[workload]["Unit"] == original[workload]["Unit"]


def test_custom_operators_have_their_rows(results):
    rows = results[1]["custom"]["Time"]["Custom Operator"]
    assert {"Double::pure_python", "_backward_Double::pure_python", "Double::_mul_scalar"} <= set(rows)


@pytest.mark.parametrize("workload", WORKLOADS[:4])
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
