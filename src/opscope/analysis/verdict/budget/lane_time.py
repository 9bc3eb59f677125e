"""Gives some moments of one lane to causes: by its operators where those are known, and else by samples."""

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
from opscope.analysis.verdict.budget.entry import Cause, Entry, spread, time_of
from opscope.analysis.verdict.budget.feeding import Feeding
from opscope.analysis.verdict.budget.operators import Operators
from opscope.analysis.verdict.budget.python_in_operators import has_too_much_python, split_arithmetic
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.samples import allocating, held_to
from opscope.formats.kinds import LayerCall, Phase, SampleState
from opscope.reading.tables.roles import FileRole, NameRole


class LaneTime:
    """For threads that take steps one after another."""

    def __init__(
        self, run: Run, tracks: list[int], operators: Operators, feeding: Feeding, peers: list[Run]
    ) -> None:
        self.run, self.tracks, self.operators = run, tracks, operators
        self.feeding, self.peers = feeding, peers
        self.collectives = other_ranks.in_collectives(run)
        self.communicating = union()  # the part of those that has been found on the path
        self._preemptions = run.preemptions.of(tracks)

    def preempted(self, moments: Intervals) -> list[Entry]:
        """What the other entries for these moments have left out. Call it after them."""
        return spread(Cause.CPU, self._preemptions.during(moments - self.communicating), [])

    def at_work(self, moments: Intervals) -> int:
        return moments.total - self._preemptions.during(moments)

    def seen(self, moments: Intervals) -> list[Activity]:
        return self.run.samples.within(self.tracks, moments)

    def unexamined(self, moments: Intervals, in_model: bool) -> list[Entry]:
        """Stacks show a wait, and whose code ran. They cannot show what a model's operators did."""
        found = self.by_samples(moments, in_model, True)
        if not in_model:
            return found
        guessed = (Cause.ARITHMETIC, Cause.DISPATCH)
        return [replace(own, cause=Cause.UNRECORDED) if own.cause in guessed else own for own in found]

    def split(self, moments: Intervals, alike: Intervals, in_model: bool) -> list[Entry]:
        """For moments whose operators are known. A few steps have few samples, so those of the `alike`
        moments help to place their time.
        """
        store, near = self.run.store, self.operators.near(moments)
        operators = Operators._make(column[near] for column in self.operators)
        others = self.seen(alike) if alike else []
        here = moments.contains(operators.start)
        gaps = moments - operators.cover()
        found = self.communication(gaps)
        gaps -= self.collectives
        for in_loop in (True, False):
            chosen = operators.is_eager & (operators.in_loop == in_loop)
            glue = operators.glue(chosen) & gaps
            gaps -= glue
            chosen &= here
            tiny = chosen & (operators.arithmetic < operators.dispatch)
            ours = int(operators.ours[chosen].sum())
            time = int(operators.dispatch[chosen].sum()) + self.net(glue)
            seen = self._issuers(operators.cover(tiny), int(tiny.sum()), glue, alike)
            if in_loop and tiny.any() and not seen:
                seen = [own for own in self.seen(moments) + others if is_called_by_backward(store, own)]
            found += spread(Cause.DISPATCH, max(time - ours, time / 2), seen, in_loop=in_loop)
        aside = here & (not in_model and self._is_no_part_of_the_model[near])
        for chosen in (here & ~aside, aside):
            large = chosen & (operators.arithmetic > operators.dispatch)
            seen = self.run.samples.within(self.tracks, operators.cover(large) & moments, in_operators=True)
            if alike:  # one sample must not decide for many steps, so `with_python` does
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
        return found + self.by_samples(gaps, in_model, False, self._in_gaps(gaps, moments, others, found))

    def _by_line(self, seen: list[Activity], running: Intervals) -> list[Activity]:
        """Only its line tells input from other work. A short run has few samples, but tensors have lines."""
        times = running.end - running.start - self._preemptions.within(running.start, running.end)
        return held_to(seen, allocating(self.run.store, self.tracks, running, times), float(times.sum()))

    def _in_gaps(
        self, gaps: Intervals, moments: Intervals, others: list[Activity], booked: list[Entry]
    ) -> list[Activity]:
        """The stacks of the gaps between operators, with those of `others` that no operator explains."""
        seen = self.seen(gaps)
        if not others or (seen and 5 * self.at_work(gaps) < 4 * self.at_work(moments)):
            return seen
        # Arithmetic is seen as native code. Dispatch is partly that, and partly Python.
        per_ns = total(others) / max(self.at_work(moments), 1)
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
            return self.seen(glue)
        backward = self.run.during(Phase.BACKWARD)
        moments = (tiny | glue) - backward
        made = allocating(self.run.store, self.tracks, moments)
        # Views and updates in place make no tensors.
        return made if 4 * total(made) >= count else self.seen(moments) or self.seen(alike - backward) or made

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

    def communication(self, moments: Intervals) -> list[Entry]:
        exposed = moments & self.collectives
        self.communicating |= exposed
        return other_ranks.split_communication(self.run, exposed, self.peers) if exposed else []

    def by_samples(
        self, moments: Intervals, in_model: bool, hides_operators: bool, seen: list[Activity] | None = None
    ) -> list[Entry]:
        if not moments:
            return []
        run, has_eager = self.run, bool(self.operators.is_eager.any())
        found = self.communication(moments)
        moments -= self.collectives
        seen = self.seen(moments) if seen is None else seen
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
                + spread(Cause.ARITHMETIC, self.at_work(working), [])
                + spread(rest, self.at_work(moments - working), seen)
            )
        for entry in spread(Cause.HOST, self.net(moments), seen):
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

    def net(self, moments: Intervals) -> float:
        """Without what tracing every call cost, which would make any Python code look slow."""
        (start, calls), time = self._traced_calls, self.at_work(moments)
        return max(time - thresholds.CALL_COST_NS * float(calls[moments.contains(start)].sum()), time / 10)

    @cached_property
    def _traced_calls(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.run.steps.steady_window
        start, calls = self.run.store.columns(
            f"SELECT min(start), count(*) FROM calls WHERE {one_of('track', self.tracks)} "
            f"AND {not self.run.is_imported} GROUP BY start // {max((high - low) // 500_000, 10_000)}"
        ).values()
        return start, calls

    def with_python(self, entries: list[Entry], moments: Intervals, in_model: bool) -> list[Entry]:
        """A graph's kernels may hold the GIL, and an engine's work goes on beside the program's Python."""
        run, is_eager = self.run, self.operators.is_eager
        if run.is_imported or run.engine.busy or not (is_eager.any() and is_eager.all()):
            return entries
        if not has_too_much_python(entries, seen := self.seen(moments)):
            return entries
        left, python = split_arithmetic(entries, seen, allocating(run.store, self.tracks, moments))
        others = [entry for entry in entries if entry.cause != Cause.ARITHMETIC]
        return others + left + [self._as_host_work(entry, in_model) for entry in python]
