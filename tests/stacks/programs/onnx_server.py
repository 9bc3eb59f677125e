"""Requests served from a pool of threads by one ONNX Runtime session."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

random = np.random.default_rng(0)
layers = ["first", "second", "third"]
values = ["x", "a", "b", "y"]
graph = helper.make_graph(
    [
        helper.make_node(
            "MatMul", [values[index], f"{layer}.weight"], [values[index + 1]], f"/{layer}/MatMul"
        )
        for index, layer in enumerate(layers)
    ],
    "served",
    *([helper.make_tensor_value_info(name, TensorProto.FLOAT, [64, 512])] for name in "xy"),
    [numpy_helper.from_array(random.random((512, 512), np.float32), f"{layer}.weight") for layer in layers],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
requests = random.random((120, 64, 512), np.float32)
session.run(None, {"x": requests[0]})  # warm-up

with ThreadPoolExecutor(2) as pool:
    print(list(pool.map(lambda request: float(session.run(None, {"x": request})[0].sum()), requests)))
