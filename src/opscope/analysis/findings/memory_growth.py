"""Tensors pile up from step to step."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.findings import culprits, thresholds
from opscope.analysis.findings.culprits import Activity
from opscope.analysis.findings.finding import Finding, Where
from opscope.analysis.findings.run import Run, fact
from opscope.analysis.intervals import Times
from opscope.analysis.selection import one_of
from opscope.analysis.stacks import stack_of
from opscope.kinds import Phase, SampleState
from opscope.units import counted, format_bytes, format_share

# A tensor is old once it has outlived this many steps after its own. Gradients, the last batch and the last
# loss never are, so the old bytes are free of the noise that batches of different sizes make.
_AGE = 2


class _Old(NamedTuple):
    """The tensors of one device that grew old, made in the steady steps."""

    start: Times
    size: Times
    frame: Times
    phase: Times
    born: Times  # in this step
    died: Times  # in this step, or the number of steps if it outlived them


def find(run: Run, warnings: list[str]) -> Finding | None:
    if not run.store.row_counts["allocations"] or len(run.start) < thresholds.LEAST_GROWTH_STEPS:
        return None
    end = np.maximum.accumulate(run.end)
    rows = run.store.columns(
        f"""SELECT device, start, bytes, frame, phase, freed FROM allocations
            WHERE {one_of("track", _tracks(run))} AND earlier = 0
              AND start BETWEEN {run.start[0]} AND {end[-1]}
              AND freed - {int((end[_AGE:] - end[:-_AGE]).min())} >= start"""
    )
    born, died = np.searchsorted(end, rows["start"]), np.searchsorted(end, rows["freed"])
    found = []
    for device in np.unique(rows["device"]).tolist():
        here = (rows["device"] == device) & (died > born + _AGE)
        old = _Old(*(rows[key][here] for key in ("start", "bytes", "frame", "phase")), born[here], died[here])
        if rate := _growth_per_step(old, len(end)):
            found.append(_describe(run, device, old, rate, warnings))
    return max(filter(None, found), key=lambda finding: finding.figures["bytes_per_step"], default=None)


def _tracks(run: Run) -> list[int]:
    return [n for n, track in run.store.dimensions.tracks.items() if track.process == run.steps.process]


def _growth_per_step(old: _Old, steps: int) -> int:
    """0 unless the old bytes set new records to the very end, and at an even pace."""
    changes = np.bincount(old.born + _AGE, old.size, steps + 1) - np.bincount(old.died, old.size, steps + 1)
    level = np.cumsum(changes)[_AGE:steps]
    rise = np.diff(np.maximum.accumulate(np.concatenate([[0], level])))
    typical = np.sort(rise)[-thresholds.LEAST_RISES]
    if not typical or level[-1] < thresholds.KEPT_PACE * rise.sum():
        return 0
    # What is made once or twice, such as a lazy buffer, is no growth, however large. And a few bytes in
    # every step, such as a list of losses, must not hide the pattern of what matters.
    record = np.cumsum(np.minimum(rise, typical))
    rises = np.flatnonzero(rise > typical / 100)
    gaps = np.diff(rises)
    pace = np.diff(record[rises]) / gaps
    half = len(pace) // 2
    early, late = float(np.median(pace[:half])), float(np.median(pace[half:]))
    rate = float(record[rises[-1]] - record[rises[half]]) / float(rises[-1] - rises[half])
    goes_on = len(level) - 1 - rises[-1] <= np.quantile(gaps[half:], 0.9)
    is_lasting = 4 * (rises[-1] - rises[0]) >= len(level)
    is_large = rate >= thresholds.GROWTH_PER_STEP_BYTES or record[-1] >= thresholds.GROWTH_IN_ALL_BYTES
    keeps_pace = min(late, rate) >= thresholds.KEPT_PACE * early or _ends_evenly(record)
    return round(rate) if goes_on and is_lasting and is_large and keeps_pace else 0


def _ends_evenly(record: NDArray[Any]) -> bool:
    """The last two quarters grow alike. A leak may be slower than a cache that filled before it showed."""
    quarter = max(len(record) // 4, 2)
    third, fourth = np.diff(record[[-1 - 2 * quarter, -1 - quarter, -1]])
    return bool(third and abs(fourth - third) <= third / 20)


def _describe(run: Run, device: int, old: _Old, rate: int, warnings: list[str]) -> Finding | None:
    store, steps = run.store, len(run.start)
    growing = _growing_frames(old, steps)
    kept = (old.died >= steps) & np.isin(old.frame, list(growing))
    holder = _holder(run, old.start[kept])
    name, limit = fact(holder, "name", str), fact(holder, "limit", int)
    if limit is not None or fact(holder, "is_dataset_cache", bool):
        bound = "each example of the dataset" if limit is None else counted(limit, "item")
        warnings.append(
            f"{name} was still filling, by {format_bytes(rate)} a step. "
            f"It has room for {bound}, so it is no leak."
        )
        return None
    ((live,),) = store.rows(
        f"SELECT sum(bytes) FROM allocations WHERE {one_of('track', _tracks(run))} AND device = {device} "
        f"AND start <= {run.end.max()} AND freed >= {run.end.max()}"
    )
    grown = int(old.size[old.died >= steps].sum())
    made = [Activity(stack_of(store, n).frames, SampleState.OPERATOR, size, 1) for n, size in growing.items()]
    in_graph = 2 * fact(holder, "graph_bytes", int, 0) > fact(holder, "bytes", int, 0)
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
        f"Tensor memory grows by {format_bytes(rate)} a step.",
        evidence,
        _advice(holder, in_graph or (holder is None and bool(from_forward))),
        _keeping_line(run, holder, made)._replace(holder=name),
        {"bytes_per_step": rate},
    )


def _growing_frames(old: _Old, steps: int) -> dict[int, int]:
    """The stacks whose old bytes rose in the later half of the run, and by how much."""
    frames, index = np.unique(old.frame, return_inverse=True)
    middle = (steps + _AGE) // 2
    then, now = ((old.born + _AGE <= step) & (old.died > step) for step in (middle - 1, steps - 1))
    grown = np.bincount(index, old.size * (now.astype(np.int64) - then))
    rising = grown > max(grown.max(), 0) / 100
    return dict(zip(frames[rising].tolist(), grown[rising].astype(np.int64).tolist(), strict=True))


def _holder(run: Run, births: Times) -> dict[str, Any] | None:
    """Of the variables that the probe saw, the one whose tensors are among those that pile up."""
    for note in reversed(list(run.notes("holders"))):
        matching = [
            holder
            for holder in fact(note, "holders", list, [])
            if fact(holder, "name", str)
            and any(
                type(born) is int and abs(born) < 2**63 and born in births
                for born in fact(holder, "born_ns", list, [])
            )
        ]
        if matching:
            most = max(fact(holder, "bytes", int, 0) for holder in matching)
            # Several variables may lead into one long graph. The one that is added to is its holder.
            return max(
                (holder for holder in matching if 2 * fact(holder, "bytes", int, 0) >= most),
                key=lambda holder: (bool(holder.get("lines")), holder.get("limit") is None),
                default=None,
            )
    return None


def _keeping_line(run: Run, holder: dict[str, Any] | None, made: list[Activity]) -> Where:
    """The line that adds to the holder, or failing that the line of the loop that made the tensors."""
    store = run.store
    lines = [
        Where(*line)
        for line in fact(holder, "lines", list, [])
        if isinstance(line, list) and list(map(type, line)) == [str, str, int]
    ]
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
    outside = [place for stack in places for place in reversed(stack) if "forward" not in str(place.function)]
    owner = fact(holder, "function", str)
    return next((place for place in outside if place.function == owner), outside[0] if outside else Where())


def _advice(holder: dict[str, Any] | None, in_graph: bool) -> str:
    name = fact(holder, "name", str)
    if name and in_graph and fact(holder, "is_tensor", bool):
        return (
            f"Cut {name} off from its graph: if it is a running total, add loss.item() to it; if it is a "
            "state that is carried on, .detach() it after each step."
        )
    if name and in_graph:
        return (
            f"Store in {name} the value's .item() or .detach() and not the tensor itself, and run "
            "evaluation under torch.no_grad()."
        )
    if name:
        return (
            f"Keep less in {name}: store numbers (.item()), clear it once it has been used, or bound it with "
            "collections.deque(maxlen=N). A slice keeps its whole tensor alive unless it is cloned."
        )
    kept = "Store .item() or .detach() of a result, and not the tensor with its graph." if in_graph else ""
    return f"Look for a list, dict or running total that keeps what this line makes. {kept}".strip()
