"""The phases of one process, and the stages that interrupt its training."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.selection import one_of
from opscope.formats.kinds import Phase
from opscope.reading.tables.store import Store

_MOST_KEPT = 1_000_000  # rows in memory


class Phases(NamedTuple):
    """The rows of `phases` on the host threads of one process, ordered by start."""

    track: Times
    start: Times
    end: Times
    phase: Times
    name: Times
    number: Times
    detail: Times

    def cover(self, rows: NDArray[Any]) -> Intervals:
        return union(self.start[rows], self.end[rows])


def read_phases(store: Store, process: int) -> Phases:
    if store.row_counts["phases"] > _MOST_KEPT:
        return _read(store, one_of("process", [process]))[1]
    processes, phases = store.derived(_read_all)
    own = slice(*np.searchsorted(processes, [process, process + 1]))
    return Phases(*(column[own].copy() for column in phases))


def _read_all(store: Store) -> tuple[Times, Phases]:
    """Reads all processes at once, since a query for each of a thousand ranks would take seconds."""
    return _read(store, "true")


def _read(store: Store, condition: str) -> tuple[Times, Phases]:
    found = store.columns(
        'SELECT process, track, start, start + dur AS "end", phase, name, number, detail FROM phases '
        f"JOIN tracks ON track = id WHERE {condition} AND {store.in_window} AND NOT on_device "
        "ORDER BY process, start, dur DESC"
    )
    found = {name: values.astype(np.int64) for name, values in found.items()}
    return found.pop("process"), Phases(**found)


def read_detail(store: Store, number: int) -> dict[str, Any]:
    return store.dimensions.details[number].read() if number else {}


class Tokens(NamedTuple):
    """For each call of a model, the axes of its two-dimensional integer inputs. All 0 if it has none."""

    batch: Times
    fed: Times  # the shortest, which is what the model works through
    seen: Times  # the longest, such as a mask that covers the cache too


def read_tokens(store: Store, details: Times) -> Tokens:
    numbers, index = np.unique(details, return_inverse=True)
    axes = np.zeros((len(numbers), 3), np.int64)
    for at, number in enumerate(numbers.tolist()):
        detail = read_detail(store, number)
        shapes = [
            shape
            for shape, kind in zip(detail.get("dims", ()), detail.get("types", ()), strict=False)
            if len(shape) == 2 and kind in ("int64", "int32")
        ]
        if shapes:
            axes[at] = shapes[0][0], min(shape[1] for shape in shapes), max(shape[1] for shape in shapes)
    return Tokens(*axes[index].T)


def has_one_example(store: Store, details: Times) -> NDArray[np.bool_]:
    """For each call of a model, whether the first axis is 1 in all its inputs that have several."""
    numbers, index = np.unique(details, return_inverse=True)
    batches = (
        {shape[0] for shape in read_detail(store, number).get("dims", ()) if len(shape) > 1}
        for number in numbers.tolist()
    )
    return np.array([own == {1} for own in batches], np.bool_)[index]


def calls_with(store: Store, phases: Phases, key: str, value: bool) -> NDArray[np.bool_]:
    """The rows whose detail has that value for `key`. A row without the key matches neither value."""
    return _saying(store, phases.detail, key, value)


def _saying(store: Store, details: Times, key: str, value: bool) -> NDArray[np.bool_]:
    known = store.derived(_sayings_so_far)
    if (key, value) not in known:
        listed, quoted = store.dimensions.details, f'"{key}"'
        known[key, value] = np.array(
            [False, *(quoted in own.json and own.read().get(key) is value for own in listed)]
        )
    return known[key, value][details]


def _sayings_so_far(store: Store) -> dict[tuple[str, bool], NDArray[np.bool_]]:
    return {}


def evaluating_calls(
    store: Store, names: Times, details: Times, is_rare: Callable[[NDArray[np.bool_]], bool]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The calls in which a model that is being trained learns nothing, and those in which it learns.

    A teacher is never trained. A GAN's generator is called without gradients in every step, so calls that
    stay in training mode count only if `is_rare` says so of them.
    """
    in_training_mode = _saying(store, details, "training", True)
    has_no_graph = _saying(store, details, "builds_graph", False)
    learns = in_training_mode & ~has_no_graph
    trained = np.isin(names, names[learns])
    unswitched = trained & in_training_mode & has_no_graph
    evaluates = trained & _saying(store, details, "training", False)
    return evaluates | unswitched if is_rare(unswitched) else evaluates, learns


def generating_in_training(store: Store, phases: Phases) -> NDArray[np.bool_]:
    """The calls that generate text to learn from, as in reinforcement learning: each prompt and its tokens.

    Generation in evaluation mode that only some steps have is evaluation.
    """
    found = np.zeros(len(phases.phase), np.bool_)
    updates = np.cumsum(phases.phase == Phase.OPTIMIZER)
    if not updates[-1:].any():
        return found
    rows = np.flatnonzero((phases.phase == Phase.FORWARD) & calls_with(store, phases, "builds_graph", False))
    batch, fed, _ = read_tokens(store, phases.detail[rows])
    follows = (batch[1:] > 0) & (np.diff(batch) == 0) & (np.diff(updates[rows]) == 0)
    follows &= (np.diff(phases.name[rows]) == 0) & ((fed[1:] == 1) | (np.diff(fed) == 1))
    follows &= np.append(False, follows[:-1]) | np.append(follows[1:], False)  # one may be chance
    found[rows[1:][follows]] = found[rows[:-1][follows]] = True
    in_evaluation_mode = found & calls_with(store, phases, "training", False)
    is_routine = 2 * len(np.unique(updates[in_evaluation_mode])) > updates[-1]
    return found if is_routine else found & ~in_evaluation_mode


def interruptions(store: Store, phases: Phases) -> dict[str, Intervals]:
    """The time of the stages `checkpoint` and `evaluate`. A save on another thread interrupts nothing."""
    working = np.unique(phases.track[np.isin(phases.phase, [Phase.FORWARD, Phase.OPTIMIZER, Phase.STEP])])
    saving = phases.cover((phases.phase == Phase.CHECKPOINT) & np.isin(phases.track, working))
    return {"checkpoint": saving, "evaluate": _evaluation(store, phases) - saving}


def _evaluation(store: Store, phases: Phases) -> Intervals:
    updates = np.isin(phases.phase, [Phase.BACKWARD, Phase.OPTIMIZER])
    if not updates.any() or not phases.detail.any():
        return union()
    passes = np.cumsum(phases.phase == Phase.BACKWARD)
    evaluates, learns = evaluating_calls(
        store, phases.name, phases.detail, lambda calls: 4 * len(np.unique(passes[calls])) <= passes[-1]
    )
    evaluates &= ~generating_in_training(store, phases)
    stretch = np.cumsum(updates | learns)
    # A backward pass with no learning call before it goes through these, as when an input is optimized.
    edges = np.flatnonzero(updates | learns)
    is_differentiated = np.append(phases.phase[edges] == Phase.BACKWARD, False) & ~np.append(
        False, learns[edges]
    )
    evaluates &= ~(is_differentiated[stretch] & calls_with(store, phases, "builds_graph", True))
    if not evaluates.any():
        return union()
    # A run reaches from the first batch that is fetched after an update to its last call.
    runs, last = np.unique(stretch[evaluates][::-1], return_index=True)
    opening = (evaluates | (phases.phase == Phase.DATA)) & np.isin(stretch, runs)
    first = np.unique(stretch[opening], return_index=True)[1]
    return union(phases.start[opening][first], phases.end[evaluates][::-1][last])
