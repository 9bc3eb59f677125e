"""Real programs, recorded and explained. Exact shares and gains are in the tests on hand-built stores.

Some are also recorded with most steps light. soak/test_light_verdicts.py does so for all, with shares.
"""

import functools
import json
import re
from pathlib import Path

import pytest
from support import SHARED, TORCHRUN, cli, cli_json, needs_shared, python

import opscope

pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("in_turn")

PROGRAMS = Path(__file__).with_name("programs")
# The key of `where` that the shared answers give.
WORKLOADS = {
    "input_bound.py": "function",
    "leak.py": "line",
    "tiny_ops.py": "function",
    "slow_layer.py": "layer",
    "healthy.py": None,
}
# The kind, and the function or the layer.
SLOW = {
    "python_in_the_dataset": ("input-bound", "decode"),
    "waiting_in_the_dataset": ("input-bound", "download"),
    "waiting_in_workers": ("input-bound", "download"),
    "collate": ("input-bound", "pad_and_stack"),
    "plain_function": ("input-bound", "synthesise"),
    "generator": ("input-bound", "stream"),
    "producer_thread": ("input-bound", "stream"),
    "loop_over_examples": ("dispatch-bound", "per_example_loss"),
    "loop_before_the_model": ("dispatch-bound", "unroll"),
    "loop_over_a_cell": ("dispatch-bound", "recur"),
    "short_loop_over_a_cell": ("dispatch-bound", "recur"),
    "loop_in_place": ("dispatch-bound", "clip_each"),
    "loop_in_backward": ("dispatch-bound", "RowByRow.backward"),
    "loop_that_opens_the_step": ("dispatch-bound", "decay_rows"),
    "loop_in_some_steps": ("dispatch-bound", "penalise_each"),
    "loop_over_calls": ("dispatch-bound", "score_each"),
    "tiny_model": ("dispatch-bound", "update"),
    "one_example_in_each_call": ("dispatch-bound", "case_one_example_in_each_call"),
    "loop_without_steps": ("dispatch-bound", "unroll"),
    "wide_middle_layer": ("dominant-layer", "6"),
    "python_in_a_layer": ("dominant-layer", "block.1"),
    "large_first_kernel": ("dominant-layer", "0"),
    "collecting_every_step": ("gc-pause", "tidy_up"),
    "too_many_threads": ("thread-oversubscription", None),
    "new_shape_every_step": ("recompilation", "predict"),
}
WASTE = {
    "slow_logging": ("blocked", "report_progress"),
    "result_that_goes_nowhere": ("host-work", "spin"),
    "chore_of_a_trainer": ("host-work", "spin"),
    "costly_metric": ("host-work", "measure_rank"),
    "result_that_feeds_the_next_step": ("input-bound", "spin"),
    "python_in_operators": ("host-work", "spin"),
    "anomaly_mode": ("anomaly-detection", "fit"),
    "backbone_that_is_not_frozen": ("unused-gradients", "fit"),
    "backbone_of_a_second_stage": ("unused-gradients", "fit"),
    "backbone_that_is_trained_no_more": ("unused-gradients", "fit"),
    "backbone_that_is_trained_only_later": ("unused-gradients", "fit"),
    "predictions_with_their_graphs": ("unused-graph", "case_predictions_with_their_graphs"),
    "waiting_in_prediction": ("blocked", "write_out"),
    "choosing_the_next_examples": ("input-bound", "spin"),
    "float64": ("float64", "fit"),
    "dense_table": ("dense-table", "fit"),
    "no_cache": ("repeated-prefix", "case_no_cache"),
    "no_cache_after_a_long_prompt": ("repeated-prefix", "case_no_cache_after_a_long_prompt"),
    "slices_in_a_loop": ("sliced-gradients", "fit"),
    "mostly_ignored_targets": ("ignored-targets", "fit"),
    "parametrized_inference": ("recomputed-weights", "case_parametrized_inference"),
    "inference_with_gradients": ("unused-graph", "case_inference_with_gradients"),
    "slices_of_arrays": ("memory-growth", "case_slices_of_arrays"),
    "requests_behind_a_lock": ("blocked", "answer"),
}
# The holder, and the KiB that a step adds.
LEAKS = {
    "list_of_graphs": ("history", 512),
    "first_stage": ("previews", 128),
    "global_list": ("OUTPUTS", 128),
    "attribute": ("tracker.records", 517),
    "dictionary": ("seen", 128),
    "lists_by_name": ("metrics['loss']", 512),
    "running_total": ("total_loss", 512),
    "hook": ("activations", 128),
    "inside_a_layer": ("model.tap.memory", 128),
    "now_and_then": ("snapshots", 207),
    "beside_a_queue": ("kept", 128),
    "joined": ("bank.features", 128),
    "quick_inference": ("results", 32),
    "from_halfway": ("kept", 128),
    "as_arrays": ("predictions", 128),
    "late_after_a_cache": ("kept", 128),
    "beside_a_filling_queue": ("kept", 128),
    "from_numpy": ("seen", 128),
    "among_many_objects": ("seen", 128),
    "from_workers": ("log['batches']", 129),
    "gradient_hook": ("self.gradients", 256),
    "default_argument": ("tracked", 128),
    "items_across_steps": ("results", 680),
}
# A case for each way in which a verdict rests on detail. All of them would take twice as long.
ALSO_LIGHT = {
    "healthy": "transformer two_layers inference accumulation full_queue unfilled_queue "
    "key_value_cache validation_between_epochs one_slow_batch functional_trunk server_with_few_requests",
    "slow": "python_in_the_dataset plain_function producer_thread loop_over_examples loop_over_a_cell "
    "tiny_model loop_in_place loop_over_calls wide_middle_layer python_in_a_layer large_first_kernel "
    "loop_in_backward",
    "leaks": "list_of_graphs attribute beside_a_queue joined from_halfway beside_a_filling_queue from_numpy",
    "waste": "slow_logging costly_metric result_that_feeds_the_next_step anomaly_mode "
    "backbone_that_is_not_frozen float64 requests_behind_a_lock predictions_with_their_graphs "
    "python_in_operators",
}


def cases(module):
    every = re.findall(r"^def case_(\w+)", (PROGRAMS / f"{module}.py").read_text(), re.MULTILINE)
    return [*every, *(f"light/{case}" for case in ALSO_LIGHT[module].split())]


@pytest.fixture(scope="module")
def verdict_on(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    scripts = [SHARED / "workloads" / name for name in WORKLOADS] if SHARED.is_dir() else []

    @functools.cache
    def record(is_light):
        chosen = [f"{module}:{case}" for module, own in ALSO_LIGHT.items() for case in own.split()]
        arguments = (
            (folder / "light", "auto", "--fork", *chosen)
            if is_light
            else (folder, "all", *scripts, *ALSO_LIGHT)
        )
        python(PROGRAMS / "record.py", *arguments, timeout=550)

    def verdict(case, **what_if):
        record(case.startswith("light/"))
        return opscope.load(folder / case).explain(what_if)

    verdict.folder = folder
    return verdict


@pytest.mark.parametrize("case", cases("healthy"))
def test_a_healthy_program_gets_no_finding(verdict_on, case):
    verdict = verdict_on(case)
    assert verdict.verdict == "healthy", verdict


@pytest.mark.parametrize("case", cases("slow"))
def test_a_slow_program_gets_its_one_finding(verdict_on, case):
    kind, place = SLOW[Path(case).name]
    verdict = verdict_on(case)
    assert [finding["kind"] for finding in verdict.findings] == [kind], verdict
    assert verdict.findings[0]["where"]["layer" if kind == "dominant-layer" else "function"] == place


def test_a_layer_that_its_model_calls_over_and_over_is_a_loop(verdict_on):
    assert "Replace the loop" in verdict_on("short_loop_over_a_cell").findings[0]["advice"]


@pytest.mark.parametrize("case", cases("leaks"))
def test_a_leak_has_its_holder_its_line_and_its_rate(verdict_on, case):
    (finding,) = (own for own in verdict_on(case).findings if "bytes_per_step" in own)
    holder, kibibytes = LEAKS[Path(case).name]
    where = finding["where"]
    assert (finding["kind"], where["holder"]) == ("memory-growth", holder)
    assert (
        Path(where["file"])
        .read_text()
        .splitlines()[where["line"] - 1]
        .endswith(f"# keeps: {Path(case).name}")
    )
    assert finding["bytes_per_step"] // 1024 == kibibytes


def test_a_bounded_store_that_still_fills_is_named(verdict_on):
    warnings = " ".join(verdict_on("unfilled_queue").warnings)
    assert "recent was still filling" in warnings and "200 items" in warnings
    assert "was still filling" in " ".join(verdict_on("history_of_lbfgs").warnings)


@pytest.mark.parametrize("case", cases("waste"))
def test_waste_is_found_with_its_place(verdict_on, case):
    verdict = verdict_on(case)
    first = verdict.findings[0]
    assert (first["kind"], first["where"]["function"]) == WASTE[Path(case).name], verdict
    assert sum(row["share"] for row in verdict.budget) == pytest.approx(1)


def test_a_slice_that_keeps_its_array_is_named(verdict_on):
    (finding,) = verdict_on("slices_of_arrays").findings
    assert finding["where"]["holder"] == "previews" and ".copy()" in finding["advice"]
    assert finding["bytes_per_step"] == pytest.approx(4e6, rel=0.1)


def test_views_that_keep_their_tensors_are_named_with_their_stage(verdict_on):
    (finding,) = (own for own in verdict_on("first_stage").findings if own["kind"] == "memory-growth")
    assert ".clone()" in finding["advice"] and "steps 0 to 39" in finding["evidence"]
    assert all(".clone()" not in own["advice"] for own in verdict_on("items_across_steps").findings)


def test_the_graphs_of_all_of_an_evaluations_calls_are_added_up(verdict_on):
    """Each call keeps four activations of 256 KiB."""
    for folder in ("", "light/"):
        assert "60.0 MiB" in verdict_on(f"{folder}predictions_with_their_graphs").findings[0]["cause"]


def test_calls_that_backward_goes_through_are_no_evaluation(verdict_on):
    assert "evaluation" not in [row["cause"] for row in verdict_on("optimizing_an_input").budget]


def test_a_loop_after_the_steps_has_its_own_gain(verdict_on):
    (finding,) = verdict_on("waiting_in_prediction").findings
    assert finding["loop"] == "after" and finding["gain"] > 0.7


def test_single_examples_are_to_be_batched_however_long_a_call_takes(verdict_on):
    assert "as one batch" in verdict_on("one_example_in_each_call").findings[0]["advice"]


def test_slow_requests_are_tied_to_their_shapes(verdict_on):
    said = " ".join(verdict_on("requests_behind_a_lock").observations)
    assert "mostly [4096,256]" in said and "of waiting" in said


def test_a_quicker_worker_helps_until_the_model_is_the_limit(verdict_on):
    twice, at_once = (verdict_on("waiting_in_workers", download=times).what_if for times in (2, 1000))
    assert twice["gain"] == pytest.approx(0.48, abs=0.07) and twice["gain"] < at_once["gain"] < 1
    # Left are the model and the passing of batches, which depend on the machine and on no worker.
    assert verdict_on("waiting_in_workers", download=100).what_if == pytest.approx(at_once, rel=0.1)
    (steps,) = opscope.load(verdict_on.folder / "waiting_in_workers").stats("step")["summary"]
    assert at_once["gain"] > 0.8 * steps["data_us"] / steps["mean_us"]


def check_workload(name, key, verdict):
    expected = json.loads((SHARED / "workloads/expected.json").read_text())[name]
    assert verdict["steps"] == expected["steps"]
    assert [finding["kind"] for finding in verdict["findings"]] == [expected["finding"]] * bool(key)
    for finding in verdict["findings"]:
        assert str(finding["where"][key]).removeprefix("Forecaster.") == str(expected["where"])
        assert finding["where"]["holder"] == expected.get("holder")


@needs_shared
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_shared_workloads(verdict_on, name):
    check_workload(name, WORKLOADS[name], verdict_on(name))


@needs_shared
def test_the_shared_straggler(tmp_path):
    done = cli("run", "-o", tmp_path / "out", TORCHRUN, SHARED / "workloads/straggler.py")
    assert "Verdict: straggler" in done.stderr
    check_workload("straggler.py", "rank", cli_json("explain", tmp_path / "out"))


def test_detached_results_of_a_light_evaluation_are_no_kept_graphs(tmp_path):
    python(PROGRAMS / "record.py", tmp_path, "auto", "healthy:detached_predictions")
    assert opscope.load(tmp_path / "detached_predictions").explain().findings == []
