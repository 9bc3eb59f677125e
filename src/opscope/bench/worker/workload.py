"""What `measure` needs from an engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

Iteration = Callable[[], None]  # returns when its work is done, on a GPU too


class Workload(Protocol):
    def for_timing(self) -> AbstractContextManager[Iteration]: ...

    def for_profiling(self) -> Iteration:
        """Called while the recording is open, since an engine is told to profile as it prepares a graph."""

    def facts(self) -> dict[str, Any]:
        """Keys of the result that only the engine knows, as they stand after the timing."""

    def graph(self) -> dict[str, Any]: ...
