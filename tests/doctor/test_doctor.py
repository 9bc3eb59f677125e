"""`opscope doctor`, and the trial that comes before the first recording on a GPU."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from recorded import counts
from stand_in_gpu import environment, record_on_gpu
from support import cli, python

from opscope.recording.probes.gpu import trial

pytestmark = pytest.mark.long

PROGRAM = """
gpu = Device()
with opscope.profile("block"), opscope.span("on the host"):
    gpu.spin(1000)
print("done")
"""


def run_checked(folder, cache, **variables):
    folder.mkdir()
    return record_on_gpu(
        folder, PROGRAM, env={"OPSCOPE_GPU": "", "OPSCOPE_CACHE_DIR": str(cache), **variables}
    )


def test_of_eight_ranks_one_runs_the_trial(tmp_path):
    environment()
    with ThreadPoolExecutor(8) as pool:
        ranks = list(pool.map(lambda rank: run_checked(tmp_path / str(rank), tmp_path / "cache"), range(8)))
    assert (
        "".join(done.stderr for done in ranks)
        == "opscope: checking GPU recording on this machine; this happens once.\n"
    )
    assert [counts(done.capture)["spin"] for done in ranks] == [1] * 8


@pytest.mark.parametrize(
    ("fault", "said", "trials"),
    [
        ("crashes", "the check crashed (Aborted)", 1),
        ("hangs", "did not end within 2 s", 1),
        ("mute", "0 of 10 kernels arrived", 1),
        ("full", "found the GPU full", 2),
        ("starved", "found the GPU full", 2),
        ("refuses", "another profiler holds CUPTI", 2),
    ],
)
def test_after_a_failed_trial_the_host_is_recorded(tmp_path, fault, said, trials):
    variables = {"STAND_IN_FAULT": fault, "OPSCOPE_GPU_CHECK_SECONDS": "2" if fault == "hangs" else ""}
    runs = [run_checked(tmp_path / name, tmp_path / "cache", **variables) for name in "ab"]
    for done in runs:
        assert done.stdout == "done\n" and done.stderr.count(said) == 1
        assert counts(done.capture) == {"on the host": 1}
    assert sum("checking GPU" in done.stderr for done in runs) == trials


@pytest.mark.parametrize(
    ("devices", "start", "variables"),
    [
        ("xx.x", "gpu = Device(2)", {}),
        ("x.x", "start_as_torch_does(); gpu = Device(1)", {"LOCAL_RANK": "1"}),
        ("ff.x", "start_as_torch_does(); gpu = Device(2)", {}),
    ],
)
def test_the_trial_keeps_off_devices_that_are_full_or_not_the_programs(tmp_path, devices, start, variables):
    source = f"""
        def start_as_torch_does():
            ctypes.CDLL("libcuda.so.1").cuInit(0)
            probe = opscope.recording.probes.gpu.probe.GpuProbe.latest
            probe._is_in_use = True
            probe.look()
        {start}
        with opscope.profile("block"):
            gpu.spin(1000)
    """
    checked = {"OPSCOPE_GPU": "", "OPSCOPE_CACHE_DIR": str(tmp_path / "cache"), "STAND_IN_DEVICES": devices}
    done = record_on_gpu(tmp_path, source, env=checked | variables)
    assert "not recorded" not in done.stderr and counts(done.capture)["spin"] == 1


def test_pytorchs_want_of_memory_in_the_trial_means_a_full_gpu(tmp_path):
    (tmp_path / "torch.py").write_text(
        "raise RuntimeError('CUDA error: out of memory\\nCompile with `TORCH_USE_CUDA_DSA`.')"
    )
    done = python(
        "-m", "opscope.doctor.gpu", 0, "torch", cwd=tmp_path, env=environment() | {"OPSCOPE_GPU": "unchecked"}
    )
    assert json.loads(done.stdout.splitlines()[-1]) == ["GPU", False, trial.BUSY]


def test_doctor_checks_each_framework_and_the_gpu():
    checks = json.loads(cli("doctor", "--format", "json", env=environment()).stdout)["checks"]
    states = {check["subject"]: check["state"] for check in checks}
    for name in ("torch", "jax", "onnxruntime", "mxnet"):
        assert states[name] == ("ok" if importlib.util.find_spec(name) else "absent"), checks
    assert [states[name] for name in ("stacks", "GPU kernels", "GPU clock", "CUDA graphs")] == ["ok"] * 4


def test_doctor_names_what_is_broken(tmp_path):
    for name in ("torch", "jax", "onnxruntime"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('libfoo.so is missing')")
    done = cli("doctor", env={"PYTHONPATH": str(tmp_path)}, check=False)
    assert done.returncode == 1 and done.stderr == ""
    (line,) = [line for line in done.stdout.splitlines() if line.split()[1] == "jax"]
    assert line.startswith("broken") and "libfoo.so is missing" in line and "even without opscope" in line
