"""The loop waits for its batches."""

import re

import numpy as np

from opscope.analysis.findings import culprits, thresholds
from opscope.analysis.findings.culprits import Activity, Culprit, function_of
from opscope.analysis.findings.finding import Finding
from opscope.analysis.findings.plain_input import find_plain_input
from opscope.analysis.findings.run import Run
from opscope.analysis.intervals import Intervals, Times
from opscope.analysis.selection import host_tracks, one_of, with_helpers
from opscope.kinds import Origin, Phase, SampleState
from opscope.units import format_share

_HANDS_OVER = re.compile(r"/(queues?|threading|selectors|connection|synchronize|pool|_base|popen_\w+)\.py$")
_LOADER = "torch/utils/data/"


def find(run: Run) -> Finding | None:
    # While the device still has work, waiting costs nothing.
    waiting = run.during(Phase.DATA) - run.during(Phase.GC, Phase.COMPILE) - run.device_busy
    by_loader = run.per_step(waiting)
    by_hand, making = find_plain_input(run)
    share = _share_without_tracing(run, by_loader + by_hand, waiting)
    if share < thresholds.INPUT_SHARE:
        return None
    has_loader = bool(by_loader.sum() >= by_hand.sum())
    own = culprits.sampled(run.store, run.stepping_tracks, waiting) if has_loader else making
    evidence = f"{'Waiting for' if has_loader else 'Making'} a batch takes {run.in_words(share)}."
    cause = f"The loop spends {format_share(share)} of each step on its input."
    if has_loader and 2 * _restarts(run).total > waiting.total:
        evidence += " Most of that is the start of an epoch, when the DataLoader's workers are made anew."
        advice = "Pass persistent_workers=True to the DataLoader, or make epochs longer."
        return Finding("input-bound", share, cause, evidence, advice, culprits.place(run.store, own))
    elsewhere = _producers(run) if 2 * culprits.total(_blocked(run, own)) > culprits.total(own) else []
    culprit = _blame(run, elsewhere or own, has_loader)
    if culprit is None:
        advice = "Raise the DataLoader's num_workers. `opscope run` would also name the slow function."
        return Finding("input-bound", share, cause, evidence, advice)
    name, state = culprit.where.function, "asleep or in I/O" if culprit.waiting > 0.5 else "computing"
    whose = "the workers' busy time" if elsewhere else "that, in the main process"
    evidence += f" {name} has {format_share(culprit.share)} of {whose}, mostly {state}."
    where = culprit.where
    if not elsewhere and culprits.blame(run.store, own) and _is_librarys(run, culprit):
        where = culprits.place(run.store, own)
    return Finding(
        "input-bound", share, cause, evidence, _advice(culprit, bool(elsewhere), has_loader), where
    )


def _share_without_tracing(run: Run, lost: Times, waiting: Intervals) -> float:
    """--python slows Python code and hardly the operators, which would make any loader look slow."""
    share = run.share(lost)
    if (
        share < thresholds.INPUT_SHARE
        or not run.store.row_counts["calls"]
        or "options" not in run.process.info
    ):
        return share
    low, high = run.steps.steady_window
    buckets = run.store.columns(
        f"SELECT min(start) AS start, count(*) AS calls FROM calls WHERE {one_of('track', run.stepping_tracks)} "
        f"AND start BETWEEN {low} AND {high} GROUP BY start // {max((high - low) // 500_000, 10_000)}"
    )
    in_model = run.during(Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER) - waiting
    cost = buckets["calls"] * thresholds.TRACED_CALL_NS / run.moments.total
    of_input = min(float(cost[~in_model.contains(buckets["start"])].sum()), share)
    return (share - of_input) / max(1 - of_input, 1e-9)


def _restarts(run: Run) -> Intervals:
    names = [n for n, name in run.store.dimensions.names.items() if name.name == "DataLoader start"]
    return run.phases.cover(np.isin(run.phases.name, names)) & run.moments


def _blocked(run: Run, activities: list[Activity]) -> list[Activity]:
    """Those that wait on a queue or a lock, for what another thread or process does."""
    return [
        activity
        for activity in activities
        if activity.state == SampleState.WAITING
        and _HANDS_OVER.search(function_of(run.store, activity.frames[-1]).file)
    ]


def _producers(run: Run) -> list[Activity]:
    """What the process's other threads and its workers were busy with."""
    helpers = with_helpers(run.store, run.steps.process)
    tracks = {track for helper in helpers for track in host_tracks(run.store, helper)}
    seen = culprits.sampled(run.store, tracks - set(run.stepping_tracks), run.moments)
    blocked = set(_blocked(run, seen))
    return [
        activity
        for activity in seen
        if activity not in blocked
        and (
            activity.state != SampleState.WAITING
            or culprits.users_frames(run.store, activity.frames)
            or any(
                function_of(run.store, frame).file.endswith("_utils/fetch.py") for frame in activity.frames
            )
        )
    ]


def _blame(run: Run, activities: list[Activity], has_loader: bool) -> Culprit | None:
    """The user's function if it has the time, and otherwise the library's, such as a transform."""
    if has_loader:
        activities = [_inside_loader(run, activity) for activity in activities]
    culprit = culprits.blame(run.store, activities)
    if culprit and culprit.share >= 0.3:
        return culprit
    return culprits.blame(run.store, activities, Origin.LIBRARY) or culprit


def _inside_loader(run: Run, activity: Activity) -> Activity:
    """Without the training loop above the loader, which is on every stack."""
    inside = (_LOADER in function_of(run.store, frame).file for frame in activity.frames)
    first = next((depth for depth, is_inside in enumerate(inside) if is_inside), 0)
    return activity._replace(frames=activity.frames[first:])


def _is_librarys(run: Run, culprit: Culprit) -> bool:
    functions = run.store.dimensions.functions
    return any(f.file == culprit.where.file and f.origin != Origin.USER for f in functions)


def _advice(culprit: Culprit, in_workers: bool, has_loader: bool) -> str:
    name = culprit.where.function
    if in_workers:
        spread = "raise the DataLoader's num_workers" if has_loader else "start more producers"
    elif has_loader:
        spread = "give the DataLoader num_workers=2 or more"
    else:
        spread = "move it into a Dataset behind a DataLoader with workers"
    if culprit.waiting > 0.5:
        return f"{name} waits, and waits can overlap: {spread}. Or keep what it reads in memory."
    return (
        f"Make {name} cheaper: use tensor operations on whole batches in place of Python loops, or compute it "
        f"once ahead of training. If CPUs are free, {spread}."
    )
