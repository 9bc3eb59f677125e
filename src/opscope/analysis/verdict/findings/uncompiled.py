"""Code that does not run compiled, as it should: graph breaks, a compiler that gave up, work outside jit."""

from collections import Counter

import numpy as np

from opscope.analysis.run.intervals import union
from opscope.analysis.run.selection import names_in_role, names_of_kind, one_of
from opscope.analysis.run.stacks import passes_through
from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits, gains
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause, Entry, time_of
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.calls import main_call, package_of
from opscope.analysis.verdict.findings.frameworks import framework_of
from opscope.formats.kinds import Phase, SampleState, SpanKind
from opscope.formats.notes import GraphBreak, Recompile
from opscope.reading.tables.dimensions import Frame
from opscope.reading.tables.roles import FileRole, NameRole
from opscope.reading.tables.store import Store
from opscope.units import counted, format_share

_MOST_LISTED = 3
_TRANSFERS = ("_value", "__array__", "block_until_ready", "device_get", "device_put", "array", "asarray")
_GRAPH_RUN = "compiled graph"  # how the recorder names the run of one of torch.compile's graphs


def find(budget: Budget, observations: list[str]) -> tuple[Finding, list[Entry]] | None:
    """With the entries that it explains, which then need no finding of their own."""
    found = _outside_jit(budget) if framework_of(budget.run) == "jax" else _in_torch(budget)
    if found and (found[0].gain or 0) < thresholds.LEAST_GAIN:
        if found[0].kind == "graph-breaks" or (found[0].gain or 0) >= thresholds.LEAST_MENTIONED:
            observations.append(f"{found[0].cause} {found[0].evidence}")
        return None
    return found


def compiled_share(budget: Budget) -> float | None:
    """Of the examined steps' time. None for a program that runs no graph of torch.compile, nor tried to."""
    run, store = budget.run, budget.run.store
    names = store.dimensions.names
    graphs = [
        number for number in names_of_kind(store, SpanKind.RANGE) if names[number].name.startswith(_GRAPH_RUN)
    ]
    if not (graphs or run.process.read(GraphBreak)) or not budget.run.examined & run.moments:
        return None
    return budget.run.share_of_steps(run.spans(run.threads, one_of("name", graphs)))


def _in_torch(budget: Budget) -> tuple[Finding, list[Entry]] | None:
    run = budget.run
    breaks = {(own.file, own.line): own for own in reversed(run.process.read(GraphBreak))}
    given_up = next((own for own in run.process.read(Recompile) if own.limit_reached), None)
    if not (breaks or given_up) or (compiled := compiled_share(budget)) is None:
        return None
    inside = [
        entry
        for entry in budget.entries
        if entry.cause in (Cause.DISPATCH, Cause.HOST, Cause.DEVICE_IDLE, Cause.SYNC)
        and _is_in_compiled_call(budget, entry)
    ]
    share = time_of(inside) / budget.total
    # Compiled code keeps part of its dispatch: of what runs eagerly now, or of what the graphs already have.
    in_graphs = max(compiled - time_of(budget.entries, Cause.ARITHMETIC) / budget.total, 0) * (not run.device)
    kept = thresholds.COMPILED_DISPATCH * min(in_graphs / max(share, 1e-9), 1)
    kept = _kept_in_a_whole_graph(budget) if given_up else kept
    gain = gains.gain_of(budget, inside, 1 - kept)
    said = f"{format_share(compiled)} of the steady time runs in compiled graphs."
    explained = [
        entry
        for entry in budget.entries
        if entry.cause == Cause.DISPATCH or _is_in_compiled_call(budget, entry)
    ]
    if given_up:
        finding = Finding(
            "not-compiled",
            share,
            f"Calling operators that were meant to be compiled takes {format_share(share)} of the time.",
            f"{said} torch.compile reached its recompile limit on {given_up.function}, which has run eagerly "
            f"since. The last reason was: {given_up.reason.strip()}",
            "Keep the value that changes out of the compiled function, or pass it as a tensor.",
            Where(given_up.function, given_up.file, given_up.line, rank=run.process.rank),
            {"compiled_share": compiled},
            gain,
        )
        return finding, explained
    costs = _costs(budget, inside, list(breaks.values()))
    ranked = sorted(breaks.values(), key=lambda own: -costs[own.file, own.line])
    places = [Where(own.function, own.file, own.line) for own in ranked]
    shares = [costs[own.file, own.line] / budget.total for own in ranked]
    listed = list(zip(ranked, places, shares, strict=True))
    words = "; ".join(
        f"{place}, {part:.0%}: {own.reason.rstrip('.')}" for own, place, part in listed[:_MOST_LISTED]
    )
    rows = [
        {"function": own.function, "file": own.file, "line": own.line, "reason": own.reason, "share": part}
        for own, _, part in listed
    ]
    finding = Finding(
        "graph-breaks",
        share,
        f"Python and dispatch between compiled graphs take {format_share(share)} of the time.",
        f"{said} There {'are' if ranked[1:] else 'is'} {counted(len(ranked), 'graph break')}: {words}.",
        f"Rewrite line {ranked[0].line} of {ranked[0].function} with tensor operations, or move it out of "
        "the compiled function.",
        places[0]._replace(rank=run.process.rank),
        {"compiled_share": compiled, "graph_breaks": rows},
        gain,
        is_at_most=True,
    )
    return finding, explained


def _kept_in_a_whole_graph(budget: Budget) -> float:
    """Products stay calls of their own, and the operators between them become one kernel."""
    if not budget.operators_per_step:
        return thresholds.COMPILED_DISPATCH
    matrix = names_in_role(budget.run.store, NameRole.MATRIX)
    part = (
        budget.count_per_step(lambda operators: np.isin(operators.name, matrix)) / budget.operators_per_step
    )
    return min(thresholds.COMPILED_PRODUCT * part + thresholds.COMPILED_OTHER * (1 - part), 1)


def _is_in_compiled_call(budget: Budget, entry: Entry) -> bool:
    frames = entry.seen.frames if entry.seen else ()
    return passes_through(budget.run.store, frames, FileRole.COMPILED_CALL)


def _costs(budget: Budget, entries: list[Entry], breaks: list[GraphBreak]) -> Counter[tuple[str, int | None]]:
    """Time goes to the nearest break of the innermost function that has one.

    Dynamo renames what follows it.
    """
    store, found = budget.run.store, Counter[tuple[str, int | None]]()
    for entry in entries:
        for frame in reversed(entry.seen.frames if entry.seen else ()):
            function = culprits.function_of(store, frame)
            name = function.name.rpartition(".")[2]
            its_own = [
                own
                for own in breaks
                if own.file == function.file
                and (name == own.function or f"_resume_in_{own.function}_at_" in name)
                and (name != own.function or function.line <= (own.line or 0))
                and not _starts_between(budget, function.file, name, function.line, own.line or 0)
            ]
            if its_own:
                nearest = min(its_own, key=lambda own: abs((own.line or 0) - frame.line))
                found[nearest.file, nearest.line] += round(entry.time)
                break
    return found


def _starts_between(budget: Budget, file: str, name: str, first: int, line: int) -> bool:
    """Whether the line is in a later function of the same name, as another class' `forward` is."""
    functions = budget.run.store.dimensions.functions
    return any(
        own.file == file and own.name.rpartition(".")[2] == name and first < own.line <= line
        for own in functions
    )


def _outside_jit(budget: Budget) -> tuple[Finding, list[Entry]] | None:
    """Each operation of JAX outside a jitted call is sent to the engine alone."""
    run, store = budget.run, budget.run.store
    outside = run.samples.within(
        run.stepping_tracks,
        run.moments - run.during(Phase.FORWARD) - run.during(Phase.COMPILE) - run.during(Phase.GC),
    )
    seen = [own for own in outside if is_eager_jax(store, own.frames) and own.state != SampleState.WAITING]
    stacks = {own.frames for own in seen}
    share = min(culprits.total(seen) / max(run.moments.total, 1), 1)
    # A library that only takes its model apart for a jitted call is in JAX's code too.
    if not share or _near_eager_operators(budget) < share / 2:
        return None
    call = main_call(run, seen)
    where = culprits.place(store, seen)._replace(rank=run.process.rank)
    name = (where.function or "it").removesuffix(".<locals>.<lambda>")
    finding = Finding(
        "not-compiled",
        share,
        f"Operations of JAX outside jit take {format_share(share)} of the time.",
        f"Each is sent to the engine alone{f', mostly in {call}' if call else ''}.",
        f"Move that work into the jitted function, or wrap {name} in jax.jit."
        if not name.startswith("<")
        else "Move that work into the jitted function.",
        where,
        gain=min(share + budget.in_line_for(share * budget.total) / budget.total, 1),
        is_at_most=True,
    )
    return finding, [
        own
        for own in budget.entries
        if own.cause == Cause.DISPATCH or (own.seen and own.seen.frames in stacks)
    ]


def is_eager_jax(store: Store, frames: tuple[Frame, ...]) -> bool:
    functions = [culprits.function_of(store, frame) for frame in frames]
    # Reading a result, and sending a batch, are not operations that jit could take in.
    return any(package_of(own.file) == "jax" for own in functions) and not any(
        own.name.rpartition(".")[2] in _TRANSFERS for own in functions
    )


def _near_eager_operators(budget: Budget) -> float:
    """The share of the examined steps that is in or just before an operator of no jitted function. 1 if no
    operator was recorded.
    """
    run, steps = budget.run, budget.run.examined & budget.run.moments
    if not (steps and names_of_kind(run.store, SpanKind.OPERATOR, SpanKind.GRAPH_OPERATOR)):
        return 1
    eager = run.spans(run.threads, one_of("name", names_of_kind(run.store, SpanKind.OPERATOR)))
    return budget.run.share_of_steps(union(eager.start - thresholds.GLUE_NS, eager.end))
