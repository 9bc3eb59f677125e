"""Run time under opscope and under the engine's own profiler, each until its result is on disk."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
from harness import Measure, interleaved

import opscope

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

AT_MOST = 1.15
ROUNDS = 9
LAYERS = 25

Work = Callable[[str], object]  # gets an empty folder


def measure(scale: float) -> Iterator[Measure]:
    for size, width, runs in (("small", 32, 1500), ("large", 512, 150)):
        count = max(int(runs * scale), 2)
        yield _compare(f"ONNX Runtime, {size} operators", *_onnxruntime(width, count))
        yield _compare(f"JAX, {size} operators", *_jax(width, count))


def _compare(title: str, plain: Work, profiled: Work) -> Measure:
    def recorded(folder: str) -> None:
        with opscope.profile(os.path.join(folder, "run.opscope")):
            plain(folder)

    def timed(work: Work) -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            work(folder)
            return time.perf_counter() - start

    cases = {"plain": plain, "theirs": profiled, "ours": recorded}
    took = interleaved({name: lambda work=work: timed(work) for name, work in cases.items()}, ROUNDS)
    evidence = f"{took['ours']:.2f} s, against {took['theirs']:.2f} s; {took['plain']:.2f} s unprofiled"
    ratio = took["ours"] / took["theirs"]
    return Measure(f"{title}: run time over its own profiler's", ratio, evidence, at_most=AT_MOST)


def _weights(width: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).normal(0, width**-0.5, (LAYERS, width, width)).astype(np.float32))


def _onnxruntime(width: int, runs: int) -> tuple[Work, Work]:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    weights = [numpy_helper.from_array(weight, f"w{n}") for n, weight in enumerate(_weights(width))]
    nodes = []
    for n in range(LAYERS):
        nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"y{n}"], f"/layer{n}/MatMul"))
        nodes.append(helper.make_node("Tanh", [f"y{n}"], [f"x{n + 1}"], f"/layer{n}/Tanh"))
    first, last = (
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [64, width])] for n in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "layers", first, last, weights)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9
    ).SerializeToString()
    feed = {"x0": np.ones((64, width), np.float32)}

    def serve(folder: str, profiled: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_profiling, options.profile_file_prefix = profiled, os.path.join(folder, "profile")
        session = onnxruntime.InferenceSession(model, options)
        for _ in range(runs):
            session.run(None, feed)
        session.end_profiling()

    return serve, lambda folder: serve(folder, profiled=True)


def _jax(width: int, steps: int) -> tuple[Work, Work]:
    import jax

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for n, weight in enumerate(weights):
            with jax.named_scope(f"layer{n}"):
                x = jax.numpy.tanh(x @ weight)
        return (x**2).mean()

    @jax.jit
    def step(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        return [
            weight - 0.01 * slope for weight, slope in zip(weights, jax.grad(loss)(weights, x), strict=True)
        ]

    first, x = jax.device_put((_weights(width)[:10], np.ones((64, width), np.float32)))
    jax.block_until_ready(step(first, x))

    def train(_: str) -> None:
        weights = first
        for _step in range(steps):
            weights = step(weights, x)
        jax.block_until_ready(weights)

    def profiled(folder: str) -> None:
        with jax.profiler.trace(folder):
            train(folder)

    return train, profiled
