"""The inputs that an ONNX file asks for."""

import functools
from typing import NamedTuple

from opscope.errors import OpscopeError


class OnnxInput(NamedTuple):
    name: str
    dtype: str
    dims: tuple[int | None, ...]  # None where the file leaves the size open

    def shape(self, batch_size: int, sample: tuple[int, ...] | None) -> tuple[int, ...]:
        """Its shape in a case. Sizes that the file fixes stay as they are."""
        given = (batch_size, *(sample or ()))
        if len(given) != len(self.dims):
            given = (batch_size, *(0 for _ in self.dims))
        shape = tuple(fixed or size for fixed, size in zip(self.dims, given, strict=False))
        if not all(shape):
            raise OpscopeError(
                f"its input {self} has sizes that are left open. Give input_shape, the shape of one sample."
            )
        return shape

    def __str__(self) -> str:
        return f"{self.name!r} [{', '.join(str(size or '?') for size in self.dims)}]"


@functools.cache
def read_inputs(path: str) -> list[OnnxInput]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except (DecodeError, OSError) as error:
        raise OpscopeError(f"cannot read it as an ONNX model ({error}). Export it again.") from None
    weights = {weight.name for weight in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if not inputs or not all(value.type.tensor_type.elem_type for value in inputs):
        raise OpscopeError("it is no ONNX model whose inputs are tensors. Export it again.")
    return [
        OnnxInput(
            value.name,
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            tuple(dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim),
        )
        for value in inputs
    ]
