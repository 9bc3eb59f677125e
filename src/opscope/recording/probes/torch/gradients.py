"""Notes the layers whose gradients are worked out though no optimizer holds their weights."""

from typing import NamedTuple

import torch

from opscope import _native
from opscope.formats.capture import Feature
from opscope.recording.probes.checkups import CheckupProbe
from opscope.recording.probes.torch import compat
from opscope.recording.probes.torch.naming import ModuleNames
from opscope.recording.probes.torch.structure import StructureProbe
from opscope.recording.writer import notes

_FIRST_LOOK = 4  # steps; by then each of the optimizers that take turns has had one

_Layer = tuple[str, str]  # a model and a path


class _Unused(NamedTuple):
    version: int  # of its weights, which rises if anything updates them
    was_seen_twice: bool


class GradientProbe(CheckupProbe):
    """It looks all through the run, since a later stage may train other layers."""

    subject = "which gradients are used"
    needs = Feature.LAYERS | Feature.STEPS

    def __init__(self) -> None:
        super().__init__()
        self._restarts = 0
        self._forget()
        if hasattr(StructureProbe, "latest"):
            StructureProbe.latest.on_new_optimizer = self._look_soon

    def started(self) -> None:
        self._forget()
        super().started()

    def _forget(self) -> None:
        self._unused: dict[_Layer, _Unused] = {}
        self._trained: set[_Layer] = set()  # when its model was last seen at work
        self._updated: set[_Layer] = set()  # by something other than an optimizer
        self._since: dict[str, int] = {}
        self._noted: object = None

    def _look_soon(self) -> None:
        # Ever more rarely, as a program may make a new optimizer in each step.
        if self.steps > self._restarts:
            self._restarts, self.steps = self._restarts + 1, 0
            self.start_again()

    def check(self) -> None:
        if self.steps < _FIRST_LOOK or not hasattr(StructureProbe, "latest"):
            return
        held, with_gradients = _look()
        at_work = {model for model, _ in (*held, *with_gradients)}
        released = {key for key in self._trained - held if key[0] in at_work}
        self._since |= {model: _native.now() for model, _ in released}
        self._trained = (self._trained - released) | held
        # What two looks have shown still holds for its stage, even if the layer has gone since.
        unused = {key: own for key, own in self._unused.items() if own.was_seen_twice and key not in held}
        for key, version in with_gradients.items():
            earlier = self._unused.get(key)
            if key in self._updated or (earlier and earlier.version != version):
                self._updated.add(key)
                unused.pop(key, None)
                continue
            unused[key] = _Unused(version, was_seen_twice=bool(earlier))
            if not earlier:
                self.counted_from = self.steps
        self._unused = unused
        self._note()

    def _note(self) -> None:
        unused = self._unused
        trained = sorted(self._trained) if unused else []
        if (unused, trained) != self._noted:
            self._noted = unused, trained
            listed = [(*key, own.version) for key, own in unused.items()]
            notes.note_again(
                "gradients", steps=_native.steps_done(), unused=listed, trained=trained, since=self._since
            )


def _look() -> tuple[set[_Layer], dict[_Layer, int]]:
    """The layers that an optimizer holds, and the weights' versions of the others that have gradients."""
    held = {
        id(weight)
        for optimizer in StructureProbe.latest.optimizers.alive()
        for group in vars(optimizer).get("param_groups", ())
        for weight in group.get("params", ())
    }
    trained, versions = set(), {}
    with compat.WITHOUT_OVERRIDES.get()():
        for place in ModuleNames.latest.places() if held else ():
            module = place.module()
            weights = [w for _, w in module._parameters.items()] if module is not None else []
            if any(id(weight) in held for weight in weights):
                trained.add((place.model, place.path))
            elif any(map(_gets_a_gradient, weights)):
                versions[place.model, place.path] = sum(w._version for w in weights if w is not None)
    return trained, versions


def _gets_a_gradient(weight: torch.Tensor | None) -> bool:
    """A weight that was frozen after training may still have its last one."""
    is_plain = type(weight) is torch.nn.Parameter
    return (
        weight is not None
        and is_plain
        and weight.requires_grad
        and weight.is_leaf
        and weight.grad is not None
    )
