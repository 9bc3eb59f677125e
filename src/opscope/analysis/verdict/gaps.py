"""What a verdict could not check, and what may have distorted it."""

from collections.abc import Iterator

from opscope.analysis.run.coverage import LEAST_UNKNOWN, unknown_note
from opscope.analysis.run.intervals import union
from opscope.analysis.run.steps import NO_STEPS
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause, time_of
from opscope.analysis.verdict.budget.other_ranks import unpaired_of
from opscope.analysis.verdict.findings.choosing import is_judged
from opscope.analysis.verdict.findings.steady_work import SteadyWork
from opscope.units import counted, format_share

_NEEDS = {
    "allocations": "the growth of tensors (no tensor memory)",
    "layer_calls": "single layers (none were recorded)",
    "spans": "dispatch (no operators)",
    "samples": "what threads wait for, and the lines of host work (no sampled stacks)",
}
_TRACED_OPERATOR_NS, _TRACED_CALL_NS = 2000, 500  # about what torch.profiler adds to each


def describe_gaps(steady: SteadyWork) -> Iterator[str]:
    budget, run, store = steady.budget, steady.budget.run, steady.budget.run.store
    missing = [what for table, what in _NEEDS.items() if not store.row_counts[table]]
    if not run.steps.count:
        yield NO_STEPS
    elif store.row_counts["allocations"] and len(run.start) < thresholds.LEAST_GROWTH_STEPS:
        missing.append(f"memory growth (it needs {thresholds.LEAST_GROWTH_STEPS} steady steps)")
    arithmetic = time_of(budget.entries, Cause.ARITHMETIC) / budget.total
    if run.steps.count and arithmetic >= thresholds.LEAST_GAIN and not steady.works:
        missing.append("the speed of operators (no steady step has their shapes)")
    if missing:
        yield f"Not checked: {'; '.join(missing)}."
    if time_of(budget.entries, Cause.UNEXPLAINED) >= LEAST_UNKNOWN * budget.total:
        yield f"Some waits could not be followed, and have no gain: {_why_not_followed(budget)}"
    for cause in (Cause.INPUT, Cause.HOST, Cause.BLOCKED) if budget.has_clients else ():
        is_large = time_of(budget.entries, cause) >= thresholds.LEAST_GAIN * budget.total
        if is_large and not is_judged(budget, cause):
            yield f"The share of {cause.value} rests on too few samples to be judged. Record more requests."
    # Stacks account for a step that is long outside the model, detailed or not.
    if run.device or time_of(budget.entries, Cause.UNRECORDED) >= LEAST_UNKNOWN * budget.total:
        yield from filter(None, [unknown_note(budget.run.sample)])
    if (queued := time_of(budget.entries, Cause.CPU) / budget.total) >= thresholds.LEAST_GAIN:
        lanes, cpus = len(run.lanes), run.process.info.get("cpus") or 0
        at_once = (run.end - run.start).sum() / max(union(run.start, run.end).total, 1)
        why = (
            f"{lanes} of its threads take steps on {counted(cpus, 'CPU')}"
            if cpus and 1 - cpus / at_once > queued / 2
            else "the machine is busy"
        )
        note = f"The program stood in line for a CPU {format_share(queued)} of the time: {why}."
        if (threads := run.thread_pool.threads) > 1 and not run.device:
            note += (
                f" Its {threads} compute threads spin while one of them has no CPU, which looks like slow "
                "arithmetic. Fewer can be many times quicker there: try torch.set_num_threads()."
            )
        yield note
    if run.process.info.get("format") == "kineto":
        ((added,),) = store.rows(
            f"SELECT {_TRACED_OPERATOR_NS} * (SELECT count(*) FROM spans WHERE {run.on_its_threads}) "
            f"+ {_TRACED_CALL_NS} * (SELECT count(*) FROM calls WHERE {run.on_its_threads})"
        )
        if added >= thresholds.LEAST_GAIN * budget.total:
            yield (
                f"torch.profiler itself may have taken {format_share(min(added / budget.total, 1))} of the "
                "host's time, by the number of its events. Without it, host work and device idle time are "
                "smaller."
            )


def _why_not_followed(budget: Budget) -> str:
    if budget.peers and unpaired_of(budget.run):
        return "batched sends and receives lack their peers here. Record every rank with `opscope run`."
    if budget.run.has_waits:
        return "what ended them was not recorded. Record the thread or process on the other side too."
    return "this recording does not say who waits for whom. Record the program again."
