"""Notes the layers whose gradients are worked out though no optimizer holds their weights."""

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


class GradientProbe(CheckupProbe):
    """It looks all through the run. A new optimizer begins a stage, which may train other layers."""

    subject = "which gradients are used"
    needs = Feature.LAYERS | Feature.STEPS

    def __init__(self) -> None:
        super().__init__()
        self._restarts = self._looked_at = 0
        self._begin_stage(0)
        if hasattr(StructureProbe, "latest"):
            StructureProbe.latest.on_new_optimizer = self._look_soon

    def started(self) -> None:
        self._begin_stage(self._since)
        super().started()

    def _begin_stage(self, time: int) -> None:
        self._since = time
        self._versions: dict[_Layer, int] = {}  # of the unused layers' weights; an update raises it
        self._trained: set[_Layer] = set()
        self._updated: set[_Layer] = set()  # by something other than an optimizer
        self._confirmed: set[_Layer] = set()  # by a second look
        self._noted: object = None

    def _look_soon(self) -> None:
        # Ever more rarely, as a program may make a new optimizer in each step.
        if self.steps > self._restarts:
            self._restarts, self.steps = self._restarts + 1, 0
            # One that was made earlier belongs to this stage, and only steps rarely.
            if (made := StructureProbe.latest.optimizer_made_at) > self._looked_at > 0:
                self._begin_stage(made)
            self.start_again()

    def check(self) -> None:
        if self.steps < _FIRST_LOOK or not hasattr(StructureProbe, "latest"):
            return
        self._looked_at = _native.now()
        held, seen = _look()
        self._updated |= {key for key, version in seen.items() if self._versions.get(key, version) != version}
        self._trained |= held
        used = self._trained | self._updated
        if seen.keys() - used - self._versions.keys():
            self.counted_from = self.steps  # the reader wants two looks that agree
        self._confirmed |= seen.keys() & self._versions.keys()
        self._versions = {key: version for key, version in (seen | self._versions).items() if key not in used}
        if (state := (set(self._versions), self._confirmed - used)) != self._noted:
            self._noted = state
            unused = [
                (*key, own) for key, own in self._versions.items() if key in seen or key in self._confirmed
            ]
            trained = sorted(self._trained) if unused else []
            steps = _native.steps_done()
            notes.note_again("gradients", steps=steps, since_ns=self._since, unused=unused, trained=trained)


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
