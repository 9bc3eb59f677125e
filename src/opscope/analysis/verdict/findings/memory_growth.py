"""Tensors pile up from step to step."""

import math
from dataclasses import replace

import numpy as np

from opscope.analysis.run.gauges import read_gauge
from opscope.analysis.run.intervals import Times
from opscope.analysis.run.selection import all_tracks, one_of
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.culprits import Activity
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.growth import Old, growing_frames, growth_per_step, old_tensors
from opscope.analysis.verdict.findings.outside_growth import OutsideGrowth, outside_growth
from opscope.analysis.verdict.findings.resident_growth import ResidentGrowth, resident_growth
from opscope.formats.kinds import Gauge, Phase, SampleState
from opscope.formats.notes import DeviceMemory, Holder, Holders, MemoryLimit
from opscope.units import counted, format_bytes, format_share, format_time

_MOST_STAGES = 4  # the longest; each takes a search of the tensors
_OTHERWISE = "Nothing shows whether they are needed later, so check before you drop any."


def find(run: Run, warnings: list[str]) -> Finding | None:
    if len(run.start) < thresholds.LEAST_GROWTH_STEPS:
        return None
    found = _of_tensors(run, warnings)
    if outside := outside_growth(run):
        found.append((_describe_outside(run, outside, warnings), 0))
    if not found and (resident := resident_growth(run)):
        found.append((_describe_resident(run, resident, warnings), 0))
    rated = [(finding.figures["bytes_per_step"], finding, device) for finding, device in found if finding]
    if not rated:
        return None if found else _in_an_earlier_stage(run)
    rate, worst, device = max(rated, key=lambda own: own[0])
    return replace(worst, evidence=worst.evidence + _outlook(run, rate, device))


def _of_tensors(run: Run, warnings: list[str]) -> list[tuple[Finding | None, int]]:
    """Each with its device. Growth that is no leak has None."""
    return [
        (_describe(run, device, old, rate, warnings), device)
        for device, old in old_tensors(run, _tracks(run))
        if (rate := growth_per_step(run, device, old))
    ]


def _in_an_earlier_stage(run: Run) -> Finding | None:
    """Growth that stopped only because its stage of training did. Other stages may make data for the next."""
    stages = [own for own in run.steps.stages() if own.end[-1] < run.steps.end[-1]] if run.trains else []
    for steps in sorted(stages, key=len, reverse=True)[:_MOST_STAGES]:
        for finding, _ in _of_tensors(Run(run.store, steps), []):
            if finding:
                when = (
                    f"That is in the stage of steps {steps.number[0]:,} to {steps.number[-1]:,}. At its end"
                )
                return replace(finding, evidence=f"{when}, {finding.evidence}")
    return None


def without_symptoms(found: list[Finding], leaks: list[Finding], step_us: float) -> list[Finding]:
    """A function that leaks must touch new pages in every step, which looks like slow host code.

    Where the leak has no place, the pages are taken to be those of the largest host work.
    """
    for leak in leaks:
        suspects = [
            own
            for own in found
            if own.kind == "host-work" and (not leak.where.function or leak.where[:2] == own.where[:2])
        ]
        if suspects and (paging := leak.figures.get("paging_us", 0) / step_us):
            largest = max(suspects, key=lambda own: own.share)
            if largest.share - paging < max(paging, thresholds.LEAST_GAIN):
                found = [own for own in found if own is not largest]
    return found


def _outlook(run: Run, rate: int, device: int) -> str:
    bound, room = _room(run, device)
    return f" At this pace it reaches {bound} in about {counted(room // rate, 'step')}." if room > 0 else ""


def _room(run: Run, device: int) -> tuple[str, int]:
    """The limit that growth on the device would meet, and the bytes that are left below it."""
    name = run.store.dimensions.names[device].name if device else "cpu"
    if name == "cpu":
        limit = next(iter(run.process.read(MemoryLimit)), MemoryLimit())
        bound, size, used = limit.name, limit.bytes, read_gauge(run.store, Gauge.RESIDENT, run.threads)
    else:
        size = next((own.bytes for own in run.process.read(DeviceMemory) if own.device == name), 0)
        bound, used = f"the memory of {name}", read_gauge(run.store, Gauge.RESERVED, run.threads, name)
    return bound, int(size - used.value[-1:].sum())


def _keeps_results(run: Run, holder: Holder | None, rate: int, device: int, warnings: list[str]) -> bool:
    """A job that neither trains nor serves ends with its input, and may keep its results if they fit."""
    if (
        not holder
        or _is_in_graph(holder)
        or holder.through_views
        or run.trains
        or run.store.row_counts["requests"]
    ):
        return False
    if _room(run, device)[1] / rate * run.steps.median_dur < thresholds.RESULTS_SECONDS * 1e9:
        return False
    warnings.append(
        f"{holder.name} keeps {format_bytes(rate)} of each step's results.{_outlook(run, rate, device)}"
    )
    return True


def _tracks(run: Run) -> list[int]:
    return all_tracks(run.store, run.steps.process)


def _alive(run: Run, devices: list[int]) -> int:
    ((size,),) = run.store.rows(
        f"SELECT sum(bytes) FROM allocations WHERE {one_of('track', _tracks(run))} "
        f"AND {one_of('device', devices)} AND start <= {run.end.max()} AND freed >= {run.end.max()}"
    )
    return int(size or 0)


def _is_filling(run: Run, holder: Holder | None, rate: int, warnings: list[str]) -> bool:
    """Whether it is a bounded store, and will stay of a size that does no harm."""
    if not (holder and (bound := _bound(holder))):
        return False
    full = _when_full(holder)
    limit = next(iter(run.process.read(MemoryLimit)), MemoryLimit()).bytes
    if full >= min(thresholds.LARGEST_STORE_BYTES, limit / 2 or math.inf):
        return False
    size = f", or {format_bytes(full)}" if full else ""
    warnings.append(
        f"{holder.name} was still filling, by {format_bytes(rate)} a step. It is no leak: {bound}{size}."
    )
    return True


def _when_full(holder: Holder | None) -> int:
    """Its bytes, or 0 if they are unknown."""
    if not (holder and holder.limit and holder.items):
        return 0
    return max(holder.all_bytes + holder.graph_bytes, holder.bytes) * holder.limit // holder.items


def _bounded_evidence(holder: Holder | None) -> str:
    if not (holder and holder.limit and (full := _when_full(holder))):
        return ""
    return f" {holder.name} has room for {counted(holder.limit, 'item')}, which is {format_bytes(full)}."


def _cause(rate: int) -> str:
    return f"Tensor memory grows by {format_bytes(rate)} a step."


def _describe_outside(run: Run, growth: OutsideGrowth, warnings: list[str]) -> Finding | None:
    holder, rate, grown = growth
    if _is_filling(run, holder, rate, warnings) or _keeps_results(run, holder, rate, 0, warnings):
        return None
    hosts = [number for number, name in run.store.dimensions.names.items() if name.name == "cpu"]
    if holder.is_shared:
        whose = "shared with another process, as a DataLoader worker's batch is"
    else:
        whose = "not PyTorch's own, as with torch.from_numpy"
    return Finding(
        "memory-growth",
        grown / (grown + _alive(run, hosts)),
        _cause(rate),
        f"About {format_bytes(grown)} has piled up, and the growth does not level off. The tensors' memory "
        f"is {whose}. `stats --by memory` does not show it.",
        _advice(holder, in_graph=False),
        _keeping_line(run, holder, [])._replace(holder=holder.name),
        {"bytes_per_step": rate},
    )


def _describe_resident(run: Run, growth: ResidentGrowth, warnings: list[str]) -> Finding | None:
    holder, rate, grown, size, paging_ns = growth
    if _is_filling(run, holder, rate, warnings) or _keeps_results(run, holder, rate, 0, warnings):
        return None
    name = holder.name if holder else None
    advice = f"If {name} holds the job's results, write them to a file as they come. {_OTHERWISE}"
    if holder and holder.through_views:
        advice = (
            f"{name} has slices, each of which keeps its whole array alive. Store a .copy() of the slice."
        )
    paging = f" Supplying the new pages takes the system up to {format_time(paging_ns / 1000)} a step."
    return Finding(
        "memory-growth",
        min(grown / max(size, 1), 1),
        f"The process grows by {format_bytes(rate)} a step.",
        f"It has gained {format_bytes(grown)} outside tensors, and the growth does not level off."
        + paging * bool(paging_ns),
        advice
        if name
        else "No variable was seen to grow. `opscope run --python` shows which function holds it.",
        _keeping_line(run, holder, [])._replace(holder=name),
        {"bytes_per_step": rate} | ({"paging_us": paging_ns / 1000} if paging_ns else {}),
    )


def _describe(run: Run, device: int, old: Old, rate: int, warnings: list[str]) -> Finding | None:
    store, steps = run.store, len(run.start)
    growing = growing_frames(old, steps, rate)
    kept = ((old.died >= steps) | old.joined) & np.isin(old.frame, list(growing))
    births = _births(run, list(growing), np.unique(old.frame[kept & old.joined]).tolist())
    holder = _holder(run, np.append(births, old.start[kept]))  # those of light steps have borrowed stacks
    name = holder.name if holder else None
    if holder and _is_filling(run, holder, rate, warnings):
        return _beside_a_store(run, device, old, holder, warnings)
    if _keeps_results(run, holder, rate, device, warnings):
        return None
    live = max(_alive(run, [device]), 1)
    grown = int(old.size[old.died >= steps].sum())
    made = [Activity(stack_of(store, n).frames, SampleState.OPERATOR, size) for n, size in growing.items()]
    in_graph = _is_in_graph(holder)
    on = store.dimensions.names[device].name if device else "the device"
    evidence = (
        f"{format_bytes(grown)} from {counted(steps, 'steady step')} is still alive on {on}, "
        f"{format_share(min(grown / live, 1))} of all that is, and the growth does not level off."
    )
    if in_graph:
        evidence += f" Through the autograd graph, {name} keeps the activations of every forward pass."
    elif (maker := culprits.place(store, made)).function:
        evidence += f" The tensors are made in {maker}."
    from_forward = 2 * old.size[kept & (old.phase == Phase.FORWARD)].sum() > old.size[kept].sum()
    return Finding(
        "memory-growth",
        min(grown / live, 1),
        _cause(rate),
        evidence + _bounded_evidence(holder),
        _advice(holder, in_graph or (holder is None and bool(from_forward))),
        _keeping_line(run, holder, made)._replace(holder=name),
        {"bytes_per_step": rate},
    )


def _beside_a_store(run: Run, device: int, old: Old, bounded: Holder, warnings: list[str]) -> Finding | None:
    """A store that fills must not hide a smaller leak. Growth without a holder may be the store's."""
    its_own = run.store.columns(
        f"SELECT frame FROM allocations WHERE {one_of('track', _tracks(run))} "
        f"AND {one_of('start', bounded.born_ns)}"
    )["frame"]
    kept = ~np.isin(old.frame, [*its_own, *old.frame[np.isin(old.start, bounded.born_ns)]])
    rest = Old._make(column[kept] for column in old)
    if kept.all() or not (rate := growth_per_step(run, device, rest)):
        return None
    finding = _describe(run, device, rest, rate, warnings)
    return finding if finding and finding.where.holder else None


def _births(run: Run, frames: list[int], joining: list[int]) -> Times:
    """When the tensors that pile up were made. Warm-up is included: the probe may have looked then."""
    return run.store.columns(
        f"SELECT start FROM allocations WHERE {one_of('frame', frames)} AND {one_of('track', _tracks(run))} "
        f"AND (freed >= {run.end.max()} OR {one_of('frame', joining)})"
    )["start"]


def _is_in_graph(holder: Holder | None) -> bool:
    return holder is not None and 2 * holder.graph_bytes > holder.bytes


def _bound(holder: Holder) -> str | None:
    if holder.is_tensor and _is_in_graph(holder):
        return None  # cutting a tensor short does not cut its graph
    if holder.limit is not None:
        return f"it has room for {counted(holder.limit, 'item')}"
    if holder.is_dataset_cache:
        return "it is a dataset's cache of its examples"
    return "the code that adds to it also limits its length" if holder.is_trimmed else None


def _holder(run: Run, births: Times) -> Holder | None:
    """Of the variables that the probe saw, the one whose tensors are among those that pile up."""
    for note in reversed(run.process.read(Holders)):
        matching = [holder for holder in note.holders if any(born in births for born in holder.born_ns)]
        if matching:
            most = max(holder.bytes for holder in matching)
            # Several variables may lead into one long graph. The one that is added to is its holder.
            return max(
                (holder for holder in matching if 2 * holder.bytes >= most),
                key=lambda holder: (bool(holder.lines), not _bound(holder)),
                default=None,
            )
    return None


def _keeping_line(run: Run, holder: Holder | None, made: list[Activity]) -> Where:
    """The line that adds to the holder, or failing that the line of the loop that made the tensors."""
    store = run.store
    lines = [Where(*line) for line in holder.lines] if holder else []
    stacks = [culprits.users_frames(store, a.frames) for a in sorted(made, key=lambda a: -a.weight)]
    places = [
        [Where(*culprits.function_of(store, frame)[:2], frame.line) for frame in frames] for frames in stacks
    ]
    if lines:
        # Of several, the first at or after the line that made the tensors.
        def distance(line: Where) -> int:
            apart = [(line.line or 0) - (p.line or 0) for stack in places for p in stack if p[:2] == line[:2]]
            return min((gap for gap in apart if gap >= 0), default=10**6)

        return min(lines, key=distance)
    loop = {
        culprits.function_of(store, f)[:2] for a in made for f in culprits.above_the_model(store, a).frames
    }
    outside = [place for stack in places for place in reversed(stack) if place[:2] in loop]
    owner = holder.function if holder else None
    return next((place for place in outside if place.function == owner), outside[0] if outside else Where())


def _advice(holder: Holder | None, in_graph: bool) -> str:
    name = holder.name if holder else None
    if _when_full(holder) and not in_graph:
        return (
            f"Unless it is meant to be that large, give {name} a lower bound. A cache on a method keeps "
            "each `self`."
        )
    if holder and in_graph and holder.is_tensor:
        return (
            f"Cut {name} off from its graph: if it is a running total, add loss.item() to it; if it is a "
            "state that is carried on, .detach() it after each step."
        )
    if name and in_graph:
        return (
            f"Store in {name} the value's .item() or .detach() and not the tensor itself, and run "
            "evaluation under torch.no_grad()."
        )
    if holder and holder.through_views:
        return f"{name} has views, each of which keeps its whole tensor alive. Store a .clone() of the view."
    if holder and holder.is_tensor:
        return f"If {name} is the job's result, write its rows to a file as they come. {_OTHERWISE}"
    if name:
        return f"If {name} holds the job's results, write them to a file as they come. {_OTHERWISE}"
    kept = "Store .item() or .detach() of a result, and not the tensor with its graph." if in_graph else ""
    return f"Look for a list, dict or running total that keeps what this line makes. {kept}".strip()
