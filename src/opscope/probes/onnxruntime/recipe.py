"""How to make a profiled copy of a session."""

import contextlib
import mmap
import os
import threading
import time
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state as core
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from opscope.capture.format import start_ticks
from opscope.probes.onnxruntime.graph import Graph
from opscope.probes.onnxruntime.profiler import (
    Profiler,
    borrowed,
    open_profile,
    profiling_into,
    scratch_folder,
)

# Programs often delete or overwrite a model's file once it is loaded. One up to this size is kept in memory.
_LARGEST_KEPT = 64 << 20
_ERRORS_ONLY = 3
_SETTINGS = (
    "graph_optimization_level",
    "execution_mode",
    "execution_order",
    "intra_op_num_threads",
    "inter_op_num_threads",
    "use_deterministic_compute",
)

# Held while the program's own `SessionOptions` are borrowed.
lending = threading.RLock()
os.register_at_fork(after_in_child=lending._at_fork_reinit)  # type: ignore[attr-defined]


class CannotCopyError(Exception):
    """The message completes "cannot be copied, since"."""


class Recipe:
    def __init__(self, session: Any, arguments: tuple[Any, Any, Any] | None) -> None:
        """`arguments` are the providers, their options and the disabled optimisers, if they were seen."""
        self.path = session._model_path and os.path.abspath(session._model_path)
        self._bytes: bytes | None = session._model_bytes
        self._given_options = session._sess_options_initial
        self._arguments = arguments or _arguments_of(session)
        self._version = _version(self.path)
        self.graph = Graph(self._bytes or b"")
        if self.path and self._version:
            self._read_file(self.path, self._version[0])

    def can_copy(self) -> bool:
        return bool(self._model()) and not self.graph.draws_random_numbers

    def predates_process(self) -> bool:
        """If so, the model is surely the one that the session loaded."""
        if self.path is None:
            return True
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (start_ticks(os.getpid()) or 0) / os.sysconf(
            "SC_CLK_TCK"
        )
        return os.stat(self.path).st_ctime < time.time() - age

    def copy(self, original: Any, split: bool) -> Profiler:
        if self.graph.draws_random_numbers:
            raise CannotCopyError("a copy would draw other random numbers")
        model = self._model()
        if not model:
            raise CannotCopyError("its file has gone or changed")
        options = original.session_options  # a copy, but without custom operators
        values = {name: getattr(options, name) for name in _SETTINGS}
        values["optimized_model_filepath"] = ""
        values["log_severity_level"] = max(options.log_severity_level, _ERRORS_ONLY)
        if split:
            values["graph_optimization_level"] = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        failure = ""
        for choice in filter(None, (options, self._given_options)):
            try:
                with scratch_folder() as folder:
                    engine = self._create(model, choice, values | profiling_into(folder))
                    if _outline(engine) == _outline(original):
                        return Profiler(engine, open_profile(folder), split)
                    failure = "its file or its providers have changed"
            except Exception as error:  # the engine's own errors share no other base
                failure = f"that failed with {type(error).__name__}: {error}"
        raise CannotCopyError(failure)

    def _model(self) -> str | bytes | None:
        return self.path if self._version and self._version == _version(self.path) else self._bytes

    def _create(self, model: str | bytes, options: Any, values: dict[str, object]) -> Any:
        with lending, borrowed(options, values):
            engine = core.InferenceSession(options, model, isinstance(model, str), False)
        providers, provider_options, disabled = self._arguments
        providers, provider_options = check_and_normalize_provider_args(
            providers, provider_options, core.get_available_providers()
        )
        engine.initialize_session(providers, provider_options, set(disabled or ()))
        return engine

    def _read_file(self, path: str, size: int) -> None:
        with contextlib.suppress(OSError, ValueError):
            if size <= _LARGEST_KEPT:
                model = Path(path).read_bytes()
                self.graph = Graph(model)
                self._bytes = None if self.graph.has_external_data else model
            else:
                with open(path, "rb") as file:
                    self.graph = Graph(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def _arguments_of(session: Any) -> tuple[Any, Any, Any]:
    providers, options = session.get_providers(), session.get_provider_options()
    return providers, [options.get(provider, {}) for provider in providers], None


def _version(path: str | None) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


def _outline(engine: Any) -> object:
    return engine.get_providers(), [
        (end.name, end.type) for end in (*engine.inputs_meta, *engine.outputs_meta)
    ]
