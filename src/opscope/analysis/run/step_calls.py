"""Which of a process' marks, optimizer steps, model calls or backward passes end its steps."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.groups import rows_by
from opscope.analysis.run.intervals import Times
from opscope.analysis.run.phases import Phases
from opscope.analysis.run.selection import host_tracks, one_of
from opscope.formats.kinds import LayerCall, Phase
from opscope.reading.tables.store import Store

# An optimizer or model that runs this many times less often than another does not set the pace of the loop.
RARE_RATIO = 10
STEPS_OF_A_STAGE = 16  # so many in a row are a part of the job, and neither warm-up nor preparation

Basis = Literal["marks", "optimizer", "model", "backward"]
_Rows = NDArray[np.intp]


def find_step_calls(store: Store, process: int, phases: Phases) -> tuple[Basis, _Rows, Times] | None:
    """What the steps are found from, the rows of those calls in `phases`, and each step's number."""
    basis: Basis
    if len(rows := _marked(phases)):
        basis, number = "marks", phases.number[rows]
    elif (phases.phase == Phase.OPTIMIZER).any():
        basis, (rows, number) = "optimizer", _optimizer_steps(phases)
    elif len(rows := _model_calls(store, phases)):
        basis = "model"
        rows, number = _without_trial_call(phases, *_model_steps(store, process, phases, rows))
    elif len(rows := np.flatnonzero(phases.phase == Phase.BACKWARD)):
        basis, number = "backward", phases.number[rows]
    else:
        return None
    return basis, rows, number


def _marked(phases: Phases) -> _Rows:
    return np.flatnonzero(phases.phase == Phase.STEP)


def _optimizer_steps(phases: Phases) -> tuple[_Rows, Times]:
    """Optimizers that are used in the same stretch of time share steps; later ones carry the count on."""
    rows = np.flatnonzero(phases.phase == Phase.OPTIMIZER)
    place = np.cumsum(phases.phase == Phase.OPTIMIZER)
    turns = [turn for calls in _grouped(rows, phases.name) for turn in _turns(calls, place)]
    batches = phases.start[phases.phase == Phase.DATA]
    chosen = [
        _pace_setter(phases, _grouped(np.concatenate(stretch), phases.name), batches)
        for stretch in _in_use_together(phases, turns)
    ]
    return _numbered_on(phases, [calls[np.argsort(phases.end[calls], kind="stable")] for calls in chosen])


def _grouped(rows: _Rows, key: Times) -> list[_Rows]:
    return [rows[own] for own in rows_by(key[rows]).values()]


def _turns(calls: _Rows, place: Times) -> list[_Rows]:
    """An optimizer's calls, cut where it rests for another's stage, as training does for a linear probe.

    `place` counts the calls of all optimizers. One that only steps rarely stays whole.
    """
    rests = np.flatnonzero(np.diff(place[calls]) > STEPS_OF_A_STAGE) + 1
    return np.split(calls, rests) if len(calls) >= STEPS_OF_A_STAGE * (len(rests) + 1) else [calls]


def _in_use_together(phases: Phases, subjects: list[_Rows]) -> list[list[_Rows]]:
    """Groups the calls of several optimizers or models into stretches of time that do not overlap."""
    stretches: list[list[_Rows]] = []
    busy_until = 0
    for calls in sorted(subjects, key=lambda calls: int(calls[0])):
        if not stretches or phases.start[calls[0]] >= busy_until:
            stretches.append([])
        stretches[-1].append(calls)
        busy_until = max(busy_until, int(phases.end[calls].max()))
    return stretches


def _pace_setter(phases: Phases, optimizers: list[_Rows], batches: Times) -> _Rows:
    """The optimizer that steps once an iteration, and last in it."""
    most = max(map(len, optimizers))
    counts = [len(calls) for calls in optimizers if len(calls) * RARE_RATIO > most]
    first = min(phases.start[calls[0]] for calls in optimizers)
    last = max(phases.end[calls[-1]] for calls in optimizers)
    fetched = int(np.searchsorted(batches, last) - np.searchsorted(batches, first))
    iterations = min(counts, key=lambda count: abs(count - fetched - 1)) if fetched else min(counts)
    # A run that stops in the middle of an iteration leaves some optimizers one step ahead.
    paced = [calls for calls in optimizers if abs(len(calls) - iterations) <= 1]
    return max(paced, key=lambda calls: int(phases.end[calls[0]]))


def is_call_of_a_model(store: Store, phases: Phases) -> NDArray[np.bool_]:
    """As against one of a module without weights, such as a loss."""
    no_models = [number for number, name in store.dimensions.names.items() if name.category == "module"]
    return np.asarray((phases.phase == Phase.FORWARD) & ~np.isin(phases.name, no_models))


def end_of_preparation(store: Store, process: int, phases: Phases) -> int:
    """When a loop over another model, such as one that extracts features, had ended before training began.

    If training goes on calling a model, its first calls are warm-up, as a policy's first rollout is.
    """
    learning = np.isin(phases.phase, [Phase.BACKWARD, Phase.OPTIMIZER]).argmax()
    calls = np.flatnonzero(is_call_of_a_model(store, phases) & (phases.name > 0))
    # In a run of one step, no model has a later call.
    if STEPS_OF_A_STAGE <= np.searchsorted(calls, learning) < len(calls):
        apart = calls[calls[_last_calls(store, process, phases, calls)] < learning]
        if len(apart) >= STEPS_OF_A_STAGE:
            return int(phases.end[apart].max())
    return int(phases.start[0])


def _model_calls(store: Store, phases: Phases) -> _Rows:
    """The calls of the class of model that took the most time, leaving out losses and modules that prepare
    data. One that is trained comes before those that are not, such as a teacher or an optimizer's helper.
    Other classes count too if they do such work for a stage of their own, before it or after it.
    """
    calls = is_call_of_a_model(store, phases)
    for track in np.unique(phases.track[phases.phase == Phase.DATA]):
        here = phases.track == track
        calls &= ~(here & phases.cover(here & (phases.phase == Phase.DATA)).contains(phases.start))
    if not calls.any():
        return np.flatnonzero(calls)
    numbers, index = np.unique(phases.name, return_inverse=True)
    labels = [store.dimensions.names[n].name.partition("#")[0] if n else "" for n in numbers.tolist()]
    classes = _grouped(np.flatnonzero(calls), np.unique(labels, return_inverse=True)[1][index])
    if not classes[1:]:
        return classes[0]
    is_trained = np.isin(labels, list(store.derived(trained_models)))[index]
    # Compile time is left out, or a jitted initialiser that is called once could outweigh the loop.
    dur = phases.end - phases.start
    running = dur - phases.cover(phases.phase == Phase.COMPILE).within(phases.start, phases.end) + 1

    def busiest(among: list[_Rows]) -> _Rows:
        ranked = sorted(among, key=lambda rows: -running[rows].sum())
        rare = len(ranked[0]) / RARE_RATIO
        return next((rows for rows in ranked if is_trained[rows[0]] and len(rows) > rare), ranked[0])

    main = busiest(classes)
    stages = [
        busiest(own) for own in _in_use_together(phases, classes) if all(rows is not main for rows in own)
    ]
    alike = [
        rows
        for rows in stages
        if len(rows) >= STEPS_OF_A_STAGE
        and is_trained[rows[0]] == is_trained[main[0]]
        and dur[rows].sum() * RARE_RATIO > dur[main].sum()
    ]
    return np.sort(np.concatenate([main, *alike]))


def trained_models(store: Store) -> set[str]:
    layers = store.rows(
        f"SELECT DISTINCT layer FROM layer_calls WHERE kind = {LayerCall.BACKWARD:d} AND layer != 0 "
        f"AND {store.in_window}"
    )
    return {store.dimensions.layers[layer].model.partition("#")[0] for (layer,) in layers}


def _model_steps(store: Store, process: int, phases: Phases, calls: _Rows) -> tuple[_Rows, Times]:
    """Models of one class that are in use together share steps. One that replaces another carries them on."""
    name = phases.name[calls]
    if (name == name[0]).all():
        return calls, phases.number[calls]
    last_call = _last_calls(store, process, phases, calls)
    handovers = np.flatnonzero(np.maximum.accumulate(last_call) == np.arange(len(calls)))[:-1] + 1
    stretches = []
    for rows in np.split(calls, handovers):
        names, which = np.unique(phases.name[rows], return_inverse=True)
        busiest = names[np.bincount(which, phases.end[rows] - phases.start[rows]).argmax()]
        stretches.append(rows[phases.name[rows] == busiest])
    return _numbered_on(phases, stretches)


def _last_calls(store: Store, process: int, phases: Phases, calls: _Rows) -> _Rows:
    """For each of the calls, the place among them of the last call of the same model."""
    # A freed model's name is used again. Each mark of that name therefore begins another instance.
    named = store.columns(
        f"SELECT name, start FROM marks WHERE {one_of('track', host_tracks(store, process))} ORDER BY start"
    )
    name, last_call = phases.name[calls], np.arange(len(calls))
    for number in np.unique(name):
        own = np.flatnonzero(name == number)
        instance = np.searchsorted(named["start"][named["name"] == number], phases.start[calls[own]], "right")
        last_call[own] = own[np.searchsorted(instance, instance, "right") - 1]
    return last_call


def _without_trial_call(phases: Phases, calls: _Rows, number: Times) -> tuple[_Rows, Times]:
    """Drops a first call that alone has no backward pass. It is start-up, as when it builds the model."""
    owners = np.searchsorted(phases.start[calls], phases.start[phases.phase == Phase.BACKWARD], "right") - 1
    is_trial = (
        len(calls) > 2 and number[0] == 0 and np.array_equal(np.unique(owners), np.arange(1, len(calls)))
    )
    return (calls[1:], number[1:] - 1) if is_trial else (calls, number)


def _numbered_on(phases: Phases, stretches: list[_Rows]) -> tuple[_Rows, Times]:
    """The calls of all stretches, each of which is numbered on from the one before."""
    numbers, following = [], 0
    for calls in stretches:
        numbers.append(phases.number[calls] + max(0, following - int(phases.number[calls[0]])))
        following = int(numbers[-1][-1]) + 1
    return np.concatenate(stretches), np.concatenate(numbers)


def end_after_backward(phases: Phases, start: Times, end: Times) -> Times:
    """A loop that updates its weights by hand has no optimizer, and its step ends with backward."""
    backward = phases.phase == Phase.BACKWARD
    step = np.searchsorted(start, phases.start[backward], "right") - 1
    end = end.copy()
    np.maximum.at(end, step[step >= 0], phases.end[backward][step >= 0])
    return np.maximum.accumulate(end)
