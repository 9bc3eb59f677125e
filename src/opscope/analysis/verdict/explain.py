"""The verdict on a recording: its time budget, and the parts of that which are worth a fix."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.analysis.run.padding import padding_share, read_padding
from opscope.analysis.run.selection import Window
from opscope.analysis.run.steps import NO_STEPS, find_steps
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import gains, prediction
from opscope.analysis.verdict.budget.causes import Budget, work_out
from opscope.analysis.verdict.budget.entry import Cause, time_of
from opscope.analysis.verdict.budget.other_ranks import time_waiting
from opscope.analysis.verdict.budget.places import Part, as_rows, parts_of
from opscope.analysis.verdict.budget.portions import with_portions
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.waste import WASTE_CHECKS
from opscope.analysis.verdict.endings import Endings, find_endings
from opscope.analysis.verdict.endings.servers import is_server
from opscope.analysis.verdict.explanation import BudgetRow, Explanation, Verdict
from opscope.analysis.verdict.failed_parts import FailedParts
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings import (
    advice,
    copied_pages,
    dominant_layer,
    donation,
    fusion,
    limits,
    memory_growth,
    oversubscription,
    padding,
    precision,
    shared_cpus,
    slow_kernel,
    trends,
    uncompiled,
    unused_graph,
)
from opscope.analysis.verdict.findings.choosing import (
    NO_FINDING,
    is_judged,
    joint_gain,
    without_gain,
    worth_a_fix,
)
from opscope.analysis.verdict.findings.communication import repeated_collectives
from opscope.analysis.verdict.findings.steady_work import SteadyWork
from opscope.analysis.verdict.gaps import describe_gaps
from opscope.analysis.verdict.other_loops import Loop, other_loops
from opscope.analysis.verdict.serving import explain_server
from opscope.analysis.verdict.snapshots import explain_snapshots
from opscope.analysis.verdict.wall import wall_of
from opscope.errors import OpscopeError
from opscope.reading.tables.store import ALL_TIME, Store
from opscope.units import counted, format_share, format_time

_MOST_PROCESSES = 8  # whose own timelines are read; ranks run the same code
_MOST_AFTER_AN_ENDING = 32
_BUDGET = "The time budget"
_CHECKS_OF_ARITHMETIC = {
    "padding": padding,
    "a slow number type": precision,
    "a slow kernel": slow_kernel,
    "copied arguments": donation,
    "a dominant layer": dominant_layer,
    "unfused operators": fusion,
}


def explain(store: Store) -> Explanation:
    failures = store.derived(_failures)
    found = failures.attempt("The verdict", store.derived, _explain)
    return (found or Explanation("not enough data", "", 0)).lacking(failures)


class Prediction(NamedTuple):
    step_us: float
    gain: float


def what_if(store: Store, speedups: Mapping[str, float]) -> Prediction:
    """The mean steady step, and the share saved, if what each name stands for were so many times quicker."""
    budgets = store.derived(_budgets)
    if not budgets:
        why = next(iter(store.derived(_failures)), "This recording has no steps and no operators.")
        raise OpscopeError(f"there is nothing to predict from. {why}")
    gain = prediction.what_if(budgets[0], speedups)
    return Prediction(budgets[0].total / len(budgets[0].run.start) / 1000 * (1 - gain), gain)


def main_budget(store: Store) -> Budget | None:
    """The one that the verdict shows."""
    return next(iter(store.derived(_budgets)), None)


def _failures(store: Store) -> FailedParts:
    return FailedParts()


def _runs(store: Store) -> list[Run]:
    return store.derived(_failures).attempt("The steps", _find_runs, store) or []


def _find_runs(store: Store) -> list[Run]:
    stepping = find_steps(store)
    if store.derived(_endings).findings:  # then the answer is wanted quickly, and the budget comes second
        stepping = stepping[:: -(-len(stepping) // _MOST_AFTER_AN_ENDING) or 1]
    if stepping or store.window != ALL_TIME:
        return [Run.of(store, steps) for steps in stepping]
    return list(filter(None, [Run.without_steps(store)]))


def _endings(store: Store) -> Endings:
    return store.derived(_failures).attempt("How the run ended", find_endings, store) or Endings()


def _budgets(store: Store) -> list[Budget]:
    return store.derived(_failures).attempt(_BUDGET, _work_out_budgets, store) or []


def _work_out_budgets(store: Store) -> list[Budget]:
    """Ranks that wait for each other have one critical path, which the one that waits most sees all of."""
    runs = [run for run in store.derived(_runs) if run.moments]
    ranks = [run for run in runs if run.process.rank is not None]
    waits = [time_waiting(run) for run in ranks] if ranks[1:] else []
    if any(waits):
        chosen = [ranks[int(np.argmax(waits))]]
    else:
        chosen = sorted(runs, key=lambda run: -len(run.steps))[:: -(-len(runs) // _MOST_PROCESSES) or 1]
    attempt, budgets = store.derived(_failures).attempt, []
    for run in chosen:
        budget = work_out(run, [peer for peer in ranks if peer is not run])
        waste = [attempt(f"The check for {name}", check, budget) for name, check in WASTE_CHECKS.items()]
        budget = with_portions(budget, list(filter(None, waste)))
        in_line = attempt("The wait for a CPU", oversubscription.time_in_line, budget, runs)
        budget = with_portions(budget, [in_line] if in_line else [])
        woken = attempt("The wait for a CPU", oversubscription.time_in_line_when_woken, budget)
        budgets.append(with_portions(budget, [woken] if woken else []))
    return budgets


def _explain(store: Store) -> Explanation:
    """How the run ended comes first."""
    endings = store.derived(_endings)
    ending, warnings = endings.findings, [*endings.warnings, *endings.others]
    rest = _explain_steps(store)
    if store.derived(_failures).attempt("The requests", store.derived, is_server):
        rest = (
            store.derived(_failures).attempt("The requests", explain_server, store, rest, main_budget(store))
            or rest
        )
    rest = replace(rest, exit_status=endings.status, other_failures=endings.others)
    if not ending:
        headline = f"{rest.headline} {endings.remark}".rstrip()
        return replace(rest, headline=headline, remark=endings.remark, warnings=[*warnings, *rest.warnings])
    warnings += [warning for warning in rest.warnings if warning != NO_STEPS]
    if 0 < (read := len(store.derived(_runs))) < (stepping := len(find_steps(store))):
        warnings.append(f"The budget is from {read} of the {stepping:,} processes that took steps.")
    return replace(
        rest,
        verdict="problems",
        headline=ending[0].cause,
        findings=[*ending, *rest.findings],
        warnings=warnings,
    )


def _explain_steps(store: Store) -> Explanation:
    """Threads and memory are judged without the budget, so their findings outlive its failure."""
    runs, failures = store.derived(_runs), store.derived(_failures)
    if {own.info.get("format") for own in store.dimensions.processes} == {"flight recorder"}:
        return Explanation("not enough data", "Not enough data: no hang was found in these dumps.", 0)
    if {own.info.get("format") for own in store.dimensions.processes} == {"memory snapshot"}:
        return explain_snapshots(store, runs)
    warnings: list[str] = []
    found = []
    if store.derived(_budgets) or failures:
        found.append(failures.attempt("The check for too many threads", oversubscription.find, runs))
        for own in runs:
            if growth := failures.attempt("The check for memory growth", memory_growth.find, own, warnings):
                found.append(replace(growth, where=growth.where._replace(rank=own.process.rank)))
        for own in runs[:_MOST_PROCESSES]:
            found.append(failures.attempt("The check for copied pages", copied_pages.find, own))
    others = list(_merged(list(filter(None, found))))
    whole = failures.attempt(_BUDGET, _explain_budgets, store, others) if store.derived(_budgets) else None
    if whole:
        return replace(whole, warnings=list(dict.fromkeys([*whole.warnings, *warnings])))
    if not failures:
        return Explanation("not enough data", "Not enough data: no steps were found.", 0, warnings=[NO_STEPS])
    count = max((own.steps.count for own in runs), default=0)
    return Explanation("problems", f"At least {counted(len(others), 'problem')}.", count, others, warnings)


def _explain_budgets(store: Store, others: list[Finding]) -> Explanation:
    runs, budgets, attempt = store.derived(_runs), store.derived(_budgets), store.derived(_failures).attempt
    budget, run = budgets[0], budgets[0].run
    parts = [parts_of(own) for own in budgets]
    works = [SteadyWork(own) for own in budgets]
    warnings = attempt("What was not checked", lambda: list(describe_gaps(works[0]))) or []
    observations = attempt("The observations", lambda: list(trends.observe(budget))) or []
    found, joint = _findings_on(works[0], parts[0], observations)
    observations += attempt("The next limits", lambda: list(without_gain(budget, parts[0], found))) or []
    for steady, its in zip(works[1:], parts[1:], strict=True):
        found += _findings_on(steady, its, [])[0]
    if drift := attempt("The check for a slowdown", trends.find_slowdown, budget):
        if drift.gain and not found:
            found.append(drift)
        else:
            observations.append(f"{drift.cause} {drift.evidence}")
    found += filter(None, [attempt("The memory of unused graphs", unused_graph.find, budget, warnings)])
    step_us = budget.total / len(run.start) / 1000
    others = [
        attempt("The gain of fewer threads", oversubscription.within_the_limit, one, works[0]) or one
        for one in others
    ]
    found = [one for one in found if all(one.kind != own.kind for own in others)]
    found = memory_growth.without_symptoms(found, others, step_us) + others
    loops = attempt("The loops beside the steps", _other_loops, budget) or []
    findings = _ranked(list(_merged(found)), loops)
    next_steps = attempt("The limit of the arithmetic", lambda: list(limits.describe(works[0]))) or []
    wall = attempt("The whole run", wall_of, budget, parts[0]) if store.window == ALL_TIME else None
    if wall:
        findings = [
            replace(one, wall_gain=one.gain and min(_weight(one, loops) * wall.in_budget, 1))
            for one in findings
        ]
    unjudged = [loop.name for loop in loops if loop.verdict.verdict == "not enough data"]
    warnings += [f"Not checked: {name}. Record it alone, with opscope.profile()." for name in unjudged]
    verdict, headline = _conclude(budget, findings, runs)
    if verdict == "healthy" and unjudged:
        verdict, headline = "not enough data", f"Not enough data: {unjudged[0]} could not be judged."
    joint = None if any(one.loop for one in findings) else joint
    headline += f" Fixing them together saves up to {joint:.0%}." if joint and findings[1:] else ""
    return Explanation(
        verdict,
        headline,
        max(own.steps.count for own in runs),
        findings,
        list(dict.fromkeys(warnings)),
        [_budget_row(budget, part) for part in as_rows(parts[0])],
        len(run.start) if run.steps.count else 0,
        step_us if run.steps.count else None,
        [*next_steps, *observations],
        attempt("MFU", lambda: works[0].mfu),
        next_steps,
        wall.rows if wall else [],
        wall.time / 1000 if wall else None,
        attempt("The padding", lambda: padding_share(read_padding(store, run.steps.process))),
        attempt("The compiled share", uncompiled.compiled_share, budget),
        joint if findings[1:] else None,
    )


def _other_loops(budget: Budget) -> list[Loop]:
    def explain_within(window: Window) -> Explanation | None:
        narrow = store.within(window, _failures, _endings)
        return _explain_budgets(narrow, []) if narrow.derived(_budgets) else None

    store = budget.run.store
    return other_loops(budget, explain_within) if store.window == ALL_TIME else []


def _ranked(found: list[Finding], loops: list[Loop]) -> list[Finding]:
    """One fix mends the same place in the steps and in another loop."""
    known = {(one.kind, one.where[:3]) for one in found}
    further = [one for loop in loops for one in loop.findings if (one.kind, one.where[:3]) not in known]
    return sorted([*found, *further], key=lambda one: -_weight(one, loops))


def _weight(finding: Finding, loops: list[Loop]) -> float:
    """The time that a fix saves, as a share of the steps'. A leak saves none, and has its share of memory."""
    length = next((loop.length for loop in loops if loop.side == finding.loop), 1)
    return finding.share if finding.gain is None else finding.gain * length


def _findings_on(
    steady: SteadyWork, parts: list[Part], said: list[str]
) -> tuple[list[Finding], float | None]:
    """With the joint gain, if all of them are places in the budget. Observations go to `said`."""
    budget, attempt = steady.budget, steady.budget.run.store.derived(_failures).attempt
    found: list[Finding] = []
    if is_judged(budget, Cause.ARITHMETIC):
        found += filter(None, [attempt("The check for shared CPUs", shared_cpus.find, steady)])
        # Threads that wait for each other make any layer or kernel look slow.
        distorted = (slow_kernel, dominant_layer) if found else ()
        for what, check in _CHECKS_OF_ARITHMETIC.items():
            if check not in distorted:
                found += filter(None, [attempt(f"The check for {what}", check.find, steady, said)])
        # A layer that stands out is the more exact place.
        if any(one.kind == "dominant-layer" for one in found):
            found = [one for one in found if one.kind != "slow-kernel"]
        if eager := attempt("The check for uncompiled code", uncompiled.find, budget, said):
            found.append(eager[0])
            explained = set(eager[1])
            parts = [own._replace(entries=[e for e in own.entries if e not in explained]) for own in parts]
            parts = [own for own in parts if own.entries]
    chosen = worth_a_fix(budget, parts, is_alone=not found)
    joint = joint_gain(budget, [part for part, _ in chosen]) if chosen[1:] and not found else None
    for part, gain in chosen:
        name = f"The finding on {part.cause.value}"
        found += filter(None, [attempt(name, advice.describe, budget, part, gain)])
    if not any(one.kind == "exposed-communication" for one in found):
        repeated = attempt("The check for repeated collectives", repeated_collectives, budget)
        said += [f"{repeated.evidence} {repeated.advice}"] if repeated else []
    return found, joint


def _budget_row(budget: Budget, part: Part) -> BudgetRow:
    has_gain = part.cause not in NO_FINDING and is_judged(budget, part.cause)
    gain = gains.gain_of(budget, part.entries) if has_gain else None
    return BudgetRow(part.cause.value, time_of(part.entries) / budget.total, part.where, gain)


def _conclude(budget: Budget, findings: list[Finding], runs: list[Run]) -> tuple[Verdict, str]:
    run, ranks = budget.run, len({own.process.rank for own in runs})
    pace = format_time(run.steps.median_dur / 1000)
    scope = (
        f"{counted(run.steps.count, 'step')} of {pace} at the "
        f"median{f', on each of {ranks} ranks' if ranks > 1 else ''}"
    )
    scope = scope if run.steps.count else "a run without steps"
    if findings:
        return "problems", f"{counted(len(findings), 'problem')} in {scope}."
    if not run.steps.count and not run.is_imported:
        return "not enough data", "Not enough data: no steps were found."
    if not is_judged(budget, Cause.ARITHMETIC):
        return "not enough data", "Not enough data: the only step is the first, which is mostly start-up."
    if (unexplained := time_of(budget.entries, Cause.UNEXPLAINED) / budget.total) >= thresholds.LEAST_GAIN:
        return (
            "not enough data",
            f"Not enough data: {format_share(unexplained)} of the time is a wait for something unknown.",
        )
    unknown = time_of(budget.entries, Cause.UNRECORDED)
    unknown_steps = 1 if run.device else budget.run.sample.unknown_share
    # What happened in one step alone would be nothing to fix, had it been recorded.
    recurring = time_of((own for own in budget.entries if not own.is_once), Cause.UNRECORDED)
    could_hide_a_fix = min(unknown_steps, recurring / budget.total) >= thresholds.LEAST_GAIN
    if 2 * unknown > budget.total or could_hide_a_fix:
        return (
            "not enough data",
            f"Not enough data: nothing was recorded of {format_share(unknown / budget.total)} of the time.",
        )
    return "healthy", f"Healthy: no known fix would save a fifth in {scope}."


def _merged(found: list[Finding]) -> Iterator[Finding]:
    """Ranks that have the same problem share one finding: that of the rank where it is largest."""
    alike: dict[object, list[Finding]] = {}
    for finding in found:
        where = finding.where
        alike.setdefault((finding.kind, where.function, where.line, where.layer, where.holder), []).append(
            finding
        )
    for group in alike.values():
        worst = max(group, key=lambda finding: finding.share)
        if others := len({finding.where.rank for finding in group}) - 1:
            worst = replace(worst, evidence=f"{worst.evidence} The same on {counted(others, 'other rank')}.")
        yield worst
