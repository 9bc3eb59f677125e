"""What `measure` needs from an engine."""

from collections.abc import Callable
from typing import Any, Protocol

Iteration = Callable[[], None]  # returns when its work is done, on a GPU too


class Workload(Protocol):
    def prepare(self) -> Iteration:
        """Called again inside the recording, which ties kernels to layers as the graph is built."""

    def facts(self) -> dict[str, Any]:
        """Keys of the result that only the engine knows, as they stand after the timing."""

    def graph(self) -> dict[str, Any]: ...
