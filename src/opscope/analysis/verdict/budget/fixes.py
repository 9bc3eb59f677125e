"""The part of an entry's time that its usual fix takes away."""

from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause, Entry, scaled, time_of
from opscope.analysis.verdict.budget.run import Run
from opscope.formats.kinds import Phase
from opscope.formats.notes import OptimizerSteps


def what_goes(budget: Budget, entries: list[Entry], part: float | None = None) -> list[Entry]:
    """The entries, each with only the time that goes: that `part` of it, if one is given."""
    recurring = [entry for entry in entries if not entry.is_once]
    if part is not None:
        return scaled(recurring, part)
    if budget.run.could_batch_its_calls or not time_of(recurring, Cause.DISPATCH):
        return recurring
    compiling, fusing = _saved_by_compiling(budget), can_fuse(budget.run)
    updating = compiling if fusing is None else float(fusing)

    def part_of(entry: Entry) -> float:
        if entry.cause != Cause.DISPATCH:
            return 1
        # Operations on whole tensors replace a loop altogether.
        return updating if entry.in_optimizer else 1 if entry.in_loop else compiling

    return [own for entry in recurring for own in scaled([entry], part_of(entry))]


def can_fuse(run: Run) -> bool | None:
    """Whether an optimizer's update could be one operator. None if the recording does not say."""
    notes = run.process.read(OptimizerSteps)
    return any(own.can_fuse for own in notes) if notes else None


def _saved_by_compiling(budget: Budget) -> float:
    run = budget.run
    passes = max(int(run.moments.contains(run.during(Phase.BACKWARD).start).sum()) / len(run.start), 1)
    floor = min(passes * thresholds.FEWEST_OPERATORS / max(budget.operators_per_step, 1), 1)
    return (1 - floor) * (1 - thresholds.COMPILED_DISPATCH)
