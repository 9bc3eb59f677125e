"""The programs of `make gpu-check`.

Usage: programs.py train MODEL MODE STEPS [profiled], or programs.py CASE.
"""

import contextlib
import json
import os
import signal
import statistics
import sys
import threading
import time

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import opscope
from opscope import _native

DEVICE = os.environ.get("GPU_CHECK_DEVICE", "cuda")  # "cpu" only shows that these programs run
BOTH = [ProfilerActivity.CPU, ProfilerActivity.CUDA]


def make_step(name, mode):
    if name == "resnet50":  # its kernels are long
        import torchvision

        model, inputs = torchvision.models.resnet50(), torch.randn(64, 3, 224, 224)
    else:  # and these are shorter than their launches
        block = nn.TransformerEncoderLayer(128, 4, 256, dropout=0, batch_first=True)
        model, inputs = nn.TransformerEncoder(block, 2), torch.randn(4, 32, 128)
    model, inputs = model.to(DEVICE), inputs.to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    forward = torch.compile(model) if mode == "compiled" else model

    def step():
        optimizer.zero_grad()
        forward(inputs).square().mean().backward()
        optimizer.step()

    if mode != "graphed":
        return step
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def wait():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def kernels_of(theirs):
    """Their durations in microseconds."""
    theirs.export_chrome_trace("theirs.json")
    with open("theirs.json") as file:
        return [event["dur"] for event in json.load(file)["traceEvents"] if event.get("cat") == "kernel"]


def train(name, mode, steps, profiled=""):
    step, times = make_step(name, mode), []
    for _ in range(5):
        step()
    wait()
    with profile(activities=BOTH) if profiled else contextlib.nullcontext() as theirs:
        for _ in range(int(steps)):
            began = time.perf_counter()
            with opscope.span("measured"):
                step()
                wait()
            times.append(time.perf_counter() - began)
            opscope.step()
    later = times[len(times) // 2 :]
    return {
        "mean": statistics.mean(later),
        "median": statistics.median(later),
        "longest": max(later),
        "kernels": len(kernels_of(theirs)) if profiled == "count" else None,
        "peak": torch.cuda.max_memory_allocated(),
    }


def long_run(name):
    """Until most steps have been light. The host never waits, so it runs as far ahead as CUDA lets it."""
    step, detailed, events = make_step(name, "eager"), 0, None
    while events != (events := _native.detail_events()):
        step()
        detailed += 1
    wait()
    began, steps = time.perf_counter(), detailed * 3 // 2 + 50
    for _ in range(steps):
        step()
    wait()
    return {"steps": steps, "step_us": (time.perf_counter() - began) / steps * 1e6}


def hung_kernel():
    step = make_step("transformer", "eager")
    for _ in range(20):
        step()
    signal.alarm(10)
    torch.cuda._sleep(60 * 10**9)  # cycles, which take half a minute or more
    wait()


def small_work():
    model = nn.Sequential(nn.Linear(256, 256)).to(DEVICE)
    for _ in range(20):
        model(torch.ones(64, 256, device=DEVICE)).sum().backward()
    wait()


def short_lived_threads():
    for _ in range(5):
        (thread := threading.Thread(target=small_work)).start()
        thread.join()


def own_profiler():
    small_work()
    with profile(activities=BOTH) as theirs:
        small_work()
    with opscope.span("measured"):
        small_work()
    time.sleep(1)
    return {"durations": kernels_of(theirs)}


def capture_in_another_thread():
    x, graph = torch.ones(8, device=DEVICE), torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.graph(graph):
            for _ in range(10):
                x.add_(1)
                time.sleep(0.1)  # over several of the recorder's flushes

    (thread := threading.Thread(target=capture)).start()
    thread.join()
    graph.replay()
    return {"sum": x.sum().item()}


def reduce_overhead():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)).to(DEVICE)
    compiled = torch.compile(model, mode="reduce-overhead")
    for _ in range(30):
        with torch.no_grad():
            compiled(torch.ones(64, 256, device=DEVICE))
        wait()
    return {"profiler_flag": torch.autograd.profiler._is_profiler_enabled}


def earlier_memory():
    kept = [torch.empty(50 << 20, dtype=torch.uint8, device=DEVICE)]
    with opscope.profile("block.opscope"):
        thread = threading.Thread(target=lambda: kept.append(kept[0].clone()))
        thread.start()
        thread.join()
    return {"peak": torch.cuda.max_memory_allocated()}


def out_of_memory():
    small_work()
    torch.empty(1 << 40, dtype=torch.uint8, device=DEVICE)


def forked_loader():
    small_work()
    batches = torch.utils.data.DataLoader(range(64), 8, num_workers=2, multiprocessing_context="fork")
    return {"sum": sum(batch.to(DEVICE).sum().item() for batch in batches)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
