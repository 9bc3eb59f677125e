"""The recorder on a real GPU, against what PyTorch itself counts."""

import json
import shutil
import statistics
import sys
from pathlib import Path

import pytest
from support import TORCHRUN, cli, cli_json, python

import opscope
from opscope.analysis.run.launches import as_launched
from opscope.formats.kinds import SpanKind

PROGRAMS = Path(__file__).with_name("programs.py")


def plain(folder, *arguments):
    return json.loads(python(PROGRAMS, *arguments, cwd=folder).stdout)


def recorded(folder, *arguments, options=("--detail", "all")):
    done = cli("run", "-q", "-o", "run.opscope", *options, PROGRAMS, *arguments, cwd=folder)
    return json.loads(done.stdout), opscope.load(folder / "run.opscope")


def kernels(trace, kind=SpanKind.KERNEL):
    """The layer and detail of each one; only of those launched in the spans called "measured", if there are
    any.
    """
    store = trace.store
    measured = [number for number, name in store.dimensions.names.items() if name.name == "measured"]
    inside = (
        f"AND EXISTS (FROM spans m WHERE m.name = {measured[0]} AND k.start BETWEEN m.start AND m.start + "
        "m.dur)"
        if measured
        else ""
    )
    return store.rows(
        f"SELECT layer, detail FROM {as_launched(store, 'spans')} k "
        f"WHERE name IN (SELECT id FROM names WHERE kind = {kind:d}) {inside}"
    )


def test_doctor():
    checks = {check["subject"]: check for check in cli_json("doctor", timeout=600)["checks"]}
    subjects = ("GPU kernels", "GPU clock", "CUDA graphs", "GPU layers", "GPU memory")
    assert [checks[subject]["state"] for subject in subjects] == ["ok"] * len(subjects), checks


@pytest.mark.parametrize("mode", ["eager", "compiled", "graphed"])
@pytest.mark.parametrize("model", ["resnet50", "transformer"])
def test_kernels_and_memory_agree_with_pytorch(folder, model, mode):
    theirs = plain(folder, "train", model, mode, 5, "count")
    result, trace = recorded(folder, "train", model, mode, 5)
    ours = kernels(trace)
    assert len(ours) == theirs["kernels"] and trace.store.complete
    assert sum(layer != 0 for layer, _ in ours) > len(ours) / 2
    (device,) = [own for own in trace.stats("memory")["devices"] if own["device"] == "cuda:0"]
    assert device["reserved_bytes"] >= device["peak_bytes"] == result["peak"]


@pytest.mark.parametrize(("model", "is_idle"), [("resnet50", False), ("transformer", True)])
def test_the_verdict_of_a_long_run_under_default_detail(folder, model, is_idle):
    result, trace = recorded(folder, "long_run", model, options=())
    verdict, steps = trace.explain(), [row for row in trace.stats("step") if not row["warm_up"]]
    print(f"\n{verdict}")
    assert ("device-idle" in [own["kind"] for own in verdict.findings]) == is_idle
    assert sum(row["share"] for row in verdict.budget if row["cause"] == "unrecorded") < 0.02
    light, detailed = ([row for row in steps if row["detailed"] == own] for own in (False, True))
    assert len(light) > len(detailed) > 0
    busy = [statistics.median(row["device_us"] for row in own) for own in (light, detailed)]
    assert busy[0] == pytest.approx(busy[1], rel=0.05)
    last = steps[-result["steps"] :]
    assert statistics.mean(row["total_us"] for row in last) == pytest.approx(result["step_us"], rel=0.05)


def test_a_hung_kernel_is_a_hang(folder):
    cli("run", "-q", "-o", "run.opscope", PROGRAMS, "hung_kernel", cwd=folder, check=False)
    finding = opscope.load(folder / "run.opscope").explain().findings[0]
    assert finding["kind"] == "hang" and "for the GPU" in finding["cause"]


def test_the_cost_on_steps_that_the_gpu_bounds(folder):
    arguments = ("train", "resnet50", "eager", 300)
    without, (result, _) = plain(folder, *arguments), recorded(folder, *arguments, options=())
    print(f"\nresnet50: {result['mean'] / without['mean']:.3f} times the plain step")
    assert result["mean"] <= 1.02 * without["mean"]
    assert result["longest"] - result["median"] < 0.05


def test_the_cost_on_steps_that_launches_bound(folder):
    arguments = ("train", "transformer", "eager", 500)
    without, theirs = plain(folder, *arguments), plain(folder, *arguments, "time")
    result, _ = recorded(folder, *arguments, options=())
    ratios = [own["mean"] / without["mean"] for own in (result, theirs)]
    print("\ntransformer: {:.3f} times the plain step, and {:.3f} under torch.profiler".format(*ratios))
    assert result["mean"] < theirs["mean"]


@pytest.mark.parametrize("only", ["operators,layers,memory", "operators,layers"])
def test_cuda_that_starts_in_short_lived_threads(folder, only):
    _, trace = recorded(folder, "short_lived_threads", options=("--only", only))
    assert sum(layer != 0 for layer, _ in kernels(trace)) >= 200


def test_the_programs_own_profiler_keeps_its_kernels_and_ours_come_back(folder):
    result, trace = recorded(folder, "own_profiler")
    assert len(result["durations"]) == len(plain(folder, "own_profiler")["durations"])
    assert min(result["durations"]) > 0 and len(kernels(trace)) == len(result["durations"])


def test_a_capture_in_another_thread_stays_valid(folder):
    assert recorded(folder, "capture_in_another_thread")[0] == {"sum": 88}


def test_reduce_overhead_keeps_its_layers_and_its_fast_launcher(folder):
    result, trace = recorded(folder, "reduce_overhead")
    assert not result["profiler_flag"]
    assert {row["name"] for row in trace.stats("layer") if row.get("device_us")} >= {"0", "2"}


def test_memory_from_before_a_block_and_from_other_threads(folder):
    peak = plain(folder, "earlier_memory")["peak"]
    assert opscope.load(folder / "block.opscope").stats("memory")["devices"][0]["peak_bytes"] == peak


def test_out_of_memory(folder):
    cli("run", "-q", "-o", "run.opscope", PROGRAMS, "out_of_memory", cwd=folder, check=False)
    finding = opscope.load(folder / "run.opscope").explain().findings[0]
    assert (finding["kind"], finding["requested_bytes"]) == ("out-of-memory", 1 << 40)


def test_a_fork_after_cuda_has_started(folder):
    assert recorded(folder, "forked_loader")[0] == {"sum": 2016}


@pytest.mark.skipif(not shutil.which("nsys"), reason="Nsight Systems is not installed")
def test_under_nsys_it_says_so_and_stays_off(folder):
    command = ["profile", "-o", "theirs", sys.executable, "-m", "opscope", "run", "-q", "-o", "run.opscope"]
    python(*command, PROGRAMS, "small_work", executable="nsys", cwd=folder)
    assert "another profiler holds CUPTI" in str(opscope.load(folder / "run.opscope").stats().warnings)


def test_nccl_kernels_get_their_groups(folder):
    cli("run", "-q", "-o", "run.opscope", TORCHRUN, PROGRAMS.with_name("ranks.py"), "collectives", cwd=folder)
    found = kernels(opscope.load(folder / "run.opscope"), SpanKind.COLLECTIVE_KERNEL)
    assert len(found) == 4 and len({detail for _, detail in found} - {0}) == 2


def test_jax(folder):
    if python("-c", "import jax; jax.devices('gpu')", check=False).returncode:
        pytest.skip("there is no JAX for GPUs")
    source = (
        "import jax\nf = jax.jit(lambda x: x @ x)\nfor _ in range(50): f(jax.numpy.ones((512, "
        "512))).block_until_ready()"
    )
    cli("run", "-q", "--detail", "all", "-o", "run.opscope", "--", sys.executable, "-c", source, cwd=folder)
    assert len(kernels(opscope.load(folder / "run.opscope"))) >= 50


def test_bench(folder):
    (folder / "config.json").write_text(json.dumps({"network": "resnet-18", "dev": "gpu", "batch_size": 8}))
    assert (
        '"peak_device_bytes": null'
        not in cli("bench", "-c", "config.json", "--format", "json", cwd=folder).stdout
    )
