"""What the stepping threads did while the critical path was on them.

Phases are known exactly in every step. Within a phase, the examined steps show what the operators took, and
that split is carried over to the other steps of their kind. Samples say whose code ran in between.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.entry import Cause, Entry, scaled, spread, time_of
from opscope.analysis.verdict.budget.lane_time import LaneTime
from opscope.formats.kinds import Phase

_ACROSS_RANKS = (Cause.COMMUNICATION, Cause.RANK, Cause.BUBBLE)


class OwnTime:
    def __init__(self, lane: LaneTime) -> None:
        self.lane, self.run, self.tracks = lane, lane.run, lane.tracks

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

    def _book(self, cause: Cause, moments: Intervals, rare: int) -> list[Entry]:
        """What only so `rare` a number of steps suffered is in the budget, and is nothing to fix."""
        if not moments:
            return []
        run, found = self.run, []
        once = moments & run.cover(run.unusual(moments)[::-1][:rare])
        for part, is_once in ((once, True), (moments - once, False)):
            seen = run.samples.within(run.threads if cause == Cause.GC else self.tracks, part)
            found += spread(cause, self.lane.net(part) * run.scale(part), seen, is_once=is_once)
        return found

    def _evaluation(self, moments: Intervals) -> list[Entry]:
        """Calls whose results are trained on, as a policy's actions are, are the model's own work. The code
        between such calls makes its input.
        """
        calls = self.run.during(Phase.FORWARD, self.tracks)
        return [
            replace(entry, cause=cause) if entry.seen and self.lane.feeding.feeds(entry.seen) else entry
            for part, cause in ((moments & calls, Cause.ARITHMETIC), (moments - calls, Cause.INPUT))
            for entry in spread(
                Cause.EVALUATION, self.lane.at_work(part) * self.run.scale(part), self.lane.seen(part)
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
                found = self.lane.unexamined(part, in_model)
            if is_once := bool(rarity[steps][0] == 2):
                usual -= part
            entries += [replace(e, is_once=e.is_once or is_once) for e in scaled(found, run.scale(part))]
        if usual - run.examined:
            once = [entry for entry in entries if entry.is_once]
            entries = once + self.lane.with_python(
                [own for own in entries if not own.is_once], usual, in_model
            )
        return entries + self.lane.by_samples(between, in_model, not self.run.examined)

    @cached_property
    def _is_its_step(self) -> np.ndarray:
        return np.isin(self.run.steps.track[self.run.steps.steady], self.tracks)

    def _borrowed(
        self, moments: Intervals, steps: np.ndarray, lenders: np.ndarray, lanes: dict["OwnTime", Intervals]
    ) -> list[Entry]:
        """For steps of a kind that only other threads took in detail."""
        other = max(lanes, key=lambda own: np.count_nonzero(own._is_its_step & lenders))
        lenders = lenders & other._is_its_step
        if not (close := lanes[other] & self.run.cover(lenders)):
            return self.lane.unexamined(moments, True)
        found = other.lane.split(close, union(), True)
        return self._carried_over(found, lenders, steps, self.lane.at_work(moments))

    def _estimate(
        self, moments: Intervals, steps: np.ndarray, close: Intervals, lenders: np.ndarray, in_model: bool
    ) -> list[Entry]:
        """For one phase of some steps of one kind. `close` is that phase in the examined steps `lenders`."""
        run = self.run
        if not close:
            return self.lane.unexamined(moments, in_model)
        rest = moments - close
        found = self.lane.split(close, rest, in_model)
        if not rest:
            return found if moments else []
        # Light steps have the true length, without the cost of detail.
        is_light = steps & ~run.steps.detailed[run.steps.steady]
        light = moments & run.cover(is_light)
        detailed = scaled(found, self.lane.at_work(moments - light) / max(self.lane.at_work(close), 1))
        if not (talking := light & self.lane.collectives):
            return detailed + self._carried_over(found, lenders, is_light, self.lane.at_work(light))
        # Collectives are known in every step, and differ from one to the next. Only the work that runs
        # beside them has to be taken from the known steps.
        own = [entry for entry in found if entry.cause not in _ACROSS_RANKS]
        beside = (close & self.lane.collectives).total - time_of(found, *_ACROSS_RANKS)
        hidden = min(round(beside * is_light.sum() / lenders.sum()), talking.total)
        exposed = scaled(self.lane.communication(talking), 1 - hidden / talking.total)
        working = self.lane.at_work(light - talking) + hidden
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
