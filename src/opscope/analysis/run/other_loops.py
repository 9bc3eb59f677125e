"""Loops over a model's calls that are no steps, such as prediction after training."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.run.phases import Phases
from opscope.analysis.run.step_calls import STEPS_OF_A_STAGE, is_call_of_a_model
from opscope.analysis.run.steps import Steps
from opscope.formats.kinds import Phase
from opscope.reading.tables.store import Store


class Loop(NamedTuple):
    model: str
    side: str  # "before" or "after" the steps
    track: int
    calls: Intervals
    between: Intervals  # from each call to the next

    @property
    def time(self) -> int:
        return self.calls.total + self.between.total


def other_loops(store: Store, steps: Steps, phases: Phases) -> Iterator[Loop]:
    """The longest on each side. What comes before training's first backward pass is in its first step."""
    learning = phases.start[np.isin(phases.phase, [Phase.BACKWARD, Phase.OPTIMIZER])]
    first = learning[0] if steps.basis == "optimizer" else steps.start[0]
    names = store.dimensions.names
    is_call = is_call_of_a_model(store, phases) & np.isin(phases.track, steps.track) & (phases.name > 0)
    # If the steps go on calling a model, its first calls are their warm-up, as a policy's first rollout is.
    goes_on = np.isin(phases.name, phases.name[is_call & (phases.end > first)])
    sides = {"before": (phases.end <= first) & ~goes_on, "after": phases.start >= steps.end.max()}
    for side, is_there in sides.items():
        if not len(rows := np.flatnonzero(is_call & is_there)):
            continue
        name = int(np.bincount(phases.name[rows], (phases.end - phases.start)[rows]).argmax())
        rows = rows[phases.name[rows] == name]
        rows = rows[phases.track[rows] == phases.track[rows[:1]]]
        if len(rows) < STEPS_OF_A_STAGE:
            continue
        # Thinning leaves gaps in the numbers. The longest pause may hold work that is no part of the loop.
        since, until = phases.end[rows[:-1]], phases.start[rows[1:]]
        follows = np.diff(phases.number[rows]) == 1
        follows[((until - since) * follows).argmax()] = False
        between = union(since[follows], until[follows])
        yield Loop(names[name].name, side, int(phases.track[rows[0]]), phases.cover(rows), between)
