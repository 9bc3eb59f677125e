"""Whether code outside the model makes its input: whether the result of its line reaches the model's call."""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import takewhile

import numpy as np

from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.run.stacks import passes_through
from opscope.analysis.run.stages import find_stages
from opscope.analysis.verdict.budget.culprits import (
    Activity,
    above_the_model,
    total,
    users_frames,
)
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.samples import allocating
from opscope.formats.kinds import Phase, SampleState
from opscope.formats.notes import Dataflow
from opscope.reading.tables.dimensions import Frame
from opscope.reading.tables.roles import FileRole


class Feeding:
    def __init__(self, run: Run) -> None:
        self._run = run
        functions = run.store.dimensions.functions
        numbers = {(function.file, function.line): number for number, function in functions.items()}
        self._notes = {
            numbers[key]: note
            for note in run.process.read(Dataflow)
            if (key := (note.file, note.line)) in numbers
        }
        self._feeders: dict[int, set[int]] = {}

    @cached_property
    def call_frames(self) -> set[Frame]:
        """Those that lead to the model, the libraries' too."""
        run = self._run
        sampled: list[Activity] = []
        exact: list[Activity] = []
        # One thread's call of the model says nothing of what another does meanwhile.
        for tracks in run.lanes:
            forward = run.during(Phase.FORWARD, tracks) - run.steps.interruptions["evaluate"]
            forward &= union(run.steps.start[:1], [2**62])
            sampled += run.samples.within(tracks, forward)
            exact += allocating(run.store, tracks, forward & run.cover(slice(8)))
        # A stack is read a moment after its time and state, so it has to show itself that it is in a model.
        # Only for an engine, which has no such frames, must the state do.
        shown = [own for own in sampled if passes_through(run.store, own.frames, FileRole.MODULE_CALL)]
        if 2 * total(shown) <= total(sampled):
            shown += [own for own in sampled if own.state == SampleState.OPERATOR]
        seen: Counter[Frame] = Counter()
        sure: set[Frame] = set()
        stacks = [above_the_model(run.store, own) for own in shown + exact]
        for own in stacks:
            if own.end is None:
                sure.update(own.frames)
            else:
                seen.update(dict.fromkeys(own.frames, len(own.end)))
        # The thread runs on while its frames are read, so one sample may have a line from after the call.
        sure.update(frame for frame, count in seen.items() if count > 1)
        settled = {frame.function for frame in sure}

        def may_lead_there(frame: Frame) -> bool:
            return frame in sure or frame.function not in settled

        # What such a line calls does not lead to the model either.
        return {frame for own in stacks for frame in takewhile(may_lead_there, own.frames)} | sure

    @cached_property
    def call_lines(self) -> dict[int, set[int]]:
        """For each function of the user's that leads to the model, the lines that do."""
        run = self._run
        lines: defaultdict[int, set[int]] = defaultdict(set)
        for frame in users_frames(run.store, list(self.call_frames)):
            lines[frame.function].add(frame.line)
        for function, note in self._notes.items() if run.steps.basis == "model" else ():
            lines[function].add(note.at or 0)
        return dict(lines)

    @cached_property
    def _after_generating(self) -> Intervals:
        """From a prompt that training generates from, until it learns from the result."""
        run = self._run
        prefill = find_stages(run.store, run.steps).get("prefill") if run.trains and run.steps.count else None
        if not prefill:
            return union()
        learning = np.append(run.during(Phase.BACKWARD).start, run.end.max())
        return union(prefill.start, learning.take(np.searchsorted(learning, prefill.start), mode="clip"))

    @cached_property
    def _learning(self) -> Intervals:
        return self._run.during(Phase.BACKWARD) | self._run.during(Phase.OPTIMIZER)

    def feeds(self, activity: Activity) -> bool:
        # Choosing tokens and scoring them works on the model's output.
        if activity.end is not None and 2 * self._after_generating.contains(activity.end - 1).sum() > len(
            activity.end
        ):
            return False
        shared = [frame for frame in activity.frames if frame.function in self.call_lines]
        if not shared:
            return False
        _, function, line = shared[-1]
        if line in self.call_lines[function]:
            return self._is_argument(activity)
        if function not in self._notes:  # as in older captures: it feeds the call if it stands before it
            return line < min(self.call_lines[function])
        if function not in self._feeders:
            self._feeders[function] = self._trace_back(function, self.call_lines[function])
        # Choosing the next token feeds the model too, but is no input: it is made from the last result.
        return line in self._feeders[function] and (
            self._run.learns_between_calls or not self.needs_the_result(activity)
        )

    def needs_the_result(self, activity: Activity) -> bool:
        """Whether its line uses what the model's call gave, so that it cannot be done ahead of time."""
        for _, function, line in [own for own in activity.frames if own.function in self.call_lines][-1:]:
            if function in self._notes:
                return bool(self._trace_back(function, {line}) & self.call_lines[function])
        return False

    def _trace_back(self, function: int, lines: set[int]) -> set[int]:
        uses = dict(self._notes[function].uses)
        found, waiting = set[int](), list(lines)
        while waiting:
            new = set(uses.get(waiting.pop(), ())) - found
            found |= new
            waiting += new
        return found

    def _is_argument(self, activity: Activity) -> bool:
        """On the call's own line, `model(prepare(x))` runs before it and `report(model(x))` after."""
        forward = self._run.during(Phase.FORWARD)
        if activity.end is None or not forward:
            return False
        # With nothing between two calls, only a wait is plainly for an argument.
        if not self._run.learns_between_calls:
            return activity.state == SampleState.WAITING
        following = np.searchsorted(forward.start, activity.end).clip(max=len(forward) - 1)
        is_last_before = self._learning.within(activity.end, forward.start[following]) == 0
        return bool(2 * is_last_before.sum() > len(following))
