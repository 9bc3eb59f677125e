"""Gives every moment of the steady steps to one cause.

Phases are known exactly in every step. Within a phase, the examined steps show what the operators took, and
that split is carried over to the other steps of their kind. Samples say whose code ran in between.
"""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.run.phases import calls_with
from opscope.analysis.run.selection import names_of_kind, one_of
from opscope.analysis.run.step_kinds import Sample
from opscope.analysis.run.step_parts import lanes_of
from opscope.analysis.verdict.budget import device_path, other_ranks
from opscope.analysis.verdict.budget.culprits import (
    Activity,
    function_of,
    is_calling_a_graph,
    total,
    users_frames,
)
from opscope.analysis.verdict.budget.entry import Cause, Entry, spread, time_of
from opscope.analysis.verdict.budget.feeding import Feeding
from opscope.analysis.verdict.budget.operators import MATRIX, Operators, examine, read_operators
from opscope.analysis.verdict.budget.run import LEAST_RECOMPILES, Run
from opscope.analysis.verdict.budget.samples import allocating, cover_of
from opscope.analysis.verdict.budget.sleeps import explain_sleep
from opscope.analysis.verdict.budget.waits import Waits, follow_waits
from opscope.formats.kinds import LayerCall, Phase, SampleState, Sleep, SpanKind

SPAN_COST_NS = 800  # what recording adds to an operator
CALL_COST_NS = 150  # what --python adds to a call
FEWEST_OPERATORS = 150  # no step is quicker than the dispatch of this many, compiled or not
COMPILED_DISPATCH = 0.5  # what is left of dispatch outside loops, once a model is compiled
TINY_CALL_NS, MANY_CALLS = 250_000, 512  # so many calls this short could have been batches
_ENGINES = re.compile(r"-packages/(mxnet|jax)/")


@dataclass
class Budget:
    run: Run
    feeding: Feeding
    waits: Waits | None
    peers: list[Run]  # the other ranks
    entries: list[Entry] = field(default_factory=list)
    engine_load: float = 0  # nanoseconds that an engine's own threads need, however quick the rest is
    operators: list[Operators] = field(default_factory=list)  # of each lane
    idle: float = 0  # nanoseconds that a server waited for requests
    stretch: float = 1  # on a busy machine, work takes this many times its own length
    proofs: dict[Cause, str] = field(default_factory=dict)  # of waste
    communicating: Intervals = field(default_factory=union)  # while no compute hid it
    unused_graphs: Intervals = field(default_factory=union)  # the calls that built them

    @property
    def total(self) -> float:
        return max(time_of(self.entries), 1)

    @cached_property
    def sample(self) -> Sample:
        """The steps whose operators are examined, and those that they stand for."""
        return examine(self.run)

    @cached_property
    def examined(self) -> Intervals:
        return self.run.cover(self.sample.known[self.run.steps.steady])

    @property
    def stood_for(self) -> float:
        """The number of steps that a weighted sum over the examined ones covers."""
        return max(float(self.sample.weight.sum()), 1)

    def weighted(self, moments: Intervals) -> float:
        """Their time in the examined steps, each counted for all the steps that it stands for."""
        weight = self.sample.weight[self.run.steps.steady]
        each = self.run.per_step(moments)
        # The steps of a server overlap, and a moment must count once.
        return float(each @ weight) * (moments & self.examined).total / max(int(each[weight > 0].sum()), 1)

    def share_of_steps(self, moments: Intervals) -> float:
        """Their part of the examined steps' time, weighted likewise."""
        steps = self.examined & self.run.moments
        return self.weighted(moments & steps) / max(self.weighted(steps), 1)

    @property
    def operators_per_step(self) -> float:
        return sum(float(own.weight[own.is_eager].sum()) for own in self.operators) / self.stood_for

    @property
    def is_many_tiny_calls(self) -> bool:
        run = self.run
        return (
            not run.learns_between_calls
            and len(run.start) >= MANY_CALLS
            and run.steps.median_dur <= TINY_CALL_NS
        )

    def relabel(self, source: Cause, time: float, cause: Cause, seen: list[Activity]) -> None:
        """Moves some time, evenly from all that one cause has."""
        whole = time_of(self.entries, source)
        if (time := min(time, whole)) > 0:
            for entry in self.entries:
                entry.time *= 1 - time / whole * (entry.cause == source)
            self.entries += spread(cause, time, seen)


def work_out(run: Run, peers: list[Run]) -> Budget:
    """`peers` are the other ranks."""
    feeding = Feeding(run)
    waits = follow_waits(run, feeding, with_ranks=bool(peers))
    budget = Budget(run, feeding, waits, peers)
    # A thread that only made the warm-up call is no lane: its wait for the others is no part of a request.
    serving = np.unique(run.steps.track[run.steps.steady])
    groups = lanes_of(run.phases, serving) if run.stepping_tracks[1:] else []
    lanes = [_Lane(budget, tracks) for tracks in groups or [run.stepping_tracks]]
    own, elsewhere = (
        [part for entries in found for entry in entries for part in explain_sleep(run, feeding, waits, entry)]
        for found in ([lane.entries for lane in lanes], [lane.elsewhere for lane in lanes])
    )
    if waits:
        waits.carry_over(own, elsewhere)
    budget.entries = own + elsewhere
    budget.idle = time_of(budget.entries, Cause.IDLE)
    budget.entries = [entry for entry in budget.entries if entry.cause != Cause.IDLE]
    if run.engine_busy and budget.examined:
        load = budget.weighted(run.engine_busy) * len(run.start) / budget.stood_for
        budget.engine_load = min(load, budget.total)
    if run.device:
        device_path.find_syncs(budget)
        device_path.name_host_work(budget)
    _settle_dispatch(budget)
    return budget


def _settle_dispatch(budget: Budget) -> None:
    """Backward's goes to the places of the forward pass. Only a loop's can be removed altogether."""
    run = budget.run
    passes = max(int(run.moments.contains(run.during(Phase.BACKWARD).start).sum()) / len(run.start), 1)
    floor = min(passes * FEWEST_OPERATORS / max(budget.operators_per_step, 1), 1)
    for in_loop in (True, False):
        own = [
            entry for entry in budget.entries if entry.cause == Cause.DISPATCH and entry.in_loop == in_loop
        ]
        placed = time_of(entry for entry in own if entry.seen)
        scale = time_of(own) / max(placed, 1)
        for entry in own:
            if placed:
                entry.time *= scale if entry.seen else 0
            if not in_loop and not budget.is_many_tiny_calls:
                entry.removable *= (1 - floor) * (1 - COMPILED_DISPATCH)
    budget.entries = [entry for entry in budget.entries if entry.time]


class _Lane:
    """Threads that take steps one after another. Each claim takes its moments from those that are left."""

    def __init__(self, budget: Budget, tracks: list[int]) -> None:
        self.budget, self.run, self.tracks, self.peers = budget, budget.run, tracks, budget.peers
        run = self.run
        self.left = self._requests() if run.stepping_tracks[1:] else run.moments
        self.entries: list[Entry] = []
        self.elsewhere: list[Entry] = []  # what the path goes through while it is not on these threads
        self.operators = read_operators(run, tracks, budget.examined & self.left, budget.sample)
        budget.operators.append(self.operators)
        self.collectives = run.spans(
            run.threads, one_of("name", names_of_kind(run.store, SpanKind.COLLECTIVE))
        )

        if run.device:
            budget.communicating = (
                run.device.cover(SpanKind.COLLECTIVE_KERNEL) & self.left
            ) - run.device.cover(SpanKind.KERNEL)
            self.left, self.entries = device_path.claim_busy(run, self.left, self.peers)
        if budget.waits:
            # A checkpoint's or an evaluation's own waits are part of it.
            apart = run.steps.interruptions["checkpoint"] | run.steps.interruptions["evaluate"]
            away, self.elsewhere = budget.waits.claim(
                tracks, self.left - apart - run.during(Phase.COMPILE, tracks)
            )
            self.left -= away
        self._book(Cause.CHECKPOINT, self._claim(run.steps.interruptions["checkpoint"]), rare=0)
        compiling = self._claim(run.during(Phase.COMPILE, tracks))
        recurs = np.count_nonzero(run.per_step(compiling)) >= LEAST_RECOMPILES
        self._book(Cause.COMPILING, compiling, rare=0 if recurs else LEAST_RECOMPILES)
        self._book(Cause.GC, self._claim(run.during(Phase.GC)), rare=2)
        self._book(Cause.INPUT, self._claim(run.during(Phase.DATA, tracks) - run.engine_busy), rare=1)
        self._book_evaluation(self._claim(run.steps.interruptions["evaluate"]))
        if run.device:
            self.entries += device_path.explain_idle(run, self.left)
            return
        for phase in (Phase.BACKWARD, Phase.FORWARD, Phase.OPTIMIZER):
            booked = len(self.entries)
            self._book_phase(self._claim(run.during(phase, tracks)), in_model=True)
        # An optimizer that calls the model, as L-BFGS does, has its loop for its method.
        if run.during(Phase.OPTIMIZER) & run.during(Phase.FORWARD):
            for entry in self.entries[booked:]:
                entry.removable *= entry.cause != Cause.DISPATCH
        self._book_phase(self.left, in_model=False)

    def _requests(self) -> Intervals:
        """A server's step is only the model's call.

        Its request is all the time in the user's code around it.
        """
        run = self.run
        handling = [
            activity
            for activity in run.samples.within(self.tracks, union([run.start[0]], [run.end.max()]))
            if users_frames(run.store, activity.frames) and activity.sleep != Sleep.CLIENT
        ]
        return (
            run.cover(np.isin(run.steps.track[run.steps.steady], self.tracks)) | cover_of(handling)
        ) - run.ours

    def _claim(self, moments: Intervals) -> Intervals:
        if not moments:
            return moments
        taken, self.left = moments & self.left, self.left - moments
        return taken

    def _seen(self, moments: Intervals) -> list[Activity]:
        return self.run.samples.within(self.tracks, moments)

    def _book(self, cause: Cause, moments: Intervals, rare: int) -> None:
        """What only so `rare` a number of steps suffered is in the budget, and is nothing to fix."""
        if moments:
            once = moments & self.run.cover(self.run.unusual(moments)[::-1][:rare])
            for part, removable in ((once, 0), (moments - once, 1)):
                seen = self.run.samples.within(self.run.threads if cause == Cause.GC else self.tracks, part)
                self.entries += spread(
                    cause, self._net(part) * self.run.scale(part), seen, removable=removable
                )

    def _book_evaluation(self, moments: Intervals) -> None:
        """Calls whose results are trained on, as a policy's actions are, are the model's own work."""
        for entry in spread(Cause.EVALUATION, moments.total * self.run.scale(moments), self._seen(moments)):
            is_work = entry.seen and self.budget.feeding.feeds(entry.seen)
            self.entries.append(replace(entry, cause=Cause.ARITHMETIC) if is_work else entry)

    def _book_phase(self, moments: Intervals, in_model: bool) -> None:
        """Steps with an unusual amount of the phase are split apart, and the worst is taken for a one-off."""
        if not moments:
            return
        run, sample = self.run, self.budget.sample
        group, known = sample.group[run.steps.steady], sample.known[run.steps.steady]
        unusual, rarity = self.run.unusual(moments), np.zeros(len(group), np.int64)
        rarity[unusual[:-1]], rarity[unusual[-1:]] = 1, 2
        _, index = np.unique(group * 3 + rarity, return_inverse=True)
        # Groups in which every step was examined need no estimate, so they are split together.
        is_exact = (np.bincount(index, ~known) == 0)[index] & (not np.any(run.steps.left_out))
        key = np.where(is_exact, -2, group) * 3 + rarity
        # A server's request reaches beyond its step.
        between = moments - run.cover(slice(None))
        for own in np.unique(key)[::-1]:
            steps = key == own
            part = moments & run.cover(steps)
            moments -= part
            if (known & steps).any():
                found = self._estimate(part, steps, in_model)
            else:
                found = self._unexamined(part, in_model, is_unknown=bool(group[steps][0] < 0))
            scale, removable = run.scale(part), rarity[steps][0] < 2
            self.entries += [
                replace(e, time=e.time * scale, removable=e.removable * removable) for e in found
            ]
        self.entries += self._by_samples(between, in_model, not self.budget.examined)

    def _estimate(self, moments: Intervals, steps: np.ndarray, in_model: bool) -> list[Entry]:
        """For one phase of some steps of one kind, a few of which at least were examined."""
        run = self.run
        close = moments & self.budget.examined
        if not close:
            return self._unexamined(moments, in_model, is_unknown=False)
        if not (rest := moments - close):
            return self._split(close, rest, in_model)
        found = self._split(close, rest, in_model)
        # Light steps have the true length, without the cost of detail.
        light = moments & run.cover(steps & ~run.steps.detailed[run.steps.steady])
        whole = light.total + time_of(found) * (moments - light).total / close.total
        return [replace(entry, time=entry.time * whole / max(time_of(found), 1)) for entry in found]

    def _unexamined(self, moments: Intervals, in_model: bool, is_unknown: bool) -> list[Entry]:
        """Stacks show a wait, and whose code ran. They cannot show what a model's operators did."""
        found = self._by_samples(moments, in_model, True)
        if not (in_model and is_unknown):
            return found
        guessed = (Cause.ARITHMETIC, Cause.DISPATCH)
        return [replace(own, cause=Cause.UNRECORDED) if own.cause in guessed else own for own in found]

    def _split(self, moments: Intervals, alike: Intervals, in_model: bool) -> list[Entry]:
        """For moments whose operators are known. A few steps have few samples, so those of the `alike`
        moments help to place their time.
        """
        near = self.operators.near(moments)
        operators = Operators._make(column[near] for column in self.operators)
        others = self._seen(alike) if alike else []
        here = moments.contains(operators.start)
        gaps = moments - operators.cover()
        found = self._communication(gaps)
        gaps -= self.collectives
        for in_loop in (True, False):
            chosen = operators.is_eager & (operators.in_loop == in_loop)
            glue = operators.glue(chosen) & gaps
            gaps -= glue
            chosen &= here
            tiny = chosen & (operators.arithmetic < operators.dispatch)
            ours = 0 if self.run.is_imported else SPAN_COST_NS * int(operators.spans[chosen].sum())
            time = int(operators.dispatch[chosen].sum()) + self._net(glue)
            seen = self._issuers(operators.cover(tiny), int(tiny.sum()), glue, alike)
            found += spread(Cause.DISPATCH, max(time - ours, time / 2), seen, in_loop=in_loop)
        aside = here & (not in_model and self._is_no_part_of_the_model[near])
        for chosen in (here & ~aside, aside):
            large = chosen & (operators.arithmetic > operators.dispatch)
            seen = self._seen(operators.cover(large) & moments)
            time = int(operators.arithmetic[chosen].sum())
            if large.any() and 2 * total(seen) < time:
                seen += [own for own in others if own.state in (SampleState.OPERATOR, SampleState.NATIVE)]
            for entry in spread(Cause.ARITHMETIC, time, seen):
                if chosen is aside:
                    entry = self._as_host_work(entry, in_model)
                elif entry.seen and entry.seen.state == SampleState.PYTHON and not self.run.is_imported:
                    # Hooks and tensor subclasses run Python inside an operator.
                    python = min(entry.time, entry.seen.weight)
                    cause = Cause.DISPATCH if is_calling_a_graph(self.run.store, entry.seen) else Cause.HOST
                    found.append(replace(entry, cause=cause, time=python))
                    entry.time -= python
                found.append(entry)
        return found + self._by_samples(gaps, in_model, False, self._in_gaps(gaps, moments, others, found))

    def _in_gaps(
        self, gaps: Intervals, moments: Intervals, others: list[Activity], booked: list[Entry]
    ) -> list[Activity]:
        """The stacks of the gaps between operators, with those of `others` that no operator explains."""
        seen = self._seen(gaps)
        if not others or (seen and 5 * gaps.total < 4 * moments.total):
            return seen
        # Arithmetic is seen as native code. Dispatch is partly that, and partly Python.
        per_ns = total(others) / moments.total
        native = [own for own in others if own.state in (SampleState.OPERATOR, SampleState.NATIVE)]
        left = 1 - time_of(booked, Cause.ARITHMETIC) * per_ns / max(total(native), 1)
        return [
            *seen,
            *(own._replace(weight=own.weight * left) for own in native if left > 0),
            *(own for own in others if own.state in (SampleState.PYTHON, SampleState.WAITING)),
        ]

    def _issuers(self, tiny: Intervals, count: int, glue: Intervals, alike: Intervals) -> list[Activity]:
        """Backward is one line of the user's, so the forward pass shows where operators come from."""
        if not count:
            return self._seen(glue)
        backward = self.run.during(Phase.BACKWARD)
        moments = (tiny | glue) - backward
        made = allocating(self.run.store, self.tracks, moments)
        # Views and updates in place make no tensors.
        return (
            made if 4 * total(made) >= count else self._seen(moments) or self._seen(alike - backward) or made
        )

    @cached_property
    def _is_no_part_of_the_model(self) -> np.ndarray:
        """Of operators outside its phases: those that backward does not go through, where that is known."""
        run, operators = self.run, self.operators
        if not run.trains:
            names = [n for n, name in run.store.dimensions.names.items() if MATRIX.search(name.name)]
            return ~np.isin(operators.name, names) & operators.is_eager & bool(run.phases.detail.any())
        if (
            not run.during(Phase.OPTIMIZER)
            or not calls_with(run.store, run.phases, "builds_graph", True).any()
        ):
            return np.zeros(len(operators.start), np.bool_)
        (pieces,) = run.store.columns(
            f"SELECT start FROM layer_calls WHERE {one_of('track', self.tracks)} AND layer = 0 "
            f"AND kind = {LayerCall.FORWARD_PIECE:d}"
        ).values()
        return ~np.isin(operators.start, pieces) & operators.is_eager

    def _communication(self, moments: Intervals) -> list[Entry]:
        exposed = moments & self.collectives
        self.budget.communicating |= exposed
        return other_ranks.split_communication(self.run, exposed, self.peers) if exposed else []

    def _by_samples(
        self, moments: Intervals, in_model: bool, hides_operators: bool, seen: list[Activity] | None = None
    ) -> list[Entry]:
        if not moments:
            return []
        run, has_eager = self.run, bool(self.operators.is_eager.any())
        found = self._communication(moments)
        moments -= self.collectives
        seen = self._seen(moments) if seen is None else seen
        if not seen or (run.is_imported and not has_eager):
            # Where a trace has a graph's nodes, what lies between them is known not to be theirs.
            has_nodes = run.is_imported and bool(len(self.operators.start) or run.engine_busy)
            is_blind = in_model and (hides_operators or not (has_eager or has_nodes))
            working = moments if is_blind else moments & run.engine_busy
            # Only within a step is a gap between operators known to hold the loop up.
            is_in_a_loop = run.steps.count or not run.is_imported
            rest = Cause.HOST if (has_eager and is_in_a_loop) or seen else Cause.UNRECORDED
            if in_model and run.samples and not seen:  # too brief for a sample
                rest = Cause.DISPATCH
            return (
                found
                + spread(Cause.ARITHMETIC, working.total, [])
                + spread(rest, (moments - working).total, seen)
            )
        for entry in spread(Cause.HOST, self._net(moments), seen):
            state = entry.seen and entry.seen.state
            is_blind = in_model and (hides_operators or not has_eager)
            if entry.seen and state == SampleState.NATIVE and run.engine_busy:
                # An engine that works on other threads is waited for wherever its result is read.
                is_blind |= bool(_ENGINES.search(function_of(run.store, entry.seen.frames[-1]).file))
            if state == SampleState.WAITING:
                found.append(replace(entry, cause=Cause.BLOCKED))
            elif state == SampleState.OPERATOR or (state == SampleState.NATIVE and is_blind):
                found.append(replace(entry, cause=Cause.ARITHMETIC))
            elif is_blind:
                found.append(replace(entry, cause=Cause.DISPATCH))
            else:
                found.append(self._as_host_work(entry, in_model))
        return found

    def _as_host_work(self, entry: Entry, in_model: bool) -> Entry:
        if in_model and entry.seen and is_calling_a_graph(self.run.store, entry.seen):
            return replace(entry, cause=Cause.DISPATCH)
        feeds = not in_model and entry.seen and self.budget.feeding.feeds(entry.seen)
        return replace(entry, cause=Cause.INPUT if feeds else Cause.HOST)

    def _net(self, moments: Intervals) -> float:
        """Without what tracing every call cost, which would make any Python code look slow."""
        start, calls = self._traced_calls
        return max(
            moments.total - CALL_COST_NS * float(calls[moments.contains(start)].sum()), moments.total / 10
        )

    @cached_property
    def _traced_calls(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.run.steps.steady_window
        start, calls = self.run.store.columns(
            f"SELECT min(start), count(*) FROM calls WHERE {one_of('track', self.tracks)} "
            f"AND {not self.run.is_imported} GROUP BY start // {max((high - low) // 500_000, 10_000)}"
        ).values()
        return start, calls
