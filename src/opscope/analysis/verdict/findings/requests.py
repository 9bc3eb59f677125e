"""The places in a server's budget that are worth a fix."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from opscope.analysis.run.intervals import Times
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.causes import Budget
from opscope.analysis.verdict.budget.entry import Cause, spread
from opscope.analysis.verdict.budget.places import Part
from opscope.analysis.verdict.budget.request_operators import read_request_operators
from opscope.analysis.verdict.budget.requests import Line, Row
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.advice import host, overlap
from opscope.analysis.verdict.findings.advice.words import Words
from opscope.analysis.verdict.findings.calls import package_of
from opscope.analysis.verdict.findings.uncompiled import is_eager_jax
from opscope.formats.kinds import Phase
from opscope.reading.tables.store import Store
from opscope.units import format_share, format_time

_SMALLER_BODIES = (
    "A framework's own work mostly grows with what a handler receives or returns. Send less, or decode and "
    "encode large bodies yourself."
)


class Requests(NamedTuple):
    rows: list[Row]
    mean_us: float


class _Said(NamedTuple):
    kind: str
    subject: str
    advice: str
    evidence: str = ""


def find(store: Store, budget: Budget | None, whole: Requests, slowest: Requests) -> Iterator[Finding]:
    """A place that has a fifth of the requests' time or, if it holds others up, a third of the slowest's."""
    for row, places in _candidates(store, whole.rows):
        late = sum(own.share for own in slowest.rows if own.place in places)
        holds_up = row.cause in (Cause.QUEUE, Cause.GC) and late >= thresholds.LEAST_OF_SLOWEST
        if row.gain < thresholds.LEAST_GAIN and not holds_up:
            continue
        said = _words(store, budget, row)
        evidence = (
            f"It takes {format_time(row.share * whole.mean_us)} of {format_time(whole.mean_us)} a request, "
            f"and {format_time(late * slowest.mean_us)} of {format_time(slowest.mean_us)} in the slowest 5%."
        )
        yield Finding(
            said.kind,
            row.share,
            f"{said.subject} takes {format_share(row.share)} of the requests' time.",
            f"{evidence} {said.evidence}".rstrip(),
            said.advice,
            row.where,
            {"share_of_slowest": late},
            row.gain,
            is_at_most=True,
        )


def _candidates(store: Store, rows: list[Row]) -> Iterator[tuple[Row, list[object]]]:
    """Each with the places that it stands for. One line may be behind many functions, and has one fix."""
    eager = [row for row in rows if _is_outside_jit(store, row)]
    # Outside jit, libraries also trace on every call.
    functions = {row.where[:2] for row in eager}
    eager += [row for row in rows if row.cause == Cause.COMPILING and row.where[:2] in functions]
    if together := [row.place for row in eager]:
        yield _as_one(eager), together
    for row in rows:
        is_own_work = row.cause in (Cause.HOST, Cause.DISPATCH, Cause.BLOCKED)
        if is_own_work and row.where.function and row.place not in together:
            yield row, [row.place]
    for line in Line:
        alike = [row for row in rows if row.line == line]
        if alike and alike[0].share < thresholds.LEAST_GAIN <= sum(row.share for row in alike):
            yield _as_one(alike), [row.place for row in alike]
        else:
            yield from ((row, [row.place]) for row in alike)
    yield from ((row, [row.place]) for row in rows if row.cause == Cause.GC and _collections_recur(store))


def _as_one(rows: list[Row]) -> Row:
    return rows[0]._replace(share=sum(row.share for row in rows), gain=sum(row.gain for row in rows))


def _collections_recur(store: Store) -> bool:
    """Whether most of their time is left without those that deal with what start-up left behind."""
    dur = store.derived(_collections)["dur"]
    return bool(2 * dur[thresholds.RARE_COLLECTIONS :].sum() > dur.sum())


def _collections(store: Store) -> dict[str, Times]:
    """Those since the first request, the longest first."""
    return store.columns(
        f"SELECT dur, name FROM phases WHERE phase = {Phase.GC:d} "
        "AND start >= (SELECT min(start) FROM requests) ORDER BY dur DESC"
    )


def _words(store: Store, budget: Budget | None, row: Row) -> _Said:
    name = row.where.function or ""
    if row.cause == Cause.GC:
        names = store.derived(_collections)["name"].tolist()
        counts = Counter(store.dimensions.names[number].name for number in names if number)
        return _Said("gc-pause", "Python's garbage collector", host.fewer_collections(counts))
    package = package_of(row.where.file or "")
    if row.line and package:
        return _Said("queueing", f"Waiting in line behind {name} of {package}", _SMALLER_BODIES)
    if row.line:
        in_model = [own for own in row.seen if culprits.is_in_the_model(store, own)]
        return _in_line(row.line, name, is_the_model=2 * culprits.total(in_model) > culprits.total(row.seen))
    if row.cause == Cause.DISPATCH:
        advice = f"Make fewer calls in {name}: replace its loops with operations on whole tensors."
        return _Said("dispatch-bound", f"Calling tiny operators in {name}", advice)
    if _is_outside_jit(store, row):
        subject, advice = "Running JAX outside jit", f"Wrap the call that leads to {name} in jax.jit."
        return _Said("not-compiled", subject, advice, "Each operation is sent to the engine alone.")
    if package:
        return _Said("host-work", f"Work outside the handlers, in {name} of {package},", _SMALLER_BODIES)
    words = budget and Words(budget, Part(row.cause, spread(row.cause, 1, row.seen), row.where), row.share)
    doing = words.doing() if words else ""
    if row.cause == Cause.BLOCKED:
        advice = "Start independent waits together, or see why the other side is slow."
        return _Said("blocked", f"Waiting in {name}", advice, doing)
    advice = host.fix_for_the_code(words) if words else host.NO_FIX
    return _Said("host-work", f"Work beside the model in {name}", advice, doing)


def _is_outside_jit(store: Store, row: Row) -> bool:
    """A library that only takes its model apart for a jitted call is in JAX's code too, with no operators."""
    if row.cause != Cause.HOST or not row.where.function:
        return False
    in_jax = [own for own in row.seen if is_eager_jax(store, own.frames)]
    return (
        2 * culprits.total(in_jax) > culprits.total(row.seen)
        and store.derived(read_request_operators).per_request >= thresholds.LOOP_CALLS
    )


def _in_line(line: Line, name: str, is_the_model: bool) -> _Said:
    subject, advice = {
        Line.WINDOW: (
            f"The batching window in {name}",
            "Shorten the window, or send a batch as soon as the model is free.",
        ),
        Line.LOOP: (
            f"Waiting for the event loop, which {name} blocks,",
            f"Run {name} in a thread, with asyncio.to_thread, so that other requests go on meanwhile.",
        ),
        Line.LOCK: (
            f"Waiting for a lock that is held during {name}",
            "Give each thread its own model." if is_the_model else overlap.outside_the_lock(name),
        ),
        Line.WORKER: (
            f"Waiting in line behind {name}",
            "Give that work more workers, or a queue of its own for long inputs.",
        ),
    }[line]
    return _Said("queueing", subject, advice)
