"""One network with one value of every setting."""

from typing import Literal, NamedTuple

MODES = ("imperative", "hybrid", "symbolic")
ONNX_RUNTIME = "ONNX Runtime"


class Network(NamedTuple):
    name: str  # as the results show it
    source: Literal["torchvision", "onnx", "function"]
    model: str  # torchvision's name, the file's absolute path, or MODULE:FUNCTION
    folder: str = ""  # where to import that module from, if it is not installed


class Case(NamedTuple):
    network: Network
    mode: str = "imperative"
    train: bool = False
    batch_size: int = 1
    dev: str = "cpu"
    threads: int | None = None  # None leaves it to the engine
    dtype: str = "float32"
    fusion: str = "keep"
    data: str = "random"
    input_shape: tuple[int, ...] | None = None  # of one sample; None is the network's own
    dry_run: int = 5
    iteration: int = 20

    @property
    def engine(self) -> str:
        if self.mode == "symbolic":
            return "torch.export" if self.train else ONNX_RUNTIME
        return "torch.compile" if self.mode == "hybrid" else "PyTorch"
