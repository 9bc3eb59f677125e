"""What each step's time went to."""

import re
from typing import Any

import numpy as np

from opscope.analysis.run.intervals import Intervals, Times
from opscope.analysis.run.kernels import Launched, read_launched
from opscope.analysis.run.phases import Phases, read_phases
from opscope.analysis.run.selection import cover_of_spans, host_tracks, names_of_kind, one_of
from opscope.analysis.run.step_lanes import lanes_of
from opscope.analysis.run.steps import Steps
from opscope.formats.kinds import Phase, SpanKind
from opscope.reading.tables.store import Store

PARTS = ("data", "forward", "backward", "optimizer", "communication", "other")  # these sum to the step
OVERLAYS = ("compile", "gc", "recompute")  # these lie within the parts

# Operators that start communication or wait for it.
_COMMUNICATING = re.compile(r"_?c10d\w*::|record_param_comms|(gloo|nccl|mpi|ucc|xccl):|KVStore")
# Operators that do the work themselves. Others, such as backward nodes, may only wrap a wait.
_WORKING = re.compile(r"(?!autograd::|torch::)\w+::")


def split_steps(store: Store, steps: Steps) -> dict[str, Times]:
    """For each of PARTS and OVERLAYS, the nanoseconds of it in each step."""
    known = store.derived(_splits_so_far)
    if steps.process not in known:
        known[steps.process] = _split(store, steps)
    return known[steps.process]


def _splits_so_far(store: Store) -> dict[int, dict[str, Times]]:
    return {}


def _split(store: Store, steps: Steps) -> dict[str, Times]:
    phases = read_phases(store, steps.process)
    collectives = cover_of_spans(store, host_tracks(store, steps.process), store.derived(_is_collective))
    split = {part: np.zeros(len(steps), np.int64) for part in PARTS + OVERLAYS}
    ours = phases.cover(phases.phase == Phase.OPSCOPE)
    for stage in steps.interruptions.values():
        ours |= stage
    lanes = lanes_of(phases, np.unique(steps.track))
    if len(lanes) == 1 and (work := read_launched(store, steps.process)):
        (tracks,), lanes = lanes, []
        waiting = collectives and collectives - computing(store, tracks)
        split |= _split_on_device(steps, work, _claims(phases, tracks, alone=True), waiting, ours)
    for tracks in lanes:
        mine = np.isin(steps.track, tracks)
        start, end = steps.start[mine], steps.end[mine]
        waiting = collectives
        if collectives:
            waiting -= computing(store, tracks) | ours
        split["communication"][mine] = waiting.within(start, end)
        taken = ours
        for part, moments in _claims(phases, tracks, alone=len(lanes) == 1):
            if not moments:
                continue
            moments, taken = moments - taken, taken | moments
            exposed = _exposed(moments, waiting, collectives, start, end, steps.detailed[mine])
            split[part][mine] += moments.within(start, end) - exposed
            if waiting:
                split["communication"][mine] -= (moments & waiting).within(start, end) - exposed
    split["other"] = steps.dur - sum(split[part] for part in PARTS if part != "other")
    split["gc"] = phases.cover(phases.phase == Phase.GC).within(steps.start, steps.end)
    split["recompute"] = phases.cover(phases.phase == Phase.RECOMPUTE).within(steps.start, steps.end)
    return split


def _split_on_device(
    steps: Steps, work: Launched, claims: list[tuple[str, Intervals]], waiting: Intervals, ours: Intervals
) -> dict[str, Times]:
    """A moment goes to the part that launched what the device runs, or else to the part the host is in."""
    start, end = steps.start + steps.lag[0], steps.end + steps.lag[1]
    computes = ~work.is_communication
    busy, in_compute = work.cover(slice(None)), work.cover(computes)
    apart = steps.interruptions["checkpoint"] | steps.interruptions["evaluate"]
    ours = (ours - busy) | apart  # a delay of the host costs nothing while the device works
    exposed = (busy | waiting) - in_compute - ours
    split = {"communication": exposed.within(start, end)}
    on_host, taken = apart, ours | exposed
    for part, moments in claims:
        moments, on_host = moments - on_host, on_host | moments
        its_own = computes & moments.contains(np.where(work.launched != 0, work.launched, work.start))
        moments = (work.cover(its_own) | (moments - busy)) - taken
        taken |= moments
        split[part] = split.get(part, 0) + moments.within(start, end)
    return split


def _exposed(
    part: Intervals, waiting: Intervals, collectives: Intervals, start: Times, end: Times, detailed: Any
) -> Times:
    """How much of a part of each step only waited for communication.

    A light step has no operators to show what ran beside a collective, so it gets the detailed steps' share.
    """
    if not waiting:
        return np.zeros(len(start), np.int64)
    exposed, overlap = ((part & own).within(start, end) for own in (waiting, collectives))
    share = exposed[detailed].sum() / overlap[detailed].sum() if overlap[detailed].any() else 1
    return np.where(detailed, exposed, overlap * share).astype(np.int64)


def _claims(phases: Phases, tracks: list[int], alone: bool) -> list[tuple[str, Intervals]]:
    """The moments of each phase. Where phases nest, the one listed first has the time.

    So a module called to prepare a batch is data, a forward pass repeated for checkpointing is backward,
    a forward pass in an optimizer's closure is forward, and an optimizer in a compiled function is not.
    """
    here = np.isin(phases.track, tracks)

    def cover(phase: Phase, threads: Any = here) -> Intervals:
        return phases.cover(threads & (phases.phase == phase))

    forward, backward = cover(Phase.FORWARD), cover(Phase.BACKWARD)
    claims = [
        ("compile", cover(Phase.COMPILE)),
        ("data", cover(Phase.DATA)),
        ("optimizer", cover(Phase.OPTIMIZER, here & backward.contains(phases.start - 1))),
        ("backward", backward),
        ("optimizer", cover(Phase.OPTIMIZER, here & forward.contains(phases.start - 1))),
        ("forward", forward),
        ("optimizer", cover(Phase.OPTIMIZER)),
    ]
    if alone:
        # On a GPU, backward runs on the autograd engine's threads while the stepping thread waits.
        claims.append(("backward", cover(Phase.BACKWARD, ~here)))
    return claims


def computing(store: Store, tracks: list[int]) -> Intervals:
    """When those threads ran operators that do work of their own."""
    return cover_of_spans(store, tracks, store.derived(_is_computing))


def _is_collective(store: Store) -> str:
    return one_of("name", names_of_kind(store, SpanKind.COLLECTIVE))


def _is_computing(store: Store) -> str:
    names = store.dimensions.names
    operators = names_of_kind(store, SpanKind.OPERATOR, SpanKind.GRAPH_OPERATOR)
    candidates = [number for number in operators if not _COMMUNICATING.match(names[number].name)]
    working = [number for number in candidates if _WORKING.match(names[number].name)]
    return f"({one_of('name', working)} OR (own = dur AND {one_of('name', candidates)}))"
