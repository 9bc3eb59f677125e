"""Small ONNX models, made without PyTorch."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FEED = {"x": np.linspace(-1, 1, 64, dtype=np.float32).reshape(4, 16)}


def _model(nodes, weights=()):
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 16]) for name in "xy"]
    graph = helper.make_graph(nodes, "graph", ends[:1], ends[1:], weights)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9
    ).SerializeToString()


def dense(seed=0):
    """Three nodes, which the optimiser fuses into one."""
    random = np.random.default_rng(seed)
    weights = [
        numpy_helper.from_array(random.normal(size=shape).astype(np.float32), name)
        for name, shape in (("fc.weight", (16, 16)), ("fc.bias", 16))
    ]
    nodes = [
        helper.make_node("MatMul", ["x", "fc.weight"], ["product"], "/fc/MatMul"),
        helper.make_node("Add", ["product", "fc.bias"], ["sum"], "/fc/Add"),
        helper.make_node("Relu", ["sum"], ["y"], "/act/Relu"),
    ]
    return _model(nodes, weights)


def chain(length, name="sin"):
    tensors = ["x", *(f"t{number}" for number in range(1, length)), "y"]
    return _model(
        [helper.make_node("Sin", [tensors[n]], [tensors[n + 1]], f"{name}{n}") for n in range(length)]
    )


def loop(turns):
    def end(name, kind, shape=()):
        return helper.make_tensor_value_info(name, kind, shape)

    state = [end(name, TensorProto.FLOAT, [None, 16]) for name in ("before", "after")]
    go_on = end("go_on", TensorProto.BOOL)
    cell = [helper.make_node("Sin", ["before"], ["after"], "/decoder/cell/Sin")]
    body = helper.make_graph(
        cell, "body", [end("turn", TensorProto.INT64), go_on, state[0]], [go_on, state[1]]
    )
    node = helper.make_node("Loop", ["turns", "", "x"], ["y"], "/decoder/Loop", body=body)
    return _model([node], [numpy_helper.from_array(np.array(turns), "turns")])


def noise():
    return _model([helper.make_node("RandomNormalLike", ["x"], ["y"], "noise", seed=1.0)])
