"""The shape of a PyTorch program: its layers, and the data, backward and optimizer phases of its steps."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import dataloader, get_worker_info

from opscope import _native
from opscope.formats.capture import Feature
from opscope.formats.kinds import Phase
from opscope.recording.probes.base import Probe
from opscope.recording.probes.guard import guarded
from opscope.recording.probes.numbered import Numbered
from opscope.recording.probes.torch import compat
from opscope.recording.probes.torch.graph_calls import is_compilers_own
from opscope.recording.probes.torch.naming import ModuleNames
from opscope.recording.probes.torch.tensors import label_optimizer
from opscope.recording.writer import events, notes


class StructureProbe(Probe):
    """Stays in place while paused, since steps must be counted to know when a window opens."""

    latest: "StructureProbe"

    def __init__(self) -> None:
        super().__init__()
        self.modules = ModuleNames()
        self.optimizers = Numbered("optimizer")
        self.on_new_optimizer: Callable[[], None] = lambda: None  # called as it takes its first step
        self.optimizer_made_at = 0  # the latest
        self._watched_steps: set[types.FunctionType] = set()
        self._role: object = None
        self.undo.callback(_native.forget_objects)

        StructureProbe.latest = self
        _native.set_tensor_type(torch.Tensor, compat.IS_OVERRIDDEN.get())
        call = compat.CALL_MODULE.get()
        _native.watch_modules(call, self._describe_module)
        self.undo.callback(_native.unwatch, call)
        self.watch(dataloader.DataLoader.__iter__, Phase.DATA, events.define_name("data", "DataLoader start"))
        self.watch(compat.NEXT_BATCH.get(), Phase.DATA, events.define_name("data", "DataLoader"))
        # A worker may be gone before the next round of `poll`.
        for start in (compat.START_FETCHER, compat.START_ITERABLE_FETCHER):
            self.watch(start.get(), Phase.NONE, describe=guarded("a worker's name")(lambda _: self.poll()))
        self._watch_backward()
        self._watch_optimizers()

    def started(self) -> None:
        self._role = None
        if _native.features() & Feature.MEMORY:
            self.modules.label_tensors()
            for optimizer in self.optimizers.alive():
                label_optimizer(optimizer)

    def poll(self) -> None:
        """Learns what this process is. Ranks started by `mp.spawn` have no variable that says so."""
        distributed = sys.modules.get("torch.distributed")
        role: dict[str, object]
        if (worker := get_worker_info()) is not None:
            role = {"label": f"DataLoader worker {worker.id}"}
        elif distributed and distributed.is_available() and (group := distributed.group.WORLD) is not None:
            role = {"rank": group.rank(), "world_size": group.size()}
        else:
            return
        if role != self._role:
            self._role = role
            notes.describe_process(**role)

    def flush(self) -> None:
        self.poll()

    @guarded("a module's name")
    def _describe_module(self, module: torch.nn.Module, caller: torch.nn.Module | None) -> None:
        if is_compilers_own(module):
            _native.name_object(module, 0, 0, False)
            return
        self.modules.describe(module, caller)
        if caller is None:
            self.poll()

    def _watch_backward(self) -> None:
        self.watch(compat.RUN_BACKWARD.get(), Phase.BACKWARD, events.define_name("backward", "backward"))
        # Python 3.11 inlines a call from one Python function to another, which would skip the watch.
        if sys.version_info[:2] == (3, 11):
            self.wrap(compat.RUN_BACKWARD, functools.partial)

    def _watch_optimizers(self) -> None:
        prepare = compat.PREPARE_OPTIMIZER.get()

        @functools.wraps(prepare)
        def prepare_and_watch(optimizer: Optimizer) -> None:
            prepare(optimizer)
            _native.note_training()
            self.optimizer_made_at = _native.now()
            notes.note("optimizer made")
            self._watch_step(type(optimizer))

        self.wrap(compat.PREPARE_OPTIMIZER, lambda _: prepare_and_watch)
        for kind in _subclasses(Optimizer):
            self._watch_step(kind)

    @guarded("an optimizer's steps")
    def _watch_step(self, kind: type) -> None:
        # Each wrapper of `step` is watched, and the outermost one that is seen makes the phase.
        step: Any = vars(kind).get("step")
        while isinstance(step, types.FunctionType):
            if step not in self._watched_steps:
                self._watched_steps.add(step)
                self.watch(step, Phase.OPTIMIZER, describe=self._describe_optimizer)
            step = getattr(step, "__wrapped__", None)

    @guarded("an optimizer's name")
    def _describe_optimizer(self, optimizer: Optimizer) -> None:
        name = self.optimizers.name(optimizer, type(optimizer).__name__)
        _native.name_object(optimizer, 0, events.define_name("optimizer", name), True)
        notes.note("optimizer steps", can_fuse=not getattr(optimizer, "defaults", {}).get("fused", True))
        if _native.features() & Feature.MEMORY:
            label_optimizer(optimizer)
        self.on_new_optimizer()


def _subclasses(kind: type) -> Iterator[type]:
    subclass: type
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
