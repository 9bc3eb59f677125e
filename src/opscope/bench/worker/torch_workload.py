"""Inference and training on PyTorch: eager, compiled or exported."""

import itertools
import time
from typing import Any

import torch

from opscope.bench.case import Case
from opscope.bench.job import Job
from opscope.bench.worker.inputs import batches
from opscope.bench.worker.torch_graph import tensors_in, trace_graph
from opscope.bench.worker.torch_networks import build
from opscope.bench.worker.workload import Iteration
from opscope.errors import OpscopeError

_LEARNING_RATE = 1e-4  # small enough that no network diverges into NaN, which runs at another speed


class TorchWorkload:
    def __init__(self, case: Case) -> None:
        if case.threads:
            torch.set_num_threads(case.threads)
        self._case = case
        self._on_gpu = case.dev == "gpu"
        place = {"device": "cuda" if self._on_gpu else "cpu", "dtype": getattr(torch, case.dtype)}
        model, own_shape = build(case.network)
        self.model = model.to(**place).train(case.train)
        shape = (case.batch_size, *(case.input_shape or own_shape))
        self.batches = [torch.from_numpy(batch).to(**place) for batch in batches(case, shape)]
        if vocabulary := _vocabulary(self.model, self.batches[0]):
            self.batches = [torch.randint(vocabulary, shape, device=place["device"])]

    def prepare(self) -> Iteration:
        model, batches = self._in_mode(), itertools.cycle(self.batches)
        finish = torch.cuda.synchronize if self._on_gpu else lambda: None
        torch.set_grad_enabled(self._case.train)

        def infer() -> None:
            model(next(batches))
            finish()

        if not self._case.train:
            return infer
        optimizer = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE, momentum=0.9)

        def train() -> None:
            optimizer.zero_grad()
            _loss(model(next(batches))).backward()
            optimizer.step()
            finish()

        return train

    def facts(self) -> dict[str, Any]:
        return {
            "input_shape": tuple(self.batches[0].shape[1:]),
            "peak_device_bytes": torch.cuda.max_memory_allocated() if self._on_gpu else None,
            "version": str(torch.__version__),
        }

    def graph(self) -> dict[str, Any]:
        return trace_graph(self.model, self.batches[0])

    def _in_mode(self) -> Any:
        if self._case.mode == "hybrid":
            torch.compiler.reset()
            # A recording splits compiled code by running it eagerly, and the timing must match that.
            return torch.compile(self.model, disable=self._case.fusion == "split")
        if self._case.mode == "symbolic":
            return torch.export.export(self.model, (self.batches[0],)).module()
        return self.model


def export_onnx(job: Job) -> None:
    job.report(stage="building the network")
    workload = TorchWorkload(job.case._replace(dev="cpu", data="random"))
    job.report(stage="exporting it to ONNX")
    began = time.perf_counter()
    with torch.no_grad():
        # Only this exporter names nodes after their layers.
        torch.onnx.export(
            workload.model, (workload.batches[0],), job.onnx_path, input_names=["input"], dynamo=False
        )
    job.report(export_ms=(time.perf_counter() - began) * 1000)


def _vocabulary(model: Any, batch: Any) -> int | None:
    """How many tokens a model knows, if it looks its input up in an embedding."""
    tables = [m for m in model.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    if tables:
        try:
            with torch.no_grad():
                model(batch)
        except RuntimeError as error:
            if "indices" in str(error):
                return int(min(table.num_embeddings for table in tables))
    return None


def _loss(output: Any) -> Any:
    """Cross-entropy for class scores. Any other output just needs a gradient that reaches all of it."""
    outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not outputs:
        raise OpscopeError("its output depends on no trainable parameter. Set train to false.")
    if len(outputs) == 1 and outputs[0].dim() == 2 and outputs[0].shape[1] > 1:
        samples, classes = outputs[0].shape
        labels = torch.arange(samples, device=outputs[0].device) % classes
        return torch.nn.functional.cross_entropy(outputs[0], labels)
    return sum(tensor.abs().mean() for tensor in outputs)
