"""One process' steady steps, and what was recorded of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opscope.analysis.run.device_waits import blocking_calls
from opscope.analysis.run.device_work import DeviceWork, device_work
from opscope.analysis.run.engines import Engine
from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.machine_load import measure_machine, without_interruptions
from opscope.analysis.run.phases import Phases, has_one_example, read_phases
from opscope.analysis.run.preemptions import Preemptions, find_preemptions
from opscope.analysis.run.selection import cover_of_spans, host_tracks, names_of_kind, one_of, with_helpers
from opscope.analysis.run.stages import find_stages
from opscope.analysis.run.step_kinds import Sample, sample_of
from opscope.analysis.run.step_lanes import lanes_of
from opscope.analysis.run.step_parts import split_steps
from opscope.analysis.run.steps import Steps, is_training
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.samples import Samples, cover_of
from opscope.formats.kinds import Phase, Sleep, SpanKind
from opscope.formats.notes import Recompile, Threads
from opscope.reading.tables.dimensions import Process
from opscope.reading.tables.store import Store

_MOST_SPANS = 600_000  # that are examined


@dataclass(frozen=True)
class Run:
    """Arrays and intervals cover the steady steps only."""

    store: Store
    steps: Steps

    @classmethod
    def of(cls, store: Store, steps: Steps) -> "Run":
        """A step that compiles passes for warm-up, but a program that keeps compiling is never warm."""
        run = cls(store, steps)
        compiling = run.phases.cover(run.phases.phase == Phase.COMPILE).within(steps.start, steps.end)
        functions = [note.function for note in run.process.read(Recompile)]
        again = max(map(functions.count, functions), default=thresholds.LEAST_RECOMPILES)
        if (
            steps.warm_up > 1
            and min(int(np.count_nonzero(compiling[1:])), again) >= thresholds.LEAST_RECOMPILES
        ):
            return cls(store, replace(steps, warm_up=1))
        return run

    @classmethod
    def without_steps(cls, store: Store) -> "Run | None":
        """The thread that ran the most operators, from its first to its last, as one step."""
        operators = one_of(
            "name",
            names_of_kind(store, SpanKind.OPERATOR, SpanKind.GRAPH_OPERATOR)
            or names_of_kind(store, SpanKind.API),
        )
        for track, start, end in store.rows(
            f"SELECT track, min(start), max(start + dur) FROM spans WHERE {operators} "
            "GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1"
        ):
            number, tracks, starts, ends = np.array([[0], [track], [start], [end]], np.int64)
            process = store.dimensions.tracks[track].process
            return cls(
                store, Steps(process, "marks", "", number, tracks, starts, ends, 0, number, ends > 0, 0, 0)
            )
        return None

    @property
    def process(self) -> Process:
        return self.store.dimensions.processes[self.steps.process]

    @property
    def is_imported(self) -> bool:
        return "options" not in self.process.info

    @property
    def has_waits(self) -> bool:
        """Whether its recorder wrote who waits for whom."""
        return bool(self.process.info.get("has_waits"))

    @property
    def thread_pool(self) -> Threads:
        """Its compute threads, and the CPUs that they may use."""
        return self.process.latest(Threads) or Threads()

    @property
    def start(self) -> Times:
        return self.steps.start[self.steps.steady]

    @cached_property
    def end(self) -> Times:
        """The last step lasts until its device has done what it launched."""
        end = self.steps.end[self.steps.steady].copy()
        if work := self.device:
            its_own = (work.launched >= self.start[0]) & (work.launched < end.max())
            end[-1] = work.end[its_own].max(initial=end[-1])
        return end

    @cached_property
    def delays(self) -> Intervals:
        """Those of its host that opscope itself caused."""
        names = [n for n, name in self.store.dimensions.names.items() if name.category == "opscope"]
        marked = self.phases.cover(self.phases.phase == Phase.OPSCOPE)
        return marked | self.spans(self.stepping_tracks, one_of("name", names))

    @cached_property
    def ours(self) -> Intervals:
        """The delays that no work on a device hid."""
        return self.delays - union(self.device.start, self.device.end) if self.device else self.delays

    @cached_property
    def moments(self) -> Intervals:
        """With the last evaluation or checkpoint, where those also come between the steps."""
        steps = union(self.start, self.end)
        for stage in self.steps.interruptions.values():
            if stage & steps:
                steps |= stage & union([self.end.max()], [2**62])
        return steps - self.ours - union(self.start[:1], self.start[:1] + self.backlog)

    @property
    def backlog(self) -> int:
        """For how long the device was still busy with earlier work when the first step began."""
        return int(np.broadcast_to(self.steps.lag[0], len(self.steps))[self.steps.warm_up])

    @cached_property
    def stepping_tracks(self) -> list[int]:
        return [int(track) for track in np.unique(self.steps.track)]

    @cached_property
    def lanes(self) -> list[list[int]]:
        """The stepping threads, in groups that take their steps one after another."""
        if not self.stepping_tracks[1:]:
            return [self.stepping_tracks]
        # A thread that only made the warm-up call is no lane: its wait for the rest is in no request.
        return lanes_of(self.phases, np.unique(self.steps.track[self.steps.steady])) or [self.stepping_tracks]

    @cached_property
    def threads(self) -> list[int]:
        return host_tracks(self.store, self.steps.process)

    @property
    def on_its_threads(self) -> str:
        """An SQL condition for the host's events in these steps."""
        return f"{one_of('track', self.threads)} AND start BETWEEN {self.start[0]} AND {self.end.max()}"

    @cached_property
    def phases(self) -> Phases:
        return read_phases(self.store, self.steps.process)

    @cached_property
    def samples(self) -> Samples:
        return Samples(self.store, self.steps.process)

    @cached_property
    def trains(self) -> bool:
        return is_training(self.store, self.steps, self.phases)

    @cached_property
    def learns_between_calls(self) -> bool:
        """As against within the model's call, as a jitted step does, or not at all."""
        return bool(self.during(Phase.BACKWARD) or self.during(Phase.OPTIMIZER, self.threads))

    @cached_property
    def device(self) -> DeviceWork | None:
        """The busiest one. None for a run on the CPU."""
        found = device_work(self.store, self.steps.process)
        return max(found, key=lambda work: int((work.end - work.start).sum()), default=None)

    @cached_property
    def blocking(self) -> Intervals:
        """When its host waited for a device."""
        return blocking_calls(self.store, self.steps.process) & self.moments

    @cached_property
    def clients(self) -> Intervals:
        """When a server with one stepping thread waited for a request."""
        if self.trains or self.stepping_tracks[1:]:
            return union()
        seen = self.samples.within(self.stepping_tracks, self.moments)
        return cover_of(own for own in seen if own.sleep == Sleep.CLIENT)

    @cached_property
    def restarts(self) -> Intervals:
        """Where a loader starts new workers for each pass: its start, its first batch, and its end."""
        phases, dimensions = self.phases, self.store.dimensions
        rows = np.flatnonzero((phases.phase == Phase.DATA) & np.isin(phases.track, self.stepping_tracks))
        rows = rows[np.argsort(phases.start[rows], kind="stable")]
        starting = [number for number, own in dimensions.names.items() if own.name == "DataLoader start"]
        starts = np.flatnonzero(np.isin(phases.name[rows], starting))
        if len(starts) < 2 or len(with_helpers(self.store, self.steps.process)) <= len(starts) / 2 + 1:
            return union()
        return phases.cover(rows[np.add.outer(starts, [-1, 0, 1]).ravel().clip(0, len(rows) - 1)])

    @cached_property
    def sample(self) -> Sample:
        """The steps whose operators are examined, and those that they stand for.

        They are the detailed steps or, if those hold too many operators, some of each kind.
        """
        detailed = int(self.steps.detailed[self.steps.steady].sum())
        ((count,),) = self.store.rows(f"SELECT count(*) FROM spans WHERE {self.on_its_threads}")
        return sample_of(self.store, self.steps, most=max(detailed * _MOST_SPANS // max(count, 1), 3))

    @cached_property
    def examined(self) -> Intervals:
        return self.cover(self.sample.known[self.steps.steady])

    @property
    def stood_for(self) -> float:
        """The number of steps that a weighted sum over the examined ones covers."""
        return max(float(self.sample.weight.sum()), 1)

    def weighted(self, moments: Intervals) -> float:
        """Their time in the examined steps, each counted for all the steps that it stands for."""
        weight, each = self.sample.weight[self.steps.steady], self.per_step(moments)
        # The steps of a server overlap, and a moment must count once.
        return float(each @ weight) * (moments & self.examined).total / max(int(each[weight > 0].sum()), 1)

    def share_of_steps(self, moments: Intervals) -> float:
        """Their part of the examined steps' time, weighted likewise."""
        steps = self.examined & self.moments
        return self.weighted(moments & steps) / max(self.weighted(steps), 1)

    @cached_property
    def could_batch_its_calls(self) -> bool:
        if len(self.start) < thresholds.MANY_CALLS or self.learns_between_calls:
            return False
        return self.steps.median_dur <= thresholds.TINY_CALL_NS or self._takes_one_example_at_a_time()

    def _takes_one_example_at_a_time(self) -> bool:
        """From data that is at hand, unlike a server's requests or the tokens of a generation."""
        is_served = self.clients or self.stepping_tracks[1:] or self.store.row_counts["requests"]
        if is_served or "infer" not in find_stages(self.store, self.steps):
            return False
        calls = (self.phases.phase == Phase.FORWARD) & self.moments.contains(self.phases.start)
        return bool(2 * has_one_example(self.store, self.phases.detail[calls]).sum() > calls.sum())

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.store, self.steps)

    def during(self, phase: Phase, tracks: list[int] | None = None) -> Intervals:
        """Another thread's data or forward phase is not this loop's, but its backward and its pauses are."""
        if (key := (phase, *(tracks or self.stepping_tracks))) not in self._phases_so_far:
            rows = self.phases.phase == phase
            if phase not in (Phase.BACKWARD, Phase.GC):
                rows &= np.isin(self.phases.track, key[1:])
            self._phases_so_far[key] = self.phases.cover(rows)
        return self._phases_so_far[key]

    @cached_property
    def _phases_so_far(self) -> dict[tuple[int, ...], Intervals]:
        return {}

    def spans(self, tracks: list[int], condition: str) -> Intervals:
        return cover_of_spans(self.store, tracks, condition)

    def part(self, name: str) -> Times:
        """The nanoseconds of one part of the breakdown, in each step."""
        return split_steps(self.store, self.steps)[name][self.steps.steady]

    def per_step(self, moments: Intervals) -> Times:
        return moments.within(self.start, self.end)

    def per_step_on_device(self, moments: Intervals) -> Times:
        """A device may run a step long after its host launched it."""
        steps, (began, ended) = self.steps, self.steps.lag
        return moments.within(steps.start + began, steps.end + ended)[steps.steady]

    @cached_property
    def in_line(self) -> np.ndarray:
        """The nanoseconds that each step waited for a CPU."""
        return measure_machine(self.store, self.steps).waiting_for_cpu[self.steps.steady]

    @cached_property
    def own_in_line(self) -> np.ndarray:
        """The part of `in_line` outside evaluation and checkpoints."""
        return without_interruptions(self.store, self.steps).waiting_for_cpu[self.steps.steady]

    @cached_property
    def preemptions(self) -> Preemptions:
        """Of its stepping threads. A device works on meanwhile, so there they explain no time."""
        return find_preemptions(self.store).of([] if self.device else self.stepping_tracks)

    @cached_property
    def in_line_somewhere(self) -> np.ndarray:
        """The part of `in_line` whose place in the step is not known."""
        return np.asarray(self.in_line - self.preemptions.within(self.start, self.end)).clip(min=0)

    def unusual(self, moments: Intervals, excused: np.ndarray | int = 0) -> np.ndarray:
        """The steps that have far more of these moments than most, beyond `excused`. The worst is last."""
        each = self.per_step(moments) - self.preemptions.per_window(moments, self.start, self.end)
        usual = thresholds.UNUSUAL * np.median(each) + thresholds.LEAST_EXCESS * np.median(
            self.end - self.start
        )
        found = np.flatnonzero((each - excused > usual) & (len(each) >= thresholds.LEAST_STEPS_FOR_ONCE))
        return np.asarray(found[np.argsort(each[found], kind="stable")])

    def scale(self, moments: Intervals) -> float:
        """How much more these moments count than the average one, where thinning kept some steps only."""
        if not np.any(self.steps.left_out):
            return 1
        each, counts = self.per_step(moments), self.steps.stands_for[self.steps.steady]
        return float(each @ counts / (each.sum() * counts.mean())) if each.any() else 1

    def cover(self, chosen: Any) -> Intervals:
        return union(self.start[chosen], self.end[chosen])
