"""Gives every moment of the steady steps to one cause.

The critical path says whose moment it is: a device's, another lane's, or the stepping thread's own.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import device_time
from opscope.analysis.verdict.budget.culprits import users_frames
from opscope.analysis.verdict.budget.entry import Cause, Entry, scaled, time_of
from opscope.analysis.verdict.budget.feeding import Feeding
from opscope.analysis.verdict.budget.lane_time import LaneTime
from opscope.analysis.verdict.budget.operators import Operators, read_operators
from opscope.analysis.verdict.budget.own_time import OwnTime
from opscope.analysis.verdict.budget.pace import Pace, pace_of
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.samples import cover_of
from opscope.analysis.verdict.budget.sleeps import explain_sleep
from opscope.analysis.verdict.budget.waits import Waits, follow_waits
from opscope.formats.kinds import Phase, Sleep


@dataclass(frozen=True)
class Budget:
    run: Run
    feeding: Feeding
    waits: Waits | None
    pace: Pace | None  # None where a gain is simply the time that goes
    peers: list[Run]  # the other ranks
    entries: list[Entry]
    operators: list[Operators]  # of each lane
    idle: float  # nanoseconds that a server waited for requests
    communicating: Intervals  # while no compute hid it
    engine_load: float  # nanoseconds that an engine's own threads need, however quick the rest is
    proofs: dict[Cause, str] = field(default_factory=dict)  # of waste

    @property
    def total(self) -> float:
        return max(time_of(self.entries), 1)

    @property
    def has_clients(self) -> bool:
        """A stray sample of a wait for one makes no server."""
        return self.idle > thresholds.LEAST_ROW * self.total

    def in_line_for(self, work: float) -> float:
        """The part of the wait for a CPU that goes when so much of the thread's work does."""
        awake = [own for own in self.entries if own.needs_a_cpu]
        in_line = time_of(awake, Cause.CPU)
        return in_line * work / max(time_of(awake) - in_line, 1)

    @property
    def operators_per_step(self) -> float:
        return self.count_per_step(lambda operators: operators.is_eager)

    def count_per_step(self, chosen: Callable[[Operators], np.ndarray]) -> float:
        """Of the eager operators that it picks."""
        count = sum(float(own.weight[own.is_eager & chosen(own)].sum()) for own in self.operators)
        return count / self.run.stood_for


def work_out(run: Run, peers: list[Run]) -> Budget:
    """`peers` are the other ranks."""
    feeding, lanes = Feeding(run), _lanes(run)
    waits = follow_waits(run, feeding, peers)
    pace = pace_of(run, waits, [moments for _, moments in lanes])
    own: list[Entry] = []
    elsewhere: list[Entry] = []
    operators, communicating = [], union()
    on_host: dict[OwnTime, tuple[Intervals, dict[Phase | None, Intervals]]] = {}
    for tracks, moments in lanes:
        operators.append(read_operators(run, tracks, run.examined & moments))
        thread, whole = OwnTime(LaneTime(run, tracks, operators[-1], feeding, peers)), moments
        if run.device:
            busy, exposed, moments = device_time.while_busy(run, moments, peers)
            own, communicating = own + busy, communicating | exposed
        if waits:
            # A checkpoint's or an evaluation's own waits are part of it.
            apart = run.steps.interruptions["checkpoint"] | run.steps.interruptions["evaluate"]
            away, entries = waits.elsewhere(tracks, moments - apart - run.during(Phase.COMPILE, tracks))
            elsewhere, moments = elsewhere + entries, moments - away
        entries, rest = thread.apart_from_the_model(moments)
        if run.device and pace:
            entries += device_time.while_idle(run, rest, feeding, pace, whole)
        else:
            on_host[thread] = moments, thread.by_phase(rest)
        own += entries
    for thread, (moments, phases) in on_host.items():
        for phase in phases:
            own += thread.in_phase(phase, {lane: its[phase] for lane, (_, its) in on_host.items()})
        own, communicating = own + thread.lane.preempted(moments), communicating | thread.lane.communicating
    own, elsewhere = (
        [part for entry in entries for part in explain_sleep(run, feeding, waits, entry)]
        for entries in (own, elsewhere)
    )
    found = waits.for_the_whole_run(own, elsewhere) if waits else own
    entries = _with_dispatch_placed([entry for entry in found if entry.cause != Cause.IDLE and entry.time])
    load = run.weighted(run.engine.busy) * len(run.start) / run.stood_for if run.engine.busy else 0
    idle, load = time_of(found, Cause.IDLE), min(load, time_of(entries))
    return Budget(run, feeding, waits, pace, peers, entries, operators, idle, communicating, load)


def _lanes(run: Run) -> list[tuple[list[int], Intervals]]:
    """Threads that take steps one after another, with the moments that they have to account for."""
    if not run.stepping_tracks[1:]:
        return [(run.stepping_tracks, run.moments)]
    return [(tracks, _requests(run, tracks)) for tracks in run.lanes]


def _requests(run: Run, tracks: list[int]) -> Intervals:
    """A server's step is only the model's call. Its request is all the time in the user's code around it."""
    handling = [
        activity
        for activity in run.samples.within(tracks, union([run.start[0]], [run.end.max()]))
        if users_frames(run.store, activity.frames) and activity.sleep != Sleep.CLIENT
    ]
    return (run.cover(np.isin(run.steps.track[run.steps.steady], tracks)) | cover_of(handling)) - run.ours


def _with_dispatch_placed(entries: list[Entry]) -> list[Entry]:
    """Backward has no Python lines, so its dispatch is booked to the forward lines that made it."""
    found = [entry for entry in entries if entry.cause != Cause.DISPATCH]
    for kind in itertools.product((True, False), repeat=2):
        own = [e for e in entries if e.cause == Cause.DISPATCH and (e.in_loop, e.in_optimizer) == kind]
        placed = [entry for entry in own if entry.seen]
        found += scaled(placed, time_of(own) / time_of(placed)) if placed else own
    return found
