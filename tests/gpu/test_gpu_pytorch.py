"""Real PyTorch on the CPU, whose layers launch kernels on the stand-in."""

import json
from pathlib import Path

import pytest
from recorded import rows
from stand_in_gpu import PRELUDE, environment, record_on_gpu
from support import python

import opscope

pytestmark = pytest.mark.long

torch = pytest.importorskip("torch")

MODEL = """
import torch
gpu = Device()

@torch.library.custom_op("test::scale", mutates_args=())
def scale(x: torch.Tensor, micros: int) -> torch.Tensor:
    gpu.spin(1000 * micros, f"kernel_{micros}")
    return x * 2

def remember(ctx, inputs, output): ctx.micros = inputs[1]
scale.register_autograd(lambda ctx, grad: (scale(grad, 2 * ctx.micros), None), setup_context=remember)

class Layer(torch.nn.Module):
    def __init__(self, micros):
        super().__init__()
        self.micros, self.weight = micros, torch.nn.Parameter(torch.ones(1))
    def forward(self, x):
        return scale(x * self.weight, self.micros)

model = torch.nn.Sequential(Layer(100), Layer(700))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    model(torch.ones(4)).sum().backward()
    optimizer.step()
while not gpu.driver.stand_in_is_claimed(): time.sleep(0.01)
time.sleep(0.05)
"""


def device_times(capture):
    """By layer and whether it was in backward, in microseconds."""
    store = opscope.load(capture).store
    found = store.rows(
        "SELECT layer, kind = 1, sum(dur) // 1000 FROM layer_calls JOIN tracks ON track = id WHERE "
        "on_device GROUP BY ALL"
    )
    return {(store.dimensions.layers[layer].name, backward): total for layer, backward, total in found}


@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(3): step()",
        "import threading\nfor _ in range(3): (t := threading.Thread(target=step)).start(), t.join()",
        "with gpu.capture() as replay: step()\nfor _ in range(3): replay()",
    ],
    ids=["eager", "threads", "graph"],
)
def test_kernels_get_their_layers(tmp_path, loop):
    capture = record_on_gpu(tmp_path, MODEL + loop).capture
    assert device_times(capture) == {
        ("0", False): 300,
        ("0", True): 600,
        ("1", False): 2100,
        ("1", True): 4200,
    }
    assert rows(capture, "layer")["1"]["device_us"] > 0


def test_it_steps_aside_for_torch_profiler_and_comes_back(tmp_path):
    source = """
step()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs:
    print(gpu.driver.stand_in_is_claimed())
    step()
    # And keeps it.
    gpu.driver.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), gpu.driver.cuCtxSetCurrent, None)
print(any(event.name == "test::scale" for event in theirs.events()))
step()
"""
    done = record_on_gpu(tmp_path, MODEL + source)
    assert done.stdout == "0\nTrue\n" and "went to its trace" in done.stderr
    assert device_times(done.capture)["0", False] == 200


def test_the_allocators_tensors_and_a_collectives_group(tmp_path):
    if not torch.version.cuda:
        pytest.skip("this build of torch has no CUDA")
    source = f"""
import pathlib, opscope.recording.probes.torch as probes
from opscope.recording.probes.torch import build, gpu as cuda
from opscope.recording.writer.events import define_name
flags = [*cuda.cuda_flags(), f"-I{{probes.__path__[0]}}", "-Wl,-z,defs"]
source = pathlib.Path({str(Path(__file__).with_name("cuda_backend.cpp"))!r})
build.compile_against_torch(source, pathlib.Path("b.so").absolute(), flags)
backend = ctypes.PyDLL("./b.so")
devices = (ctypes.c_uint32 * 2)(*(define_name("device", f"cuda:{{index}}") for index in range(2)))
assert backend.opscope_track_gpu_memory(ctypes.c_void_p(opscope._native.probe_api_address()), devices, 2)

class Hungry(torch.nn.Module):
    def forward(self):
        backend.allocate(1, 4096, 1000)
        backend.allocate(1, 8192, 2048)
        backend.release(1, 4096)
        backend.allocate(0, 16384, 1)
Hungry()()
backend.all_reduce(ctypes.CFUNCTYPE(None)(lambda: gpu.spin(1000, "ncclDevKernel_AllReduce")))
"""
    trace = opscope.load(record_on_gpu(tmp_path, MODEL + source).capture)
    memory = trace.stats("memory")
    peaks = {own["device"]: (own["peak_bytes"], own["end_bytes"]) for own in memory["devices"]}
    assert (peaks["cuda:0"], peaks["cuda:1"]) == ((512, 512), (3072, 2048))
    assert [own["model"] for own in memory if (own["device"], own["by"]) == ("cuda:1", "layer")] == ["Hungry"]
    ((detail,),) = trace.store.rows("SELECT detail FROM spans JOIN tracks ON track = id WHERE on_device")
    assert json.loads(trace.store.dimensions.details[detail].json) == {"group": "3", "group_ranks": [0, 2]}


def test_cuda_starting_brings_the_allocators_totals_and_its_verdict(tmp_path):
    """torch.cuda's answers are stand-ins here, since they need a device."""
    if not torch.version.cuda:
        pytest.skip("this build of torch has no CUDA")
    source = """
import types, torch
GB = 1 << 30
totals = {key: {"all": {"current": GB, "peak": GB}} for key in ("allocated_bytes", "reserved_bytes")}
blocks = [{"size": GB, "state": "active_allocated"}, {"size": GB, "state": "inactive"}]
torch.cuda.device_count, torch.cuda.memory_stats_as_nested_dict = lambda: 1, lambda index: totals
torch.cuda.memory_snapshot = lambda: [{"device": 0, "address": 4096, "blocks": blocks}]
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(total_memory=8 * GB)
gpu = Device()
torch.cuda._queued_calls[-1][0]()
gpu.spin(1000)
totals["allocated_bytes"]["all"]["peak"], totals["reserved_bytes"]["all"]["peak"] = GB + 4096, 7 * GB
message = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 8.00 GiB"
raise torch.OutOfMemoryError(message)
"""
    done = record_on_gpu(tmp_path, source, check=False)
    trace = opscope.load(done.capture)
    assert rows(done.capture)["spin"]["count"] == 1
    (device,) = [own for own in trace.stats("memory")["devices"] if own["device"] == "cuda:0"]
    assert (device["peak_bytes"], device["reserved_bytes"]) == (2**30 + 4096, 7 * 2**30)
    finding = trace.explain().findings[0]
    assert (finding["kind"], finding["requested_bytes"]) == ("out-of-memory", 2**31)
    assert "The device has 8" in finding["evidence"] and "expandable_segments" in finding["advice"]


def test_a_graph_that_is_captured_before_the_window_has_its_layers(tmp_path):
    source = (
        """
import torch
# They need a device.
torch.cuda.CUDAGraph.capture_begin = torch.cuda.CUDAGraph.capture_end = lambda graph: None
"""
        + MODEL.partition("while not")[0]
        + """
with opscope.profile("block", steps="2:3"):
    with gpu.capture() as replay:
        torch.cuda.CUDAGraph.capture_begin(None)
        step()
        torch.cuda.CUDAGraph.capture_end(None)
    for _ in range(4):
        opscope.step()
        replay()
"""
    )
    python("-c", PRELUDE + source, cwd=tmp_path, env=environment() | {"OPSCOPE_GPU": "unchecked"})
    assert device_times(tmp_path / "block") == {
        ("0", False): 100,
        ("0", True): 200,
        ("1", False): 700,
        ("1", True): 1400,
    }


def test_tritons_launches_get_their_operator_and_layer(tmp_path):
    """Inductor makes Triton kernels only for a GPU, so a call of one is put in a C++ kernel's place."""
    source = """
import re, torch._inductor.graph
lowering = torch._inductor.graph.GraphLowering
compile_code = lowering._compile_to_module_lines
def with_triton(graph, code):
    kernel = "types.SimpleNamespace(run=lambda *args: __main__.gpu.spin(5000, 'fused'))"
    text = re.sub(r"(?m)^( +)cpp_(fused\\w+)\\(", r"\\1triton_\\2.run(", code.value)
    names = set(re.findall(r"triton_fused\\w+", text))
    code.value = text + "".join(f"\\nimport types, __main__\\n{name} = {kernel}" for name in names)
    return compile_code(graph, code)
lowering._compile_to_module_lines = with_triton
compiled = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()))
with torch.no_grad():
    compiled(torch.ones(4, 8))
"""
    done = record_on_gpu(tmp_path, MODEL + source, env={"TORCHINDUCTOR_FX_GRAPH_CACHE": "0"})
    (kernel,) = opscope.load(done.capture).stats("device")["kernels"]
    assert kernel["operator"].startswith("triton_fused")
    assert device_times(done.capture) == {("1", False): 5}


def test_a_block_inside_a_run_has_its_own_kernels(tmp_path):
    done = record_on_gpu(tmp_path, MODEL + "step()\nwith opscope.profile('block'): step()\nstep()")
    assert [device_times(own)["0", False] for own in (done.capture, tmp_path / "block")] == [300, 100]
