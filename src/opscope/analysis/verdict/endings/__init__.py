"""How a run ended, or why it has stopped moving. A run that did either badly is never healthy."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field, replace

from opscope.analysis.verdict.endings import crash, dumps, hang, out_of_memory, servers
from opscope.analysis.verdict.endings.failures import (
    Failure,
    Family,
    after_last_step,
    describe_status,
    find_failures,
    has_stepped_since,
    job_status,
)
from opscope.analysis.verdict.endings.fates import Fate, is_root, read_fates
from opscope.analysis.verdict.finding import Finding
from opscope.formats.notes import CaughtError
from opscope.reading.tables.store import Store
from opscope.units import counted

_MOST_SENTENCES = 10


@dataclass(frozen=True)
class Endings:
    findings: list[Finding] = field(default_factory=list)  # empty unless it ended badly; the cause first
    warnings: list[str] = field(default_factory=list)
    status: int | None = None  # of the job; a signal's number is negative
    others: list[str] = field(default_factory=list)  # the failures that no finding names, as sentences
    remark: str = ""  # for the headline of a run that did not end badly


def find_endings(store: Store) -> Endings:
    return store.derived(_find)


def _find(store: Store) -> Endings:
    warnings: list[str] = []
    if found := dumps.find_hang(store, warnings) or out_of_memory.of_snapshots(store):
        return Endings([found], warnings)
    status, fates = job_status(list(store.dimensions.processes)), read_fates(store)
    if not fates:
        return Endings([], warnings, status)
    family = Family(fates)
    failures = sorted(find_failures(family), key=lambda own: own.moment)
    was_stopped = servers.was_stopped(store, status)
    failures = [own for own in failures if not (was_stopped and servers.went_with_it(own, fates))]
    fatal = [own for own in failures if not family.survived(own) or _starved_a_thread(own)]
    has_finished = (
        not any(own.is_running for own in fates if is_root(own.process))
        and not status
        and not any(is_root(own.fate.process) and not own.is_of_thread for own in fatal)
    )
    if has_finished:
        fatal = [own for own in fatal if _cut_the_work_short(own, fates)]
        failures = [own for own in failures if not _went_with_the_job(own, fates)]
    current = [own for own in fates if own.is_running or not family.survived(Failure(own))]
    stuck = None if has_finished else hang.find(store, current)

    findings = []
    if stuck:
        # What ends a job that is already stuck, be it a timeout or its user, is not what went wrong.
        earlier = [own for own in fatal if own.moment < stuck.since + hang.PATIENCE_NS]
        later = fatal[len(earlier) :]
        if not (later and hang.is_own_fault(store, later[0], stuck.waiters)):
            fatal, findings = earlier, [stuck.finding]
    caught = (
        Failure(fate, after_last_step(fate, CaughtError))
        for fate in fates
        if not fate.status and not fate.error
    )
    others = [*failures, *(own for own in caught if out_of_memory.is_out(own.error))]
    if fatal:
        blamed = crash.first_to_fail(store, fates, fatal)
        findings.insert(0, crash.describe(store, blamed, fatal))
        others = [own for own in others if own != blamed]
    elif not findings and status and status != -signal.SIGINT and not was_stopped:
        findings = [crash.of_command(status)]
    sentences = _in_sentences(others)[:_MOST_SENTENCES]
    if not findings:
        remark = f"The job went on after {counted(len(failures), 'failure')}" if failures else ""
        remark += f"{', and finished' * has_finished}." * bool(remark)
        interrupted = f"It {describe_status(status)}." if status else ""
        return Endings([], warnings, status, sentences, f"{remark} {interrupted}".strip())
    first = findings[0]
    findings[0] = replace(first, cause=first.cause + _closing_words(first.cause, status, has_finished))
    return Endings(findings, warnings, status, sentences)


def _starved_a_thread(failure: Failure) -> bool:
    """A parent can check its child and try again, but a thread that ran out of memory just stays dead."""
    return failure.is_of_thread and out_of_memory.is_out(failure.error)


def _cut_the_work_short(failure: Failure, fates: list[Fate]) -> bool:
    """In a job that finished in good order."""
    if _starved_a_thread(failure):
        return True
    if any(has_stepped_since(own, failure.moment) for own in fates):
        return False
    is_helper = not (failure.fate.is_worker or is_root(failure.fate.process))
    return not _went_with_the_job(failure, fates) and not (is_helper and any(own.steps for own in fates))


def _went_with_the_job(failure: Failure, fates: list[Fate]) -> bool:
    """A child that went with no status once the work was done was most likely ended by its parent."""
    return not (
        failure.error or failure.fate.exit or any(has_stepped_since(own, failure.moment) for own in fates)
    )


def _closing_words(cause: str, status: int | None, has_finished: bool) -> str:
    if status:
        return "" if describe_status(status) in cause else f" The job {describe_status(status)}."
    return " The job still finished" + " with status 0" * (status == 0) + "." if has_finished else ""


def _in_sentences(failures: list[Failure]) -> list[str]:
    """Ranks that fail alike share one, and errors come before signals."""
    alike: defaultdict[object, list[Failure]] = defaultdict(list)
    for own in sorted(failures, key=lambda own: not own.error):
        # The job's own status is in the headline.
        if own.has_raised or not is_root(own.fate.process) or not own.fate.exit:
            alike[own.what, re.sub(r"\d+", "", own.message), own.raised_at[:3]].append(own)
    sentences = []
    for first, *rest in alike.values():
        others = f" and {counted(len(rest), 'other')}" if rest else ""
        place = f" in {first.raised_at._replace(rank=None)}" if first.raised_at.file else ""
        message = f": {first.message}" if first.message else ""
        what = re.sub(r"^was ", "were ", first.what) if rest else first.what
        sentences.append(f"{first.who}{others} {what}{place}{message}.")
    return sentences
