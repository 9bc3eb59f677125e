"""Which steps of a run were recorded in detail, and what recording cost."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.run.step_kinds import Sample, balanced
from opscope.analysis.run.steps import find_steps
from opscope.analysis.run.switches import detailed_windows
from opscope.reading.tables.store import Store
from opscope.units import counted, format_share, format_time

LEAST_UNKNOWN = 0.1  # of the steady time; any long run has a few odd steps without detail


class Coverage(NamedTuple):
    """The counts of the process that has detail from the smallest share of its steps."""

    steps: int
    detailed_steps: int


def coverage(store: Store) -> Coverage:
    found = [Coverage(steps.count, steps.detailed_count) for steps in find_steps(store)]
    return min(found, key=lambda own: (own.detailed_steps / own.steps, -own.steps), default=Coverage(0, 0))


def light_stretches(store: Store) -> dict[int, Intervals]:
    """When detail was off, for each process that has such a time."""
    found = {
        steps.process: steps.cover(~steps.detailed)
        for steps in find_steps(store)
        if steps.detailed_count < steps.count
    }
    for process, _ in store.dimensions.processes.items():
        if (windows := detailed_windows(store, process)) is not None:
            found[process] = union([0], [2**62]) - windows
    return found


def coverage_note(store: Store, is_weighted: bool = True) -> str | None:
    """Says how much of the run has detail. None if all of it has."""
    steps, detailed = coverage(store)
    if detailed < steps:
        source = f"detail from {detailed:,} of {counted(steps, 'step')}"
        if is_weighted and balanced(store, None):
            source += ", each weighted by how common its kind is"
    elif light := [
        p for n, p in store.dimensions.processes.items() if detailed_windows(store, n) is not None
    ]:
        source = "detail from only a part of " + (
            "the run" if not light[0].is_child else "the child processes"
        )
    else:
        return None
    return (
        f"Operators, layers and self times: {source}. Steps and the totals of your spans cover the whole "
        "run. `--detail all` records every operator."
    )


def unknown_note(sample: Sample) -> str | None:
    """Warns if much of the time is in steps that no detailed step is like."""
    if sample.unknown_share < LEAST_UNKNOWN:
        return None
    steps, unknown = sample.steps, sample.unknown
    length = float(np.average(steps.true_dur[unknown], weights=steps.stands_for[unknown]))
    return (
        f"No detailed step is like {counted(round(steps.stands_for[unknown].sum()), 'step')} of about "
        f"{format_time(length / 1000)}, from step "
        f"{steps.number[unknown][0]:,} on. They take {format_share(sample.unknown_share)} of the time, and "
        "their operators and layers are unknown. Record some of them with --steps, or all with --detail all."
    )


def cost_note(store: Store) -> str | None:
    """Says what recording cost, where light steps show what the detailed ones would have taken."""
    found = [steps for steps in find_steps(store) if steps.detailed_cost is not None]
    if not found:
        return None
    steps = max(found, key=lambda steps: steps.detailed_cost or 0)
    each = steps.end - steps.start - steps.interrupted
    wall, ours = float(each @ steps.stands_for), int((each - steps.true_dur).sum())
    return (
        f"opscope's own cost, left out of step times: {format_time(ours / 1000)}, or "
        f"{ours / max(wall, 1):.1%} of the steps. "
        f"Detail made a step {steps.detailed_cost or 0:.0%} longer."
    )
