"""Where each training or inference step begins and ends, and which steps are the steady state."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.kernels import read_launched
from opscope.analysis.run.medians import weighted_median
from opscope.analysis.run.phases import Phases, interruptions, read_phases
from opscope.analysis.run.preemptions import find_preemptions
from opscope.analysis.run.selection import (
    Selection,
    Window,
    all_tracks,
    host_tracks,
    names_of_kind,
    one_of,
    with_helpers,
)
from opscope.analysis.run.step_calls import (
    STEPS_OF_A_STAGE,
    Basis,
    end_after_backward,
    end_of_preparation,
    find_step_calls,
    trained_models,
)
from opscope.analysis.run.switches import detailed_windows, recording_began, switches
from opscope.formats.kinds import Phase, SpanKind
from opscope.formats.notes import LightSteps
from opscope.reading.tables.store import ALL_TIME, Store

# After the first step, a leading step is warm-up while it compiles or takes this many times the median of
# the later half of the steps. At most half of the steps are warm-up.
WARM_UP_SLOWDOWN = 1.5
# The cost of detail is measured from the steps on both sides of a switch between detailed and light.
_NEIGHBOURS, _LEAST_NEIGHBOURS, _MOST_EDGES = 40, 3, 200
_STEPS_OF_A_PACE = 400  # several times as many as an engine queues
_SHORTEST_MARKED_DELAY = 50_000
PARTS_OF_RUN = 8
_WORK = [Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER]

NO_STEPS = (
    "No steps were found: this recording has no optimizer step, model call, backward pass or marked step. "
    "Call opscope.step() at the end of each iteration, and leave `steps` in --only. "
    "A trace from torch.profiler gets steps from prof.step(), one from JAX from StepTraceAnnotation, and one "
    "from Nsight Systems from an NVTX range around each iteration."
)

_ENGINES_WITH_QUEUES = {"jax", "mxnet"}
INTERRUPTING = ("checkpoint", "evaluate")

_Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Steps:
    """The steps of one process, as equally long arrays ordered by start. There is at least one."""

    process: int
    basis: Basis  # what they were found from
    name: str  # of that optimizer or model
    number: Times  # the ordinal in the whole run, from 0
    track: Times  # the thread that took the step
    start: Times
    end: Times
    warm_up: int  # how many of the leading steps are not steady
    delay: Times  # the time that opscope's own work added to it
    detailed: NDArray[np.bool_]  # whether its operators and layers are there
    count: int  # of all steps, including those that the capture has no row for
    detailed_count: int  # likewise, of those that are in the totals of operators
    # Evaluation and checkpoints, which are no part of the step that they fall in.
    interruptions: dict[str, Intervals] = field(default_factory=lambda: dict.fromkeys(INTERRUPTING, union()))
    # How much later than the host its device began and ended each step.
    lag: tuple[Times | int, Times | int] = (0, 0)
    left_out: Times | int = 0  # the steps just before it that thinning kept no row for
    preempted: Times | int = 0  # the part of `dur` for which its thread is known to have lost its CPU
    compiling: Times | int = 0
    runs_ahead: bool = False  # its engine works on threads of its own, after the call has returned
    source: Times | int = 0  # the name of the optimizer or model whose call ended it

    def __len__(self) -> int:
        return len(self.number)

    @cached_property
    def dur(self) -> Times:
        began, ended = self.lag
        return np.maximum(self.end + ended - self.start - began - self.delay - self.interrupted, 0)

    @cached_property
    def interrupted(self) -> Times:
        return sum((own.within(self.start, self.end) for own in self.interruptions.values()), 0 * self.start)

    @cached_property
    def true_dur(self) -> Times:
        """`dur` less the cost of detail, where light steps show what that is."""
        without = (self.dur - self.preempted) / (1 + (self.detailed_cost or 0)) + self.preempted
        return np.where(self.detailed, without, self.dur).astype(np.int64)

    @cached_property
    def detailed_cost(self) -> float | None:
        """How much longer a detailed step takes than the light ones beside it, as a share of those."""
        dur, detailed = self.dur[self.steady], self.detailed[self.steady]
        near = np.zeros(len(dur), np.bool_)
        for edge in np.flatnonzero(np.diff(detailed))[:_MOST_EDGES] + 1:
            near[max(edge - _NEIGHBOURS, 0) : edge + _NEIGHBOURS] = True
            if (near & detailed).sum() >= _NEIGHBOURS:  # later windows are short, and start with cold caches
                break
        if min((near & detailed).sum(), (near & ~detailed).sum()) < _LEAST_NEIGHBOURS:
            return None
        if self.runs_ahead:
            return self._cost_to_the_pace()
        # Preemptions are recorded in a run's early light steps only, and both sides must be treated alike.
        if (preempted := np.broadcast_to(self.preempted, len(self))[self.steady])[near & ~detailed].any():
            dur = dur - preempted
        return max(float(np.median(dur[near & detailed]) / max(np.median(dur[near & ~detailed]), 1)) - 1, 0)

    def _cost_to_the_pace(self) -> float:
        """Ahead of an engine, most steps take no time and a few wait for the rest, so only means count."""
        dur, detailed = (self.dur - self.compiling)[self.steady].clip(min=0), self.detailed[self.steady]
        # A window ends with the engine at rest, and the steps after it have a queue to fill.
        settled = np.convolve(detailed, np.ones(_NEIGHBOURS))[: len(dur)] == 0
        light = np.flatnonzero(settled if settled.any() else ~detailed)[:_STEPS_OF_A_PACE]
        earlier = np.flatnonzero(detailed[: max(light[-1], detailed.argmax() + _LEAST_NEIGHBOURS)])
        return max(float(dur[earlier[-_STEPS_OF_A_PACE:]].mean() / max(dur[light].mean(), 1)) - 1, 0)

    @cached_property
    def part_of_run(self) -> Times:
        """Which of `PARTS_OF_RUN` equal parts each step is in, counting those that thinning left out."""
        place = np.cumsum(1 + np.broadcast_to(self.left_out, len(self))) - 1
        return np.asarray(place * PARTS_OF_RUN // (place[-1] + 1))

    @cached_property
    def stands_for(self) -> NDArray[np.float64]:
        """How many steps each counts as: itself, and a share of those that thinning left out of its part."""
        if not np.any(self.left_out):
            return np.ones(len(self))
        # A stretch after a gap may have been kept for its slowest step, which is then not typical.
        stretch = np.cumsum(np.asarray(self.left_out) > 0)
        slowest = np.zeros(stretch[-1] + 1, np.int64)
        np.maximum.at(slowest, stretch, self.dur)
        typical = (stretch == 0) | (self.dur < slowest[stretch])
        typical[: self.warm_up] = False
        if not typical.any():
            return np.ones(len(self))
        parts = np.unique(self.part_of_run[typical])
        part = np.minimum(np.searchsorted(parts, self.part_of_run), len(parts) - 1)
        return np.asarray(1 + typical * (np.bincount(part, self.left_out) / np.bincount(part, typical))[part])

    @cached_property
    def median_dur(self) -> float:
        return median_dur([self])

    def stages(self) -> "list[Steps]":
        """The stretches that each have their own optimizer or model, as runs of their own."""
        edges = np.flatnonzero(np.diff(np.broadcast_to(self.source, len(self)), prepend=-1, append=-1))
        return [self._between(a, b) for a, b in pairwise(edges.tolist()) if b - a >= STEPS_OF_A_STAGE]

    def _between(self, first: int, last: int) -> "Steps":
        def cut(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(cut, value))
            return value[first:last] if isinstance(value, np.ndarray) else value

        found = replace(self, **{own.name: cut(getattr(self, own.name)) for own in fields(self)})
        count = int(np.ptp(found.number)) + 1
        return replace(found, warm_up=1, count=count, detailed_count=int(found.detailed.sum()))

    def cover(self, rows: Any) -> Intervals:
        return union(self.start[rows], self.end[rows])

    @property
    def steady(self) -> slice:
        """An index into the arrays. It is never empty."""
        return slice(self.warm_up, None)

    @property
    def is_steady(self) -> NDArray[np.bool_]:
        return np.arange(len(self)) >= self.warm_up

    @property
    def steady_window(self) -> Window:
        return int(self.start[self.warm_up]), int(self.end.max())


def find_steps(store: Store) -> list[Steps]:
    """The steps of every process that takes any, by rank."""
    return store.derived(_find_all)


def is_training(store: Store, steps: Steps, phases: Phases) -> bool:
    """A jitted function has its backward pass inside it, which only its layers show."""
    has_phases = np.isin(phases.phase, [Phase.BACKWARD, Phase.OPTIMIZER]).any()
    return bool(has_phases or (steps.name and steps.name.partition("#")[0] in store.derived(trained_models)))


def steady_selection(store: Store, *steps: Steps) -> Selection:
    """The steady steps of the given processes, with what their helpers did meanwhile."""
    return _selection(store, steps, {})


def detailed_selection(store: Store, *steps: Steps) -> Selection:
    """As `steady_selection`, but only the detailed steps, in which spans and operators can be compared."""
    partly = [own for own in steps if own.detailed[own.steady].any() and not own.detailed[own.steady].all()]
    return _selection(store, steps, {own.process: own.cover(own.detailed) for own in partly})


def _selection(store: Store, steps: tuple[Steps, ...], covers: dict[int, Intervals]) -> Selection:
    """Evaluation and checkpoints are left out, since they are no part of the step that they fall in."""
    for own in steps:
        for stage in filter(None, own.interruptions.values()):
            covers[own.process] = covers.get(own.process, own.cover(own.steady)) - stage
    leaders = {helper: own for own in steps for helper in with_helpers(store, own.process)}
    leaders |= {own.process: own for own in steps}
    return Selection(
        {process: own.steady_window for process, own in leaders.items()},
        {process: covers[own.process] for process, own in leaders.items() if own.process in covers},
    )


def _find_all(store: Store) -> list[Steps]:
    if not store.row_counts["phases"]:
        return []
    processes = store.dimensions.processes
    with_phases = store.rows("SELECT DISTINCT t.process FROM phases p JOIN tracks t ON p.track = t.id")
    found = [steps for (process,) in with_phases if (steps := _find(store, process))]
    # A worker that calls modules, as torchvision's transforms are, is not taking steps of its own.
    leading = [steps for steps in found if steps.basis != "model" or not processes[steps.process].is_child]
    return sorted(leading or found, key=lambda steps: (processes[steps.process].rank or 0, steps.process))


def _find(store: Store, process: int) -> Steps | None:
    phases = read_phases(store, process)
    if not (found := find_step_calls(store, process, phases)):
        return None
    basis, rows, number = found
    info = store.dimensions.processes[process].info
    start, end, track = phases.start[rows], phases.end[rows], phases.track[rows]
    source, whole_first = phases.name[rows], basis == "marks"
    if basis == "optimizer" or (basis != "marks" and len(np.unique(track)) == 1):
        if basis == "model":
            end = end_after_backward(phases, start, end)
        # --steps switches recording on between two steps; anything else may do so in the middle of one.
        whole_first = bool((info.get("options") or {}).get("steps"))
        earliest = (
            end_of_preparation(store, process, phases) if basis == "optimizer" else int(phases.start[0])
        )
        work = phases.start[np.isin(phases.phase, _WORK) & (phases.start >= earliest)]
        start = _starts(work, start, end, number, recording_began(store, process), whole_first)
    whole = ~_joined_midway(store, process, track, end, number)
    count, newest = int(whole.sum() or len(whole)), int(number.max())
    if info.get("thinned") or info.get("lost_steps"):
        # Each stretch of recording has all the numbers from its first to its last, though not their rows.
        stretch = np.searchsorted(recording_began(store, process), end)
        count = sum(int(np.ptp(number[stretch == own])) + 1 for own in np.unique(stretch))
        if store.window == ALL_TIME:
            count += int(number.min()) * (info.get("lost_steps", False) and not info["options"].get("steps"))
            count = max(count, _summed_count(store, process, phases, rows))
        if basis != "marks" and len(np.unique(track)) == 1:  # the start of a step after a gap is unknown
            whole &= np.diff(number, prepend=-1) <= 1
    if whole.any():
        number, track, start, end, source = (own[whole] for own in (number, track, start, end, source))
    left_out = _left_out(number, end, recording_began(store, process), newest) if info.get("thinned") else 0
    compiling = phases.cover(phases.phase == Phase.COMPILE).within(start, end)
    apart = interruptions(store, phases)
    ours, interrupted = phases.cover(phases.phase == Phase.OPSCOPE), apart["checkpoint"] | apart["evaluate"]
    delay = (ours - interrupted).within(start, end)
    switching = _switching(store, process, phases, track, start, end)
    detailed, detailed_count = _find_detailed(store, process, start, end, delay + switching, count)
    # Detail slows a step and could pass for warm-up, so leading detailed steps are compared with each other.
    like_the_first = len(detailed) if detailed.all() or not detailed[0] else int(detailed.argmin())
    launched = read_launched(store, process) if (start[1:] >= end[:-1]).all() else None
    lag = launched.lag(start, end) if launched else (np.zeros_like(start), np.zeros_like(end))
    if launched:  # a delay of the host costs nothing while the device works
        delay = (ours - interrupted - launched.cover(slice(None))).within(start + lag[0], end + lag[1])
    dur = end + lag[1] - start - lag[0] - delay - interrupted.within(start, end)
    preempted = (
        0 * dur
        if launched
        else np.minimum(_preempted(store, track, start, end, ours | interrupted), dur.clip(0))
    )
    dur = (dur - preempted)[: max(like_the_first, min(len(detailed), 4))]
    warm_up = _count_warm_up(dur, compiling[: len(dur)] > 0, first_is_warm=whole_first and number[0] > 0)
    named = int(phases.name[rows[-1]])
    name = store.dimensions.names[named].name if named else ""
    return Steps(
        process,
        basis,
        name,
        number,
        track,
        start,
        end,
        warm_up,
        delay,
        detailed,
        count,
        detailed_count,
        apart,
        lag,
        left_out,
        preempted,
        compiling,
        not launched and not _ENGINES_WITH_QUEUES.isdisjoint(info.get("versions") or ()),
        source,
    )


def _preempted(store: Store, track: Times, start: Times, end: Times, apart: Intervals) -> Times:
    found = np.zeros_like(start)
    for its, rows in find_preemptions(store).by_thread(track):
        found[rows] = its.within(start[rows], end[rows]) - its.per_window(apart, start[rows], end[rows])
    return found.clip(0)


def _summed_count(store: Store, process: int, phases: Phases, rows: _Rows) -> int:
    """The recorder's running count of phases like these, with those before the first that was kept."""
    ((count,),) = store.rows(
        f"SELECT sum(calls) FROM phase_sums WHERE {one_of('track', host_tracks(store, process))} "
        f"AND phase = {phases.phase[rows[0]]} AND name = {phases.name[rows[-1]]}"
    )
    return int(count or 0)


def _left_out(number: Times, end: Times, began: Times, newest: int) -> Times:
    """How many steps thinning dropped before each, and after the last. Those in a pause do not count."""
    reached = np.maximum.accumulate(number)
    missing = np.maximum(np.diff(reached, prepend=reached[0]) - 1, 0)
    missing[1:] *= np.diff(np.searchsorted(began, end)) == 0
    missing[-1] += newest - reached[-1]
    return np.asarray(missing)


def _switching(store: Store, process: int, phases: Phases, track: Times, start: Times, end: Times) -> Times:
    """For a step whose own thread switched detail on before any of its work, the time until then."""
    moment, thread = switches(store, process, "detail on")
    step = np.maximum(np.searchsorted(start, moment, "right") - 1, 0)
    work = phases.start[np.isin(phases.phase, _WORK)]
    opens = (track[step] == thread) & (start[step] <= moment) & (moment < end[step])
    opens &= np.searchsorted(work, start[step]) == np.searchsorted(work, moment)
    found = np.zeros_like(start)
    found[step[opens]] = (moment - start[step])[opens]
    return found


def _find_detailed(
    store: Store, process: int, start: Times, end: Times, delay: Times, count: int
) -> tuple[NDArray[np.bool_], int]:
    info, windows = store.dimensions.processes[process].info, detailed_windows(store, process)
    detailed = np.ones(len(start), np.bool_)
    if windows is not None:
        outside = end - start - windows.within(start, end)
        detailed = windows.contains(end - 1) & (outside <= delay + _SHORTEST_MARKED_DELAY)
    # An engine may have profiled only its first runs.
    has_stopped = bool(store.dimensions.processes[process].read(LightSteps))
    in_totals = count if windows is None else int(detailed.sum())
    if has_stopped or info.get("lost_detail"):
        tracks = all_tracks(store, process)
        operators = names_of_kind(store, SpanKind.OPERATOR, SpanKind.GRAPH_OPERATOR)
        (began,) = store.columns(
            f"SELECT start FROM spans WHERE depth = 0 AND {one_of('track', tracks)} "
            f"AND {one_of('name', operators)} ORDER BY start"
        ).values()
        detailed &= np.searchsorted(began, end) > np.searchsorted(began, start)
        if info.get("lost_detail") and len(began):
            detailed &= start >= began[0]
    return detailed, int(detailed.sum()) if has_stopped else in_totals


def _joined_midway(store: Store, process: int, track: Times, end: Times, number: Times) -> NDArray[np.bool_]:
    """The steps that were under way when another thread resumed recording, as it does for `opscope ctl`."""
    partial = np.zeros(len(end), np.bool_)
    for moment, thread in switches(store, process, "recording on").T:
        later = np.flatnonzero(end > moment)
        if len(later) and number[later].min() > 0:  # a server's first calls may end out of order
            partial[later[0]] = track[later[0]] != thread
    return partial


def _starts(work: Times, called: Times, end: Times, number: Times, began: Times, aligned: bool) -> Times:
    """A step starts where the one before it ended or, if recording was off in between, with its work."""
    previous_end = np.concatenate([[np.iinfo(np.int64).min], end[:-1]])
    switched_on = np.concatenate([[np.iinfo(np.int64).min], began])[np.searchsorted(began, called, "right")]
    resumed = switched_on > previous_end
    follows = np.concatenate([[False], np.diff(number) <= 1]) & ~resumed
    first_work = work[np.minimum(np.searchsorted(work, np.maximum(previous_end, switched_on)), len(work) - 1)]
    opening = np.where(resumed & aligned & (number > 0), switched_on, np.minimum(first_work, called))
    return np.where(follows, previous_end, opening)


def median_dur(runs: list[Steps]) -> float:
    """The median `true_dur` of their steady steps, counting those that thinning left out."""
    dur = np.concatenate([own.true_dur[own.steady] for own in runs])
    return weighted_median(dur, np.concatenate([own.stands_for[own.steady] for own in runs]))


def _count_warm_up(dur: Times, compiling: NDArray[np.bool_], first_is_warm: bool) -> int:
    half = len(dur) // 2
    cold = (compiling | (dur > WARM_UP_SLOWDOWN * np.median(dur[half:])))[:half]
    cold[:1] |= not first_is_warm
    count = half if cold.all() else int(cold.argmin())
    if np.count_nonzero(~compiling[:count]) < STEPS_OF_A_STAGE:
        return count
    # They are a first stage, with a warm-up of its own.
    return _count_warm_up(dur[:count], compiling[:count], first_is_warm)
