"""Steps and their parts, from the annotations that PyTorch leaves and from the backward pass."""

import re

import numpy as np

from opscope.importers.events import Rows
from opscope.importers.kineto.autograd import BackwardPass
from opscope.importers.kineto.spans import DATA, OPTIMIZER, STEP
from opscope.importers.timeline import Timeline, concatenated
from opscope.kinds import Phase, SpanKind
from opscope.tables.dimensions import Name
from opscope.tables.nesting import Array

_FORWARD = re.compile(r"(\w*DataParallel)\.forward$|(?:## )?(forward)(?: ##)?$")


def add_phases(timeline: Timeline, backward: BackwardPass, model_calls: Array) -> Rows:
    """Gives the phases that it added, without the steps."""
    steps = timeline.outermost(timeline.named(lambda name: _annotation(STEP, name)))
    timeline.add_steps(steps)
    compiling = timeline.outermost(timeline.of_kind(SpanKind.COMPILE))
    phases = [
        _annotated(timeline, DATA, Phase.DATA),
        _annotated(timeline, OPTIMIZER, Phase.OPTIMIZER),
        _forward(timeline, model_calls)
        if len(model_calls)
        else _annotated(timeline, _FORWARD, Phase.FORWARD),
    ]
    recorded = backward.forward_operators()
    others = [timeline.start[steps], timeline.start[recorded[~backward.inside[recorded]]]]
    phases.append(_backward(timeline, backward, np.concatenate(others + [rows["start"] for rows in phases])))
    phases.append(timeline.phase_rows(compiling, Phase.COMPILE, "torch.compile"))
    found = concatenated(phases)
    timeline.add_phases(found)
    return found


def _annotation(pattern: re.Pattern[str], name: Name) -> re.Match[str] | None:
    """Devices repeat the host's annotations, which must not count twice."""
    return pattern.match(name.name) if name.kind is SpanKind.RANGE else None


def _annotated(timeline: Timeline, pattern: re.Pattern[str], phase: Phase) -> Rows:
    """Each is named after the group of the pattern that matched."""

    def owner(name: Name) -> int:
        match = _annotation(pattern, name)
        return timeline.name_id(match[match.lastindex or 0]) if match else 0

    owners = timeline.by_name(owner)
    rows = timeline.outermost(owners)
    return timeline.phase_rows(rows, phase, owners[rows])


def _forward(timeline: Timeline, model_calls: Array) -> Rows:
    layers = timeline.dimensions.layers
    models = np.array([0, *(timeline.name_id(layer.model) for layer in layers)], np.int32)
    return timeline.phase_rows(model_calls, Phase.FORWARD, models[timeline.layer[model_calls]])


def _backward(timeline: Timeline, backward: BackwardPass, other_work: Array) -> Rows:
    """Nothing marks a pass, so it is a thread's run of nodes during which no other work begins."""
    nodes = timeline.outermost(backward.inside)
    stretch = np.searchsorted(np.sort(other_work), timeline.start[nodes], side="right")
    begins_pass = (np.diff(stretch, prepend=-1) != 0) | (np.diff(timeline.track[nodes], prepend=-1) != 0)
    passes = timeline.phase_rows(nodes[begins_pass], Phase.BACKWARD, "backward")
    last = nodes[np.roll(begins_pass, -1)]
    passes["dur"] = timeline.start[last] + timeline.dur[last] - passes["start"]
    return passes
