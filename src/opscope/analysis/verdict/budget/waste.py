"""Waste inside the model. Each check needs proof in the recording, and knows no other check."""

from collections import Counter
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from opscope.analysis.graph.operations import numbered
from opscope.analysis.run.intervals import Intervals
from opscope.analysis.run.padding import padding_share, read_padding
from opscope.analysis.run.phases import calls_with, read_detail, read_tokens
from opscope.analysis.run.selection import names_in_role
from opscope.analysis.run.stacks import passes_through
from opscope.analysis.run.step_kinds import sample_of, steps_that_hold
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.culprits import Activity, above_the_model
from opscope.analysis.verdict.budget.entry import Cause, Entry, time_of
from opscope.analysis.verdict.budget.portions import Portion
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.samples import allocating
from opscope.formats.kinds import Phase, SpanKind
from opscope.formats.notes import CaughtError, Error, Gradients, OptimizerMade
from opscope.reading.tables.roles import FileRole, NameRole
from opscope.units import counted

_LOOKUPS = ("aten::embedding", "aten::embedding_bag")
_OF_SLICES, _SUMS = ("aten::select_backward", "aten::slice_backward"), ("aten::add", "aten::add_")


def model_call(budget: Budget, steps: Any = slice(None)) -> list[Activity]:
    """The stacks of the model's calls in those steps, down to the user's line that makes them."""
    run = budget.run
    forward = run.during(Phase.FORWARD) & run.moments & run.cover(steps)
    seen = allocating(run.store, run.stepping_tracks, forward) or run.samples.within(
        run.stepping_tracks, forward
    )
    return [above_the_model(run.store, activity) for activity in seen]


def _portion(
    budget: Budget,
    cause: Cause,
    proof: str,
    arithmetic: float = 0,
    dispatch: float = 0,
    *,
    steps: Any = slice(None),
) -> Portion:
    parts = {Cause.ARITHMETIC: arithmetic, Cause.DISPATCH: dispatch}
    return Portion(cause, lambda entry: parts.get(entry.cause, 0), proof, model_call(budget, steps))


def _arithmetic(budget: Budget) -> np.ndarray:
    """Of each operator of the first lane. On a device, it is the time of the kernels that it launched."""
    operators, work = budget.operators[0], budget.run.device
    if not work:
        return operators.arithmetic
    is_inside = operators.cover().contains(work.launched) & (work.kind == SpanKind.KERNEL) & ~work.is_summed
    owner = np.searchsorted(operators.start, work.launched[is_inside], "right") - 1
    return np.bincount(owner, (work.end - work.start)[is_inside], len(operators.start))


def _of_operators(budget: Budget, cause: Cause, proof: str, waste: np.ndarray) -> Portion:
    """`waste` says how much of each operator of the first lane is."""
    own = budget.operators[0]
    parts = (
        float((times * waste) @ own.weight / max(times @ own.weight, 1))
        for times in (_arithmetic(budget), own.dispatch)
    )
    return _portion(budget, cause, proof, *parts, steps=_steps_with(budget, waste > 0))


def _steps_with(budget: Budget, chosen: np.ndarray) -> np.ndarray:
    """Those with such an operator. Another stage of the run may call another model, from another line."""
    return np.asarray(budget.run.per_step(budget.operators[0].cover(chosen)) > 0)


def _shaped_arithmetic(budget: Budget) -> np.ndarray:
    """Of each operator of the first lane. Only some steps have shapes, so those stand for the others."""
    run, operators = budget.run, budget.operators[0]
    is_shaped = operators.detail > 0
    has_shapes = steps_that_hold(run.steps, operators.start[is_shaped])
    weights = sample_of(run.store, run.steps, has_shapes).weights
    return np.asarray(_arithmetic(budget) * is_shaped * weights.at(operators.start))


def _share_in_all_steps(budget: Budget, waste: np.ndarray) -> float:
    """Of the arithmetic. The few steps with shapes say how much of each layer's operator is waste, and all
    the examined ones how long it takes.
    """
    operators, shaped = budget.operators[0], _shaped_arithmetic(budget)
    kind = numbered(operators.name, operators.layer)
    parts = np.bincount(kind, shaped * waste) / np.maximum(np.bincount(kind, shaped), 1)
    times = _arithmetic(budget) * operators.weight
    return float(times @ parts[kind] / max(times.sum(), 1))


def _anomaly_mode(budget: Budget) -> Portion | None:
    """It checks every gradient for NaN, and keeps a traceback of every forward operator."""
    run, operators = budget.run, budget.operators[0]
    names = {name.name: number for number, name in run.store.dimensions.names.items()}
    in_backward = run.during(Phase.BACKWARD).contains(operators.start)
    checks = in_backward & (operators.name == names.get("aten::_is_any_true", -1))
    if not checks.any() or 20 * (checks @ operators.weight) < in_backward @ operators.weight:
        return None
    of_checks = np.isin(
        operators.name, [names.get(f"aten::{name}", -1) for name in ("isnan", "_is_any_true", "item")]
    )
    count = round(operators.weight[checks].sum() / run.stood_for)
    proof = f"Backward checks {counted(count, 'gradient')} a step for NaN."
    found = _of_operators(budget, Cause.ANOMALY, proof, of_checks & in_backward)

    def part_of(entry: Entry) -> float:
        keeps_traceback = entry.seen and passes_through(run.store, entry.seen.frames, FileRole.TRACEBACK)
        return 1 if keeps_traceback else found.part_of(entry)

    return found._replace(part_of=part_of)


def _unused_gradients(budget: Budget) -> Portion | None:
    run, operators = budget.run, budget.operators[0]
    stages = [list(own) for _, own in groupby(run.process.read(Gradients), lambda note: note.since_ns)]
    stage = np.searchsorted([notes[0].since_ns for notes in stages], operators.start, "right") - 1
    waste, layers = np.zeros(len(stage)), set()
    for number, notes in enumerate(stages):
        # Weights whose version has risen are updated, though by hand.
        seen = Counter(own for note in notes for own in note.unused)
        if unused := {own[:2] for own in notes[-1].unused if seen[own] >= min(len(notes), 2)}:
            waste += _needless_backward(budget, stage == number, unused, set(notes[-1].trained))
            layers |= unused
    if not layers:
        return None
    example = ".".join(filter(None, min(layers)))
    proof = f"No optimizer has the weights of {counted(len(layers), 'layer')}, such as {example}."
    return _of_operators(budget, Cause.UNUSED_GRADIENTS, proof, waste)


def _needless_backward(
    budget: Budget, rows: np.ndarray, unused: set[tuple[str, str]], trained: set[tuple[str, str]]
) -> np.ndarray:
    """The part of each of those operators that goes if the unused layers are frozen."""
    run, operators = budget.run, budget.operators[0]
    layers = run.store.dimensions.layers
    in_backward = run.during(Phase.BACKWARD).contains(operators.start)
    # Before the first trained layer, backward need not run at all. After it, half goes to the layer's input.
    passes_on = set(run.phases.name[calls_with(run.store, run.phases, "input_wants_gradient", True)].tolist())
    needed = {run.store.dimensions.names[name].name.partition(".")[0] for name in passes_on}
    waste = np.zeros(len(layers) + 1)
    for number in dict.fromkeys(operators.layer[rows & ~in_backward & (operators.layer > 0)].tolist()):
        key = layers[number].model, layers[number].name
        needed |= {key[0]} if key in trained else set()
        is_idle = key[0] not in needed and any(model == key[0] for model, _ in unused)
        waste[number] = 1 if is_idle else (key in unused) / 2
    return np.asarray(waste[operators.layer] * (rows & in_backward))


def _dense_tables(budget: Budget) -> Portion | None:
    """A step looks up a few rows of an embedding, and then fills and updates all of them."""
    run, operators = budget.run, budget.operators[0]
    names = run.store.dimensions.names
    lookups = np.isin(operators.name, [n for n, own in names.items() if own.name in _LOOKUPS])
    dims = {n: _listed(read_detail(run.store, n).get("dims")) for n in np.unique(operators.detail).tolist()}
    in_backward = run.during(Phase.BACKWARD).contains(operators.start)
    waste, proof = np.zeros(len(lookups), np.bool_), ""
    for detail, layer in set(
        zip(operators.detail[lookups].tolist(), operators.layer[lookups].tolist(), strict=True)
    ):
        table, rows = [_listed(own) for own in (*dims[detail], 0, 0)][:2]
        if (
            len(table) == 2
            and all(type(size) is int for size in (*table, *rows))
            and table[0] > thresholds.SPARSE * prod(rows)
        ):
            waste |= (
                np.isin(operators.detail, [n for n, own in dims.items() if own[:1] == [table]]) & ~lookups
            )
            waste |= in_backward & (operators.layer == layer) & bool(layer)
            proof = f"A lookup uses at most {prod(rows):,} of a table's {table[0]:,} rows."
    if not (proof and run.trains):
        return None
    return _portion(budget, Cause.DENSE_TABLE, proof, _share_in_all_steps(budget, waste))


def _sliced_gradients(budget: Budget) -> Portion | None:
    """The gradient of `x[t]` is as large as `x`. Backward fills one for each `t`, and adds them up."""
    run, operators = budget.run, budget.operators[0]
    names = run.store.dimensions.names
    fills, adds = (
        np.isin(operators.name, [n for n, own in names.items() if own.name in wanted])
        for wanted in (_OF_SLICES, _SUMS)
    )
    # Only a sum shows that several slices are of one tensor.
    adds &= np.roll(fills, 1)
    if (
        not adds.any()
        or (count := round(operators.weight[adds].sum() / budget.run.stood_for)) < thresholds.SPARSE
    ):
        return None
    proof = f"For each of {count:,} slices a step, backward fills and adds a gradient of the whole tensor."
    return _of_operators(budget, Cause.SLICED_GRADIENTS, proof, adds | np.roll(adds, -1))


def _ignored_targets(budget: Budget) -> Portion | None:
    """The last layer scores every class at every position, and the loss then drops most of the positions."""
    run, operators = budget.run, budget.operators[0]
    details = {number: read_detail(run.store, number) for number in np.unique(operators.detail).tolist()}
    losses = np.flatnonzero(np.isin(operators.detail, [n for n, own in details.items() if _ignored(own)]))
    products = np.flatnonzero(np.isin(operators.name, names_in_role(run.store, NameRole.MATRIX)))
    if not len(losses) or not len(products):
        return None
    sizes = {
        number: [_size(own) for own in _listed(detail.get("dims"))] for number, detail in details.items()
    }
    # Padding is ignored too, but it has its own finding.
    padding = padding_share(read_padding(run.store, run.steps.process)) or 0
    waste = np.zeros(len(operators.start))
    following = np.append(operators.start[losses[1:]], 2**62)
    for loss, until in zip(losses.tolist(), following.tolist(), strict=True):
        detail = int(operators.detail[loss])
        scores, targets = sizes[detail][:2]
        last = products[max(int(np.searchsorted(products, loss)) - 1, 0)]
        rows = np.arange(last, np.searchsorted(operators.start, until))
        rows = rows[np.isin(operators.layer[rows], operators.layer[[last, loss]])]
        # The last product has a weight for each class. The other calls read the scores or their gradient.
        weights = _listed(details[int(operators.detail[last])].get("dims"))
        if any(scores // max(targets, 1) in _listed(own) for own in weights):
            reads_scores = np.array(
                [scores in sizes[own] for own in operators.detail[rows].tolist()], np.bool_
            )
            is_update = run.during(Phase.OPTIMIZER).contains(operators.start[rows])
            waste[rows[(reads_scores & ~is_update) | (rows == last)]] = max(
                _ignored(details[detail]) - padding, 0
            )
    if not waste.any():
        return None
    share = np.mean([_ignored(details[own]) for own in operators.detail[losses].tolist()])
    proof = f"{share:.0%} of the targets are the loss's ignore_index."
    shaped = _shaped_arithmetic(budget)
    return _portion(budget, Cause.IGNORED_TARGETS, proof, float(shaped @ waste) / max(shaped.sum(), 1))


def _ignored(detail: dict[str, Any]) -> float:
    percent = detail.get("ignored_percent")
    return percent / 100 if type(percent) is int and len(_listed(detail.get("dims"))) > 1 else 0


def _size(shape: object) -> int:
    return prod(own if type(own) is int else 0 for own in _listed(shape))


def _recomputed_weights(budget: Budget) -> Portion | None:
    """A parametrization is a function of weights alone, and inference does not change those."""
    run, layers = budget.run, budget.run.store.dimensions.layers
    lists = [number for number, own in layers.items() if own.type == "ParametrizationList"]
    if run.trains or not lists:
        return None
    inside = set(lists)
    for number, own in layers.items():  # a caller comes before the layers that it calls
        inside |= {number} if own.parent in inside else set()
    waste = np.isin(budget.operators[0].layer, list(inside))
    names = sorted({layers[number].name for number in lists})
    proof = f"Inference runs {counted(len(names), 'parametrization')}, such as {names[0]}."
    return _of_operators(budget, Cause.RECOMPUTED_WEIGHTS, proof, waste) if waste.any() else None


def _repeated_prefix(budget: Budget) -> Portion | None:
    run, phases = budget.run, budget.run.phases
    calls = (phases.phase == Phase.FORWARD) & (phases.detail > 0) & run.moments.contains(phases.start)
    if run.trains or calls.sum() < 8:
        return None
    fed = read_tokens(run.store, phases.detail[calls]).fed
    if 2 * (np.diff(fed) == 1).sum() < len(fed):
        return None
    dur, is_short = (phases.end - phases.start)[calls], fed <= np.median(fed)
    lengths = np.unique(fed[is_short])
    if lengths[-1] >= 2 * lengths[0]:
        # The line through the shorter calls' times gives that of a call with one token.
        slope, base = np.polyfit(lengths, [np.median(dur[fed == length]) for length in lengths], 1)
        share = 1 - np.clip((base + slope) / dur.mean(), 0, 1)
        repeated = share * int(dur.sum()) / run.moments.total * budget.total
        repeated /= max(time_of(budget.entries, Cause.ARITHMETIC), 1)
    else:
        # After a long prompt, that line would be noise. Arithmetic on so many tokens follows their number.
        repeated = fed[:-1][np.diff(fed) == 1].sum() / fed.sum()
    proof = f"Each call gets one token more than the last, up to {int(fed.max()):,}."
    return _portion(budget, Cause.REPEATED_PREFIX, proof, repeated)


def _float64(budget: Budget) -> Portion | None:
    """It moves twice the bytes, and a vector register holds half as many."""
    operators, store = budget.operators[0], budget.run.store
    numbers = np.unique(operators.detail).tolist()
    wide = [number for number in numbers if _is_wide(read_detail(store, number))]
    if not wide:
        return None
    shaped = _shaped_arithmetic(budget)
    is_wide = np.isin(operators.detail, wide)
    share = shaped[is_wide].sum() / max(shaped.sum(), 1)
    proof = f"{share:.0%} of the arithmetic is on float64 tensors."
    return _portion(budget, Cause.FLOAT64, proof, share / 2, steps=_steps_with(budget, is_wide))


def _listed(value: object) -> list[Any]:
    """A detail may come from another tool's trace, and so hold anything."""
    return value if isinstance(value, list) else []


def _is_wide(detail: dict[str, object]) -> bool:
    """A Python number is passed as a float64 without axes, which widens nothing."""
    inputs = zip(_listed(detail.get("dims")), _listed(detail.get("types")), strict=False)
    return any(shape and kind in ("float64", "double") for shape, kind in inputs)


def unused_graphs(run: Run) -> tuple[Intervals, int]:
    """The calls that built a graph which no backward pass used, and their number."""
    builds = calls_with(run.store, run.phases, "builds_graph", True)
    if run.trains:
        builds &= run.steps.interruptions["evaluate"].contains(run.phases.start)
    process = run.process
    if builds.any() and (
        process.latest(Error) or process.latest(CaughtError) or process.info.get("ended") is False
    ):
        # The run stopped short, so a backward pass may have been about to use the newest graphs.
        is_first_step = not run.trains and process.latest(OptimizerMade)
        builds &= (run.phases.start < run.phases.start[run.phases.phase == Phase.FORWARD].max()) & (
            not is_first_step
        )
    return run.phases.cover(builds), int(builds.sum())


def _unused_graph(budget: Budget) -> Portion | None:
    if not (count := unused_graphs(budget.run)[1]):
        return None
    proof = f"{counted(count, 'call')} of the model had gradients on."
    return _portion(
        budget, Cause.UNUSED_GRAPH, proof, dispatch=thresholds.GRAPH_COST * (not budget.run.trains)
    )


WASTE_CHECKS = {
    "anomaly detection": _anomaly_mode,
    "unused gradients": _unused_gradients,
    "dense tables": _dense_tables,
    "gradients of slices": _sliced_gradients,
    "ignored targets": _ignored_targets,
    "recomputed weights": _recomputed_weights,
    "a repeated prefix": _repeated_prefix,
    "float64": _float64,
    "unused graphs": _unused_graph,
}
