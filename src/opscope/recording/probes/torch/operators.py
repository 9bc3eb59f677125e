"""PyTorch's operators and CPU allocations, through the native probe."""

import ctypes
import threading
from enum import IntEnum

import torch

from opscope import _native
from opscope.formats.capture import Feature
from opscope.recording.probes.base import Probe, Wanted
from opscope.recording.probes.torch import compat
from opscope.recording.probes.torch.build import BuildError, native_probe
from opscope.recording.writer import notes

# Layers need the backward nodes, and memory the operator that allocates.
NEEDS_OPERATORS = Feature.OPERATORS | Feature.GRAPH_OPERATORS | Feature.LAYERS | Feature.MEMORY


class _Watch(IntEnum):
    NOTHING = 0
    RANGES = 1  # among which are collectives
    OPERATORS = 2
    OPERATOR_SHAPES = 3
    ALL_SHAPES = 4  # those of backward nodes too


def _watch_for(wanted: Wanted) -> _Watch:
    if not wanted.features & NEEDS_OPERATORS:
        return _Watch.NOTHING
    if wanted.is_light:
        # Any callback at all slows each node of the backward pass, so only a distributed job has one.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return _Watch.RANGES if is_distributed else _Watch.NOTHING
    if wanted.features & Feature.SHAPES:
        return _Watch.ALL_SHAPES
    return _Watch.OPERATOR_SHAPES if wanted.some_shapes else _Watch.OPERATORS


class OperatorProbe(Probe):
    latest: "OperatorProbe | None" = None

    def __init__(self) -> None:
        super().__init__()
        self._library: ctypes.PyDLL | None = None
        self._wanted, self._watching = Wanted(), _Watch.NOTHING
        self._least, self._lock = _Watch.NOTHING, threading.RLock()
        OperatorProbe.latest = self
        notes.describe_process(versions={"torch": str(torch.__version__)})
        if swap := compat.SET_FRAME_EVALUATOR.find():
            _native.set_frame_evaluator_swap(swap)

    def poll(self) -> None:
        if self._wanted.is_light:
            self.configure(self._wanted)

    def configure(self, wanted: Wanted) -> None:
        self._wanted = wanted
        # Built while still paused, so that the step that opens a window does not wait for the compiler.
        if self._library is None and wanted.later & NEEDS_OPERATORS:
            try:
                self._library = native_probe()
            except BuildError as error:
                notes.warn(
                    f"no native PyTorch probe: {error}. Recording through torch.profiler instead, which "
                    "costs more and misses the operators of other Python threads."
                )
            if self._library and (without_overrides := compat.WITHOUT_OVERRIDES.find()):
                reader = ctypes.cast(self._library.opscope_read_tensor, ctypes.c_void_p)
                _native.set_tensor_reader(reader.value or 0, without_overrides)
        if self._library is None:
            return
        self._watch()
        if not self._library.opscope_watch_memory(bool(wanted.features & Feature.MEMORY)):
            notes.warn("tensor memory is not recorded, because the program has set its own CPU allocator.")

    def keep_watching(self, on: bool) -> None:
        """Watches operators even in a pause or a light step. Any thread may call it."""
        self._least = _Watch.OPERATORS if on else _Watch.NOTHING
        self._watch()

    def after_fork_in_child(self) -> None:
        self._lock = threading.RLock()

    def close(self) -> None:
        OperatorProbe.latest = None
        self.keep_watching(False)

    def _watch(self) -> None:
        with self._lock:
            if self._library and (watch := max(_watch_for(self._wanted), self._least)) != self._watching:
                self._watching = watch
                self._library.opscope_watch_operators(watch)
