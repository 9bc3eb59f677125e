"""`--what-if`: the share of the steady time that goes if some functions, layers or ranks were quicker."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from opscope.analysis.graph.building import shift_to
from opscope.analysis.graph.replay import Shares
from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause, Entry, time_of
from opscope.analysis.verdict.budget.pace import Pace
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.targets import Target
from opscope.formats.kinds import Sleep, Wait
from opscope.reading.tables.dimensions import Frame

_Targets = list[tuple[Target, float]]  # each with the part of its time that goes


def what_if(budget: Budget, speedups: Mapping[str, float]) -> float:
    run = budget.run
    targets = [(Target(run.store, name), 1 - 1 / speedup) for name, speedup in speedups.items()]
    if budget.pace and run.device:
        return _replayed(budget, budget.pace, targets)
    is_for_the_engine = run.engine.busy and any(target.calls(run.threads) for target, _ in targets)
    if budget.pace and not is_for_the_engine:
        return min(_replayed(budget, budget.pace, targets), 1 - budget.engine_load / budget.total)
    return _on_one_lane(budget, targets)


def _cut_of(frames: Sequence[Frame], targets: _Targets) -> float:
    return 1 - math.prod(1 - part for target, part in targets if target.holds(frames))


def _cut_of_rank(rank: int | None, targets: _Targets) -> float:
    return 1 - math.prod(1 - part for target, part in targets if rank is not None and target.rank == rank)


def _saved(entries: list[Entry], targets: _Targets) -> float:
    """A function counts with what it waits for."""
    return sum(
        entry.time
        * _cut_of([frame for own in (entry.seen, entry.waiting) if own for frame in own.frames], targets)
        for entry in entries
        if entry.cause != Cause.RANK
    )


def _replayed(budget: Budget, pace: Pace, targets: _Targets) -> float:
    store, ops, points = budget.run.store, pace.graph.ops, pace.contents.points

    def of_frames(numbers: np.ndarray) -> Shares:
        frames, index = np.unique(numbers, return_inverse=True)
        return np.array([_cut_of(stack_of(store, own).frames, targets) for own in frames.tolist()], float)[
            index
        ]

    # A wait for the GIL shrinks with its holders' work. The loop's may be for a thread that is in no graph.
    values = pace.contents.of_holders(of_frames(points.frame))
    if holding := [entry for entry in budget.entries if entry.cause == Cause.GIL]:
        is_held_up = (points.sleep == Sleep.INTERPRETER) & np.isin(points.track, budget.run.stepping_tracks)
        values[is_held_up] = _saved(holding, targets) / time_of(holding)
    cut = pace.cut_of_samples(values)
    of_spans = _cut_on_devices(pace, targets) if budget.run.device else _cut_of_spans(budget, pace, targets)
    cut = np.minimum(cut + of_spans, 1)
    of_ranks = np.array([0, *(_cut_of_rank(own.rank, targets) for own in store.dimensions.processes)])
    cut = 1 - (1 - cut) * (1 - of_ranks[pace.contents.process])
    # A function counts with what it waits for, unless that is made quicker in its own right.
    of_waits = of_frames(ops.frame) * (ops.source >= 0) * (ops.kind != Wait.PUT)
    return pace.replay.gain(cut, of_waits * (cut[ops.source] == 0))


def _cut_of_spans(budget: Budget, pace: Pace, targets: _Targets) -> Shares:
    """Operators and layers are known in detailed steps, whose segments stand for the others of their kind."""
    run, graph = budget.run, pace.graph
    shift = shift_to(run.store, run.steps)[graph.ops.track]
    since, until = graph.since - shift, graph.ops.start - shift
    weight, gone = graph.work.astype(np.float64) * ~graph.is_suspended, np.zeros(len(since))
    for own in (run, *budget.peers):
        rows = pace.contents.process == own.steps.process
        known = run.examined if own is run else own.steps.cover(own.steps.detailed)
        weight[rows] *= known.contains((since + until)[rows] // 2)
        weight[rows] *= run.sample.weights.at(since[rows]) if own is run else 1
    for track in {track for target, _ in targets for track in target.tracks()} & set(
        graph.ops.track.tolist()
    ):
        rows, done = graph.ops.track == track, union()
        for target, part in sorted(targets, key=lambda pair: -pair[1]):
            moments = target.unsampled([track]) - done
            done |= moments
            gone[rows] += part * moments.within(since[rows], until[rows])
    return pace.contents.mean_of(np.arange(len(gone)), gone / np.maximum(graph.work, 1), weight)


def _on_one_lane(budget: Budget, targets: _Targets) -> float:
    """With nothing else that could become the limit, the gain is the time that goes."""
    run, entries = budget.run, budget.entries
    saved = _saved(entries, targets)
    working = [entry for entry in entries if entry.needs_a_cpu and entry.cause != Cause.CPU]
    saved += budget.in_line_for(_saved(working, targets))
    # Spans are known in the examined steps only, where they stand for the model's part of their kind.
    examined, known = run.examined & run.moments, 1 - run.sample.unknown_share
    of_the_rest = time_of(entries, Cause.INPUT, Cause.GC, Cause.COMPILING, Cause.EVALUATION, Cause.CHECKPOINT)
    of_engine, done = 0.0, union()
    for target, part in sorted(targets, key=lambda pair: -pair[1]):
        # What lies inside the functions of the same name or wildcard has been saved above.
        moments = (target.calls(run.threads) & examined) - target.in_functions(run.threads) - done
        done |= moments
        share = part * run.weighted(moments) / max(run.weighted(examined), 1) * known
        if run.engine.busy:
            of_engine += part * run.weighted(moments) / max(run.weighted(run.engine.busy & examined), 1)
        else:
            is_model = target.layers and not target.spans(run.threads)
            saved += min(share * budget.total, budget.total - of_the_rest if is_model else budget.total)
    lighter = budget.engine_load * min(of_engine, 1)
    saved += min(time_of(entries, Cause.ARITHMETIC), lighter)
    if not time_of(entries, Cause.RANK):  # else this rank is not the one that is waited for
        working_time = budget.total - saved - time_of(entries, Cause.COMMUNICATION, Cause.BUBBLE)
        saved += _cut_of_rank(run.process.rank, targets) * working_time
    return min(saved, budget.total - budget.engine_load + lighter) / budget.total


def _cut_on_devices(pace: Pace, targets: _Targets) -> Shares:
    """An operator or a layer speeds up its kernels and their launches, and a function only the host."""
    kept = np.ones(len(pace.on_path))
    for target, part in targets:

        def of_kernels(run: Run, target: Target = target) -> np.ndarray:
            assert run.device
            launches = target.calls(run.threads).contains(run.device.launched)
            return np.isin(run.device.name, target.names) | launches

        def of_host(run: Run, target: Target = target) -> Intervals:
            return target.unsampled(pace.launching_threads(run))

        kept *= 1 - part * (pace.cut_of_kernels(of_kernels) + pace.cut_of_hosts(of_host))
    return 1 - kept
