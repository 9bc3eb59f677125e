"""What the stepping threads did while the critical path was on them.

Phases are known exactly in every step. Within a phase, the examined steps show what the operators took, and
that split is carried over to the other steps of their kind. Samples say whose code ran in between.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.run.phases import calls_with
from opscope.analysis.run.selection import names_in_role, one_of
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import other_ranks
from opscope.analysis.verdict.budget.culprits import (
    Activity,
    function_of,
    is_called_by_backward,
    is_calling_a_graph,
    total,
)
from opscope.analysis.verdict.budget.entry import Cause, Entry, scaled, spread, time_of
from opscope.analysis.verdict.budget.feeding import Feeding
from opscope.analysis.verdict.budget.operators import Operators
from opscope.analysis.verdict.budget.python_in_operators import has_too_much_python, split_arithmetic
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.samples import allocating, held_to
from opscope.formats.kinds import LayerCall, Phase, SampleState
from opscope.reading.tables.roles import FileRole, NameRole

_ACROSS_RANKS = (Cause.COMMUNICATION, Cause.RANK, Cause.BUBBLE)


class OwnTime:
    """For threads that take steps one after another."""

    def __init__(
        self, run: Run, tracks: list[int], operators: Operators, feeding: Feeding, peers: list[Run]
    ) -> None:
        self.run, self.tracks, self.operators = run, tracks, operators
        self.feeding, self.peers = feeding, peers
        self.collectives = other_ranks.in_collectives(run)
        self.communicating = union()  # the part of those that has been found on the path
        self._preemptions = run.preemptions.of(tracks)

    def apart_from_the_model(self, moments: Intervals) -> tuple[list[Entry], Intervals]:
        """The moments in a phase that is a cause in itself, and the rest.

        Phases nest. Saving and compiling count with all that they need, and evaluation without it.
        """
        run = self.run
        saving = moments & run.steps.interruptions["checkpoint"]
        compiling = (moments & run.during(Phase.COMPILE, self.tracks)) - saving
        collecting = (moments & run.during(Phase.GC)) - saving - compiling
        rest = moments - (saving | compiling | collecting)
        loading = (rest & run.during(Phase.DATA, self.tracks)) - run.engine.busy
        evaluating = (rest & run.steps.interruptions["evaluate"]) - loading
        recurs = np.count_nonzero(run.per_step(compiling)) >= thresholds.LEAST_RECOMPILES
        found = [
            *self._book(Cause.CHECKPOINT, saving, rare=0),
            *self._book(Cause.COMPILING, compiling, rare=0 if recurs else thresholds.LEAST_RECOMPILES),
            *self._book(Cause.GC, collecting, rare=thresholds.RARE_COLLECTIONS),
            *self._book(Cause.INPUT, loading - run.restarts, rare=1),
            *(
                replace(own, is_restart=True)
                for own in self._book(Cause.INPUT, loading & run.restarts, rare=1)
            ),
            *self._evaluation(evaluating),
        ]
        return found, rest - loading - evaluating

    def by_phase(self, moments: Intervals) -> dict[Phase | None, Intervals]:
        """An optimizer may call the model, and backward may too. The inner phase has the moment."""
        found: dict[Phase | None, Intervals] = {}
        for phase in (Phase.BACKWARD, Phase.FORWARD, Phase.OPTIMIZER):
            found[phase] = moments & self.run.during(phase, self.tracks)
            moments -= found[phase]
        return found | {None: moments}

    def in_phase(self, phase: Phase | None, lanes: dict["OwnTime", Intervals]) -> list[Entry]:
        """`lanes` has the moments of that phase for each, this one too. None is the time around the model."""
        entries = self._phase(lanes, in_model=phase is not None)
        return [replace(own, in_optimizer=True) for own in entries] if phase == Phase.OPTIMIZER else entries

    def preempted(self, moments: Intervals) -> list[Entry]:
        """What the other entries for these moments have left out. Call it after them."""
        return spread(Cause.CPU, self._preemptions.during(moments - self.communicating), [])

    def _at_work(self, moments: Intervals) -> int:
        return moments.total - self._preemptions.during(moments)

    def _seen(self, moments: Intervals) -> list[Activity]:
        return self.run.samples.within(self.tracks, moments)

    def _book(self, cause: Cause, moments: Intervals, rare: int) -> list[Entry]:
        """What only so `rare` a number of steps suffered is in the budget, and is nothing to fix."""
        if not moments:
            return []
        run, found = self.run, []
        once = moments & run.cover(run.unusual(moments)[::-1][:rare])
        for part, is_once in ((once, True), (moments - once, False)):
            seen = run.samples.within(run.threads if cause == Cause.GC else self.tracks, part)
            found += spread(cause, self._net(part) * run.scale(part), seen, is_once=is_once)
        return found

    def _evaluation(self, moments: Intervals) -> list[Entry]:
        """Calls whose results are trained on, as a policy's actions are, are the model's own work. The code
        between such calls makes its input.
        """
        calls = self.run.during(Phase.FORWARD, self.tracks)
        return [
            replace(entry, cause=cause) if entry.seen and self.feeding.feeds(entry.seen) else entry
            for part, cause in ((moments & calls, Cause.ARITHMETIC), (moments - calls, Cause.INPUT))
            for entry in spread(
                Cause.EVALUATION, self._at_work(part) * self.run.scale(part), self._seen(part)
            )
        ]

    def _phase(self, lanes: dict["OwnTime", Intervals], in_model: bool) -> list[Entry]:
        """Steps with an unusual amount of the phase are split apart, and the worst is taken for a one-off."""
        if not (moments := lanes[self]):
            return []
        run, sample, entries = self.run, self.run.sample, []
        group, known = sample.group[run.steps.steady], sample.known[run.steps.steady]
        unusual, rarity = self.run.unusual(moments), np.zeros(len(group), np.int64)
        rarity[unusual[:-1]], rarity[unusual[-1:]] = 1, 2
        _, index = np.unique(group * 3 + rarity, return_inverse=True)
        # Groups in which every step was examined need no estimate, so they are split together.
        is_exact = (np.bincount(index, ~known) == 0)[index] & (not np.any(run.steps.left_out))
        key = np.where(is_exact, -2, group) * 3 + rarity
        # A server's request reaches beyond its step.
        is_its = self._is_its_step | (not in_model)
        between = moments - run.cover(is_its)
        # A step that is unusual only for its wait for a CPU does the same work as the others of its group.
        does_more, whole = np.zeros_like(known), moments
        does_more[run.unusual(moments, run.in_line_somewhere)] = True
        usual = whole - between
        for own in np.unique(key[is_its])[::-1]:
            steps = (key == own) & is_its
            part = moments & run.cover(steps)
            moments -= part
            # The worst step is often the only detailed one of the unusual, since detail slows it.
            alike = (group == group[steps][0]) & (does_more == does_more[steps].any())
            if (lenders := known & steps).any():
                found = self._estimate(part, steps, part & run.examined, lenders, in_model)
            elif (lenders := known & alike & is_its).any():
                found = self._estimate(part, steps, whole & run.cover(lenders), lenders, in_model)
            elif (lenders := known & (group == group[steps][0])).any() and not (lenders & is_its).any():
                found = self._borrowed(part, steps, lenders, lanes)
            else:
                found = self._unexamined(part, in_model)
            if is_once := bool(rarity[steps][0] == 2):
                usual -= part
            entries += [replace(e, is_once=e.is_once or is_once) for e in scaled(found, run.scale(part))]
        if usual - run.examined:
            once = [entry for entry in entries if entry.is_once]
            entries = once + self._with_python([own for own in entries if not own.is_once], usual, in_model)
        return entries + self._by_samples(between, in_model, not self.run.examined)

    @cached_property
    def _is_its_step(self) -> np.ndarray:
        return np.isin(self.run.steps.track[self.run.steps.steady], self.tracks)

    def _borrowed(
        self, moments: Intervals, steps: np.ndarray, lenders: np.ndarray, lanes: dict["OwnTime", Intervals]
    ) -> list[Entry]:
        """For steps of a kind that only other threads took in detail."""
        lane = max(lanes, key=lambda other: np.count_nonzero(other._is_its_step & lenders))
        lenders = lenders & lane._is_its_step
        if not (close := lanes[lane] & self.run.cover(lenders)):
            return self._unexamined(moments, True)
        return self._carried_over(lane._split(close, union(), True), lenders, steps, self._at_work(moments))

    def _with_python(self, entries: list[Entry], moments: Intervals, in_model: bool) -> list[Entry]:
        """A graph's kernels may hold the GIL, and an engine's work goes on beside the program's Python."""
        run, is_eager = self.run, self.operators.is_eager
        if run.is_imported or run.engine.busy or not (is_eager.any() and is_eager.all()):
            return entries
        if not has_too_much_python(entries, seen := self._seen(moments)):
            return entries
        left, python = split_arithmetic(entries, seen, allocating(run.store, self.tracks, moments))
        others = [entry for entry in entries if entry.cause != Cause.ARITHMETIC]
        return others + left + [self._as_host_work(entry, in_model) for entry in python]

    def _estimate(
        self, moments: Intervals, steps: np.ndarray, close: Intervals, lenders: np.ndarray, in_model: bool
    ) -> list[Entry]:
        """For one phase of some steps of one kind. `close` is that phase in the examined steps `lenders`."""
        run = self.run
        if not close:
            return self._unexamined(moments, in_model)
        rest = moments - close
        found = self._split(close, rest, in_model)
        if not rest:
            return found if moments else []
        # Light steps have the true length, without the cost of detail.
        is_light = steps & ~run.steps.detailed[run.steps.steady]
        light = moments & run.cover(is_light)
        detailed = scaled(found, self._at_work(moments - light) / max(self._at_work(close), 1))
        if not (talking := light & self.collectives):
            return detailed + self._carried_over(found, lenders, is_light, self._at_work(light))
        # Collectives are known in every step, and differ from one to the next. Only the work that runs
        # beside them has to be taken from the known steps.
        own = [entry for entry in found if entry.cause not in _ACROSS_RANKS]
        beside = (close & self.collectives).total - time_of(found, *_ACROSS_RANKS)
        hidden = min(round(beside * is_light.sum() / lenders.sum()), talking.total)
        exposed = scaled(self._communication(talking), 1 - hidden / talking.total)
        working = self._at_work(light - talking) + hidden
        return detailed + exposed + self._carried_over(own, lenders, is_light, working)

    def _carried_over(
        self, found: list[Entry], is_known: np.ndarray, is_light: np.ndarray, light: int
    ) -> list[Entry]:
        """The split of the known steps, stretched over the `light` nanoseconds.

        Dispatch is measured without waits for a CPU, so it must not stretch or shrink with them. It stays
        the same for each step, as far as the waits with no known place can explain the difference in length.
        """
        whole, dispatch = max(time_of(found), 1), time_of(found, Cause.DISPATCH)
        waits = self.run.in_line_somewhere
        least = (light - waits[is_light].sum()) / whole
        most = light / max(whole - waits[is_known].sum(), dispatch, 1)
        factor = min(max(is_light.sum() / is_known.sum(), least), most)
        calling = scaled((own for own in found if own.cause == Cause.DISPATCH), float(factor))
        rest = [own for own in found if own.cause != Cause.DISPATCH]
        # The other entries stretch no further than the whole, or a brief one would get all of a wait.
        left = light - time_of(calling)
        rest = scaled(rest, min(left / max(time_of(rest), 1), light / whole))
        return calling + rest + spread(Cause.CPU, round(left - time_of(rest)), [])

    def _unexamined(self, moments: Intervals, in_model: bool) -> list[Entry]:
        """Stacks show a wait, and whose code ran. They cannot show what a model's operators did."""
        found = self._by_samples(moments, in_model, True)
        if not in_model:
            return found
        guessed = (Cause.ARITHMETIC, Cause.DISPATCH)
        return [replace(own, cause=Cause.UNRECORDED) if own.cause in guessed else own for own in found]

    def _split(self, moments: Intervals, alike: Intervals, in_model: bool) -> list[Entry]:
        """For moments whose operators are known. A few steps have few samples, so those of the `alike`
        moments help to place their time.
        """
        store, near = self.run.store, self.operators.near(moments)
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
            ours = int(operators.ours[chosen].sum())
            time = int(operators.dispatch[chosen].sum()) + self._net(glue)
            seen = self._issuers(operators.cover(tiny), int(tiny.sum()), glue, alike)
            if in_loop and tiny.any() and not seen:
                seen = [own for own in self._seen(moments) + others if is_called_by_backward(store, own)]
            found += spread(Cause.DISPATCH, max(time - ours, time / 2), seen, in_loop=in_loop)
        aside = here & (not in_model and self._is_no_part_of_the_model[near])
        for chosen in (here & ~aside, aside):
            large = chosen & (operators.arithmetic > operators.dispatch)
            seen = self.run.samples.within(self.tracks, operators.cover(large) & moments, in_operators=True)
            if alike:  # one sample must not decide for many steps, so `_with_python` does
                seen = [own for own in seen if own.state != SampleState.PYTHON]
            time = int(operators.arithmetic[chosen].sum())
            if large.any() and 2 * total(seen) < time:
                seen += [own for own in others if own.state in (SampleState.OPERATOR, SampleState.NATIVE)]
            if chosen is aside and large.any():
                seen = self._by_line(seen, operators.cover(large))
            for entry in spread(Cause.ARITHMETIC, time, seen):
                if chosen is aside:
                    entry = self._as_host_work(entry, in_model)
                elif entry.seen and entry.seen.state == SampleState.PYTHON and not self.run.is_imported:
                    # Hooks and tensor subclasses run Python inside an operator.
                    python = min(entry.time, entry.seen.weight)
                    cause = Cause.DISPATCH if is_calling_a_graph(store, entry.seen) else Cause.HOST
                    found.append(replace(entry, cause=cause, time=python))
                    entry = replace(entry, time=entry.time - python)
                found.append(entry)
        return found + self._by_samples(gaps, in_model, False, self._in_gaps(gaps, moments, others, found))

    def _by_line(self, seen: list[Activity], running: Intervals) -> list[Activity]:
        """Only its line tells input from other work. A short run has few samples, but tensors have lines."""
        times = running.end - running.start - self._preemptions.within(running.start, running.end)
        return held_to(seen, allocating(self.run.store, self.tracks, running, times), float(times.sum()))

    def _in_gaps(
        self, gaps: Intervals, moments: Intervals, others: list[Activity], booked: list[Entry]
    ) -> list[Activity]:
        """The stacks of the gaps between operators, with those of `others` that no operator explains."""
        seen = self._seen(gaps)
        if not others or (seen and 5 * self._at_work(gaps) < 4 * self._at_work(moments)):
            return seen
        # Arithmetic is seen as native code. Dispatch is partly that, and partly Python.
        per_ns = total(others) / max(self._at_work(moments), 1)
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
            names = names_in_role(run.store, NameRole.MATRIX)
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
        self.communicating |= exposed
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
            has_nodes = run.is_imported and bool(len(self.operators.start) or run.engine.busy)
            is_blind = in_model and (hides_operators or not (has_eager or has_nodes))
            working = moments if is_blind else moments & run.engine.busy
            # Only within a step is a gap between operators known to hold the loop up.
            is_in_a_loop = run.steps.count or not run.is_imported
            rest = Cause.HOST if (has_eager and is_in_a_loop) or seen else Cause.UNRECORDED
            if in_model and run.samples and not seen:  # too brief for a sample
                rest = Cause.DISPATCH
            return (
                found
                + spread(Cause.ARITHMETIC, self._at_work(working), [])
                + spread(rest, self._at_work(moments - working), seen)
            )
        for entry in spread(Cause.HOST, self._net(moments), seen):
            state = entry.seen and entry.seen.state
            is_blind = in_model and (hides_operators or not has_eager)
            if entry.seen and state == SampleState.NATIVE and run.engine.busy:
                # An engine that works on other threads is waited for wherever its result is read.
                is_blind |= function_of(run.store, entry.seen.frames[-1]).has(FileRole.ENGINE)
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
        feeds = not in_model and entry.seen and self.feeding.feeds(entry.seen)
        return replace(entry, cause=Cause.INPUT if feeds else Cause.HOST)

    def _net(self, moments: Intervals) -> float:
        """Without what tracing every call cost, which would make any Python code look slow."""
        (start, calls), time = self._traced_calls, self._at_work(moments)
        return max(time - thresholds.CALL_COST_NS * float(calls[moments.contains(start)].sum()), time / 10)

    @cached_property
    def _traced_calls(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.run.steps.steady_window
        start, calls = self.run.store.columns(
            f"SELECT min(start), count(*) FROM calls WHERE {one_of('track', self.tracks)} "
            f"AND {not self.run.is_imported} GROUP BY start // {max((high - low) // 500_000, 10_000)}"
        ).values()
        return start, calls
