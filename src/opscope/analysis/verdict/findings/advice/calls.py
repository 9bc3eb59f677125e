"""The words for the cost of calling a model, and of compiling it."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause, time_of
from opscope.analysis.verdict.budget.fixes import can_fuse, what_goes
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.advice.words import Words
from opscope.analysis.verdict.findings.calls import package_of
from opscope.formats.kinds import Phase
from opscope.formats.notes import Recompile
from opscope.units import counted

_ABOUT_SHAPES = re.compile(r"size|shape|stride|\w\[\d[\d, ]*\] to ")
_LARGER_BATCH = "Do more in each call: use a larger batch."
_COMPILE = {"torch": "Compile the model with torch.compile.", "mxnet": "Call hybridize() on the model."}
_FUSE = {
    True: " Pass fused=True to the optimizer.",
    None: " Pass fused=True to the optimizer, if it takes that, as Adam, AdamW and SGD do.",
    False: "",
}


def is_mostly_dispatch(budget: Budget) -> bool:
    """Of the program's own time: a busy machine does not make its operators any larger."""
    own = budget.total - time_of(budget.entries, Cause.CPU)
    return time_of(budget.entries, Cause.DISPATCH) >= thresholds.MOSTLY_DISPATCH * own > 0


def dispatch(words: Words) -> Finding:
    budget, count = words.budget, round(words.budget.operators_per_step)
    names = np.concatenate([own.name[own.is_eager] for own in budget.operators])
    if not len(names):
        return _calls_without_operators(words)
    weights = np.concatenate([own.weight[own.is_eager] for own in budget.operators])
    commonest = words.store.dimensions.names[int(np.bincount(names, weights).argmax())].name
    evidence = f"{counted(count, 'operator')} run in that time, most often {commonest}."
    evidence += f" {words.name} is called from {words.part.caller}." if words.part.caller else ""
    is_estimate = budget.run.could_batch_its_calls
    can_compile = words.framework in _COMPILE and not words.run.during(Phase.COMPILE)
    gone = what_goes(budget, words.part.entries)
    in_loop = time_of(entry for entry in gone if entry.in_loop)
    rest = time_of(entry for entry in gone if not (entry.in_loop or entry.in_optimizer))
    if budget.run.could_batch_its_calls:
        advice = "Call the model on many inputs at once, as one batch."
        evidence += " Batches speed the arithmetic up too, which the gain leaves out."
    elif 2 * in_loop > time_of(gone):
        advice = f"Replace the loop in or around {words.name} with operations on whole tensors."
        if rest >= thresholds.LEAST_OF_SEVERAL * budget.total:  # the gain counts that too
            second = _COMPILE[words.framework] if can_compile else _LARGER_BATCH
            advice += f" Then {second[0].lower()}{second[1:]}"
    elif not can_compile or is_mostly_dispatch(budget):
        advice = _LARGER_BATCH
    else:
        advice, is_estimate = _COMPILE[words.framework], True
    if updating := _in_the_optimizer(budget):
        evidence += f" The optimizer's update has {updating:,} of them."
        advice += _FUSE[can_fuse(words.run)]
    per_step = count if words.run.steps.count else None
    finding = words.finding(
        "dispatch-bound", "Calling tiny operators", evidence, advice, operators_per_step=per_step
    )
    # What compiling or batching saves is an estimate, and no upper bound.
    return replace(finding, is_at_most=finding.is_at_most and not is_estimate)


def _in_the_optimizer(budget: Budget) -> int:
    """The operators of a step's update, if they are worth a fix.

    Compiling the model leaves them as they are.
    """
    run = budget.run
    update = run.during(Phase.OPTIMIZER) - run.during(Phase.FORWARD)
    count = budget.count_per_step(lambda operators: update.contains(operators.start))
    is_slow = (update & run.moments).total >= thresholds.LEAST_OF_SEVERAL * run.moments.total
    return round(count) if is_slow and count >= thresholds.LOOP_CALLS else 0


def _calls_without_operators(words: Words) -> Finding:
    """The model is compiled, or its operators were not recorded."""
    library = words.library()
    evidence = f"That is the cost of calling the model{f', mostly in {library}' if library else ''}."
    advice = _LARGER_BATCH
    if words.framework == "jax":
        advice = "Do more in each call: run many steps in one jitted call, with jax.lax.scan."
    return words.finding("dispatch-bound", "Making tiny calls", evidence, advice, operators_per_step=None)


def compiling(words: Words) -> Finding:
    run = words.run
    notes = [n for n in run.process.read(Recompile) if n.time_ns is None or n.time_ns >= run.start[0]]
    steps = int(np.count_nonzero(run.per_step(run.during(Phase.COMPILE))))
    # A server's other threads compile for steps too.
    evidence = f"{counted(steps, 'step')} compiled." if steps else ""
    advice = "Build the session or compiled function once, outside the loop, and keep it."
    if notes:
        places = [Where(n.function, n.file, n.line) for n in notes]
        where = Counter(places).most_common(1)[0][0]
        reason = dict(zip(places, notes, strict=True))[where].reason.strip()
        evidence += f" The last was because: {reason.splitlines()[0][:200]}" if reason else ""
        # A library's function, such as the `forward` of a Sequential, is found through its caller.
        if where.file and not package_of(where.file):
            words.part = words.part._replace(where=where._replace(rank=run.process.rank))
        if _ABOUT_SHAPES.search(reason):
            advice = "Its inputs change shape: pad or bucket them to a few sizes."
        else:
            advice += " Pass numbers that change as tensors or arrays."
    return words.finding("recompilation", "Compiling again", evidence, advice)
