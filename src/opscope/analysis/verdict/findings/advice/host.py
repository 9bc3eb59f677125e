"""The words for input, other host work, and Python's lock and collector."""

from collections import Counter

import numpy as np

from opscope.analysis.run.phases import read_detail
from opscope.analysis.run.stacks import passes_through
from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.entry import Cause, time_of
from opscope.analysis.verdict.budget.samples import cover_of
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.advice import overlap
from opscope.analysis.verdict.findings.advice.words import Words
from opscope.analysis.verdict.findings.calls import entry_into_a_library
from opscope.formats.kinds import Phase, SampleState, SpanKind
from opscope.reading.tables.roles import FileRole, file_has
from opscope.units import counted

NO_FIX = "The recording shows no safe fix. `opscope stats --by line` has the time of each line."


def slow_input(words: Words) -> Finding:
    run = words.run
    in_workers = bool(_waiting_place(words))
    loading = run.during(Phase.DATA) & run.moments
    # The path also goes through a worker while the loop computes, so its time may far exceed the wait.
    waits = [entry.waiting or entry.seen for entry in words.part.entries]
    has_loader = (
        any(passes_through(words.store, own.frames, FileRole.LOADER) for own in waits if own)
        if in_workers
        else 2 * loading.total > time_of(words.part.entries)
    )
    handovers = [entry for entry in words.part.entries if entry.is_handover]
    is_machinery = has_loader and 2 * time_of(handovers) > time_of(words.part.entries)
    evidence = f"{'In the workers, ' if in_workers else ''}{words.doing()}"
    if 2 * time_of(entry for entry in words.part.entries if entry.is_restart) > time_of(words.part.entries):
        evidence = "Most of that falls between epochs, when the workers are started anew."
        advice = "Pass persistent_workers=True to the DataLoader, or make epochs longer."
    elif is_machinery:
        evidence = "The workers are mostly idle: passing batches between processes takes the time."
        advice = "Make batches larger and fewer, or of fewer tensors, or try num_workers=0."
    elif has_loader and any(
        file_has(own or "", FileRole.LOADER) for own in (words.part.where.file, _innermost_file(words))
    ):
        advice = (
            "Examples are fetched one by one. Slice whole batches out of tensors that are in memory, "
            "or give the Dataset a __getitems__ that does."
        )
    elif reason := overlap.why_it_does_not_overlap(words):
        evidence, advice = f"{evidence} {reason.evidence}", reason.advice
    elif _needs_the_result(words):
        evidence += " It uses the model's last result, so it cannot be done ahead of time."
        advice = fix_for_the_code(words)
    elif words.state == SampleState.WAITING and not has_loader and overlap.is_a_wait_without_a_waker(words):
        advice = NO_FIX
    elif words.state == SampleState.WAITING:
        more = "Await several at once" if overlap.is_awaited(words) else "Fetch several ahead in threads"
        more = "Raise the DataLoader's num_workers" if has_loader else more
        advice = f"{more}, so that the waits of {words.name} overlap."
    elif not in_workers and not _cheaper(words) and _is_quicker_than_a_handover(words):
        evidence += " Workers would not help: handing a batch over takes longer than making it."
        advice = NO_FIX
    else:
        more = "raise the DataLoader's num_workers" if has_loader else "make batches ahead of time in workers"
        advice = _cheaper(words) or f"If CPUs are free, {more}."
    return words.finding("input-bound", "Input", evidence, advice)


def host(words: Words) -> Finding:
    if (call := words.part.entries[0].call) and words.run.device:
        evidence = f"{words.run.device.device} is idle while the host is in {call}."
        advice = f"Do the work of {call} on the device, or once before the loop, or in the background."
        if any(own.name == call and own.kind == SpanKind.API for own in words.store.dimensions.names):
            advice = "A first call is start-up: record later steps. If it recurs, reuse what it sets up."
        return words.finding("host-work", f"{call} on the host", evidence, advice)
    if layer := words.part.where.layer:
        advice = (
            f"Its time goes to Python code or waiting, not to operators: take that out of {layer}'s forward."
        )
        return words.finding("dominant-layer", f"Host work in layer {layer}", words.doing(), advice)
    kind, subject = (
        ("blocked", "Waiting") if words.part.cause == Cause.BLOCKED else ("host-work", "Host work")
    )
    subject, evidence, advice = f"{subject} beside the model", words.doing(), fix_for_the_code(words)
    if waiting := _waiting_place(words):
        at = f" in {waiting}" if waiting.function else ""
        if 2 * time_of(entry for entry in words.part.entries if entry.is_for_a_lock) > time_of(
            words.part.entries
        ):
            evidence = f"The wait is{at or ' for a lock'}. In the thread that holds the lock, {words.doing()}"
            is_the_model = words.state == SampleState.OPERATOR
            advice = (
                "Give each thread its own model." if is_the_model else overlap.outside_the_lock(words.name)
            )
            return words.finding("blocked", "Waiting for a lock", evidence, advice)
        kind, subject = "blocked", "Waiting for other work"
        evidence = f"The loop waits{at} for another thread, task or process, where {words.doing()}"
        advice = _cheaper(words) or "Start that work earlier, or give it more workers."
    if reason := overlap.why_it_does_not_overlap(words):
        evidence, advice = f"{evidence} {reason.evidence}", reason.advice
    return words.finding(kind, subject, evidence, advice)


def interpreter(words: Words) -> Finding:
    evidence = "The loop has to take the GIL back after each operator, and waits while another thread has it."
    evidence += f" That thread is in {words.part.where}." if words.seen else ""
    advice = (
        f"If {words.name} polls, make it block instead, as queue.get() and Event.wait() do. "
        "If it computes, move it to a process."
    )
    return words.finding("gil-contention", "Waiting for the GIL", evidence, advice)


def collections(words: Words) -> Finding:
    phases, names = words.run.phases, words.store.dimensions.names
    rows = (phases.phase == Phase.GC) & words.run.moments.contains(phases.start)
    counts = Counter(names[number].name for number in phases.name[rows].tolist() if number)
    evidence = (
        f"There are {counted(int(rows.sum()), 'pause')}, {counts['generation 2']:,} of them full collections."
    )
    return words.finding("gc-pause", "Python's garbage collector", evidence, fewer_collections(counts))


def fewer_collections(counts: Counter[str]) -> str:
    # Left to itself, Python makes ten collections of the middle generation for each full one.
    if counts["generation 2"] > counts["generation 1"]:
        return "The program calls gc.collect() itself: take that call out of the loop, or make it rare."
    return "Call gc.freeze() once the data and the model are built, and raise gc.set_threshold()."


def fix_for_the_code(words: Words) -> str:
    return _cheaper(words) or NO_FIX


def _cheaper(words: Words) -> str | None:
    """A fix for the code itself, where the evidence shows one."""
    if not words.seen:
        return "Record with sampled stacks to see where."
    if words.state != SampleState.WAITING and _keeps_growing(words):
        return (
            "It takes longer with each step, as if it went through all that came before. Go through only "
            "what the step needs, or collect the pieces and join them once after the loop."
        )
    if words.state == SampleState.PYTHON and not words.library() and not _is_in_libraries(words):
        return (
            f"Replace the Python loop at line {words.part.where.line} of {words.name} with operations on "
            "whole arrays."
        )
    return None


def _keeps_growing(words: Words) -> bool:
    """From each quarter of the run to the next. Work that turns slow once rises between only some of them."""
    run, stacks = words.run, {own.frames for own in words.seen}
    # The finding's own samples may be those of the examined steps only.
    seen = [own for own in run.samples.within(run.samples.tracks, run.moments) if own.frames in stacks]
    quarters = np.array_split(run.per_step(cover_of(seen)), 4)
    if np.count_nonzero(quarters[-1]) < max(thresholds.LEAST_GROWTH_STEPS, len(quarters[-1]) / 2):
        return False
    times = np.array([own.mean() for own in quarters])
    is_steady = np.diff(times).min() > thresholds.LEAST_OF_A_RISE * (times[-1] - times[0])
    return bool(is_steady and times[-1] > thresholds.GROWN * times[0])


def _is_in_libraries(words: Words) -> bool:
    inside = [own for own in words.seen if entry_into_a_library(words.store, own)]
    return 2 * culprits.total(inside) > culprits.total(words.seen)


def _is_quicker_than_a_handover(words: Words) -> bool:
    """Of a batch with the inputs of the model's last call, and its labels."""
    run = words.run
    calls = run.phases.detail[(run.phases.phase == Phase.FORWARD) & run.moments.contains(run.phases.start)]
    inputs = read_detail(run.store, int(calls[-1])).get("dims", []) if len(calls) else []
    batches = len(run.during(Phase.DATA) & run.moments) or len(run.start)
    return time_of(words.part.entries) / batches < thresholds.HANDOVER_NS * (len(inputs) + 1)


def _needs_the_result(words: Words) -> bool:
    late = [own for own in words.seen if words.budget.feeding.needs_the_result(own)]
    return 2 * culprits.total(late) > culprits.total(words.seen)


def _waiting_place(words: Words) -> Where | None:
    """Where the loop waits for it, if most of it is another lane's work."""
    waits = [entry.waiting._replace(weight=entry.time) for entry in words.part.entries if entry.waiting]
    return (
        culprits.place(words.store, waits)
        if 2 * culprits.total(waits) > time_of(words.part.entries)
        else None
    )


def _innermost_file(words: Words) -> str:
    heaviest = max(words.seen, key=lambda own: own.weight, default=None)
    return culprits.function_of(words.store, heaviest.frames[-1]).file if heaviest else ""
