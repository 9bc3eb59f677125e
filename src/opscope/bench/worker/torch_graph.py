"""The graph of a torch module, from one real call. Tracing it symbolically fails on many networks."""

import itertools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def trace_graph(model: Any, batch: Any) -> dict[str, Any]:
    """It leaves hooks on the model, so it comes after all measuring."""
    tracer = _Tracer()
    for name, tensor in [("input", batch), *model.named_parameters(), *model.named_buffers()]:
        tracer.names[tensor] = name
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            tracer.follow(name, module)
    with torch.no_grad(), tracer:
        output = model(batch)
    return {
        "inputs": [{"name": "input", "shape": batch.shape, "dtype": str(batch.dtype).removeprefix("torch.")}],
        "nodes": tracer.nodes,
        "outputs": [tracer.names.get(tensor, "constant") for tensor in tensors_in(output)],
    }


class _Tracer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[dict[str, Any]] = []
        self.names = WeakIdKeyDictionary()
        self._layers = [""]
        self._numbers = itertools.count()

    def follow(self, name: str, module: Any) -> None:
        module.register_forward_pre_hook(lambda *_: self._layers.append(name))
        module.register_forward_hook(lambda *_: self._layers.__delitem__(-1), always_call=True)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [self.names.get(tensor, "constant") for tensor in tensors_in((args, kwargs))]
        result = operator(*args, **(kwargs or {}))
        outputs = []
        for tensor in tensors_in(result):
            self.names[tensor] = f"%{next(self._numbers)}"
            outputs.append(self.names[tensor])
        name = operator.name().partition(".")[0]
        self.nodes.append({"op": name, "layer": self._layers[-1], "inputs": inputs, "outputs": outputs})
        return result
