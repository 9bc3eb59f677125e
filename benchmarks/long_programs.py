"""Programs for bench_long.py. `long_programs.py NAME SETTLE SECONDS` prints its figures as JSON."""

import contextlib
import gc
import itertools
import json
import os
import resource
import sys
import threading
import time

import psutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def torch_training(model, loss_of):
    import torch

    torch.set_num_threads(1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()

    return step


def use_up_the_detailed_start():
    """A run of large steps would take minutes to get to its light ones."""
    import torch

    scratch = torch.ones(1)
    for _ in range(500_000):
        scratch.view(1).detach().neg_()


def llama():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=12, num_attention_heads=4
    )
    tokens = torch.randint(0, 128, (1, 8))
    return torch_training(LlamaForCausalLM(config), lambda model: model(tokens, labels=tokens).loss)


def resnet18():
    import torch
    import torchvision

    images = torch.randn(4, 3, 64, 64)
    use_up_the_detailed_start()
    return torch_training(torchvision.models.resnet18(), lambda model: model(images).square().mean())


def small_mlp():
    import torch

    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(32, 32), torch.nn.ReLU())]
    batch = torch.randn(16, 32)
    return torch_training(torch.nn.Sequential(*layers), lambda model: model(batch).square().mean())


def small_mlp_after(extra):
    step = small_mlp()
    use_up_the_detailed_start()
    return lambda: (extra(), step())


def replay_buffer():
    import torch

    buffer = []
    gc.disable()  # whose passes over the buffer would be most of the time, in both runs
    return small_mlp_after(lambda: buffer.extend(torch.ones(4) for _ in range(200)))


def thread_in_each_step():
    import torch

    def start_and_join():
        thread = threading.Thread(target=torch.randn, args=(8, 32))
        thread.start()
        thread.join()

    return small_mlp_after(start_and_join)


def many_threads():
    for _ in range(300):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    return small_mlp_after(int)


def many_modules():
    import torch

    blocks = (
        torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU(), torch.nn.Identity()) for _ in range(1250)
    )
    batch = torch.randn(4, 8)
    use_up_the_detailed_start()
    return torch_training(
        torch.nn.Sequential(torch.nn.Linear(8, 8), *blocks), lambda model: model(batch).sum()
    )


def tiny_allocations():
    import torch

    one = torch.ones(4)
    return small_mlp_after(lambda: [one + one for _ in range(2000)])


def new_names_threads_and_forks():
    """All that makes the recorder write a file."""
    import opscope

    step, numbers = small_mlp(), itertools.count()

    def busy_step():
        with opscope.span(f"step {(number := next(numbers))}"):
            step()
        if number % 50 == 0:
            threading.Thread(target=opscope.span("on a thread")(time.sleep), args=(0.1,)).start()
        if number % 500 == 499 and not os.fork():
            os._exit(0)

    return busy_step


def serving(model, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    return lambda: session.run(None, feed)


def minilm():
    import numpy as np
    from huggingface_hub import hf_hub_download

    feed = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((1, 12), np.int64))
    return serving(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feed)


def small_nodes():
    import numpy as np
    from onnx import TensorProto, helper

    nodes = [helper.make_node("Tanh" if n % 2 else "Sin", [f"x{n}"], [f"x{n + 1}"]) for n in range(100)]
    first, last = ([helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [64])] for n in (0, 100))
    graph = helper.make_graph(nodes, "chain", first, last)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return serving(model.SerializeToString(), {"x0": np.ones(64, np.float32)})


def flax_mlp():
    import flax.linen as nn
    import jax

    model, batch = (
        nn.Sequential([f for _ in range(4) for f in (nn.Dense(128), nn.relu)]),
        jax.numpy.ones((32, 128)),
    )
    state = [model.init(jax.random.key(0), batch)]

    @jax.jit
    def update(weights):
        slopes = jax.grad(lambda weights: (model.apply(weights, batch) ** 2).mean())(weights)
        return jax.tree.map(lambda weight, slope: weight - 1e-4 * slope, weights, slopes)

    def step():
        state[0] = jax.block_until_ready(update(state[0]))

    return step


def cpu_time_of_job():
    """Of all its processes, those of `opscope run` itself and those that have ended too."""
    root = psutil.Process(os.getppid() if "OPSCOPE_RECORDINGS" in os.environ else None)
    total = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            ended = process.cpu_times()
            # The kernel's number for a process's clock, which is exact where /proc counts in ticks of 10 ms.
            total += time.clock_gettime(~process.pid << 3 | 2) + ended.children_user + ended.children_system
    return total


def main(program, settle, seconds):
    # Once a process has had a second thread, malloc takes locks. Importing NumPy starts one on any machine
    # with two cores, but not in a process that is pinned to one.
    threading.Thread().start()
    step = program()
    for _ in range(3):
        step()
    # A full collection of what the imports made takes over 100 ms, recorded or not, and would hide any delay.
    gc.collect()
    gc.freeze()
    print("ready", flush=True)
    sys.stdin.readline()
    longest = 0.0

    def run_for(duration):
        nonlocal longest
        count, cpu, last = 0, cpu_time_of_job(), time.perf_counter()
        end = last + duration
        while last < end:
            step()
            now = time.perf_counter()
            count, longest, last = count + 1, max(longest, now - last), now
        return count, cpu_time_of_job() - cpu

    run_for(settle)
    count, cpu = run_for(seconds)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"cpu_per_step": cpu / count, "longest": longest, "resident": resident}), flush=True)


if __name__ == "__main__":
    main(globals()[sys.argv[1]], *map(float, sys.argv[2:]))
