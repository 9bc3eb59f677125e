"""The causes of sleeps that no edge leads away from: a client, the GIL, an engine, or none that is known."""

from dataclasses import replace

from opscope.analysis.run.intervals import Intervals
from opscope.analysis.verdict.budget.culprits import Activity, function_of
from opscope.analysis.verdict.budget.entry import Cause, Entry, spread
from opscope.analysis.verdict.budget.feeding import Feeding
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.budget.samples import cover_of
from opscope.analysis.verdict.budget.waits import Waits
from opscope.formats.kinds import Origin, SampleState, Sleep


def explain_sleep(run: Run, feeding: Feeding, waits: Waits | None, entry: Entry) -> list[Entry]:
    seen = entry.seen
    # An operator needs the GIL too, to free a tensor that Python has seen.
    if seen and (seen.state, seen.sleep) == (SampleState.OPERATOR, Sleep.INTERPRETER) and not entry.waiting:
        is_work = entry.cause in (Cause.ARITHMETIC, Cause.HOST, Cause.INPUT)
        return _holders_of_the_interpreter(run, entry, cover_of([seen]) & run.moments) if is_work else [entry]
    if not seen or entry.cause not in (Cause.INPUT, Cause.BLOCKED):
        return [entry]
    if seen.state != SampleState.WAITING:
        # A library's line that takes from a queue also unpacks what it gets. A user's line may do more.
        sites = waits.followed_sites.intersection(seen.frames) if waits and not entry.waiting else ()
        is_unpacking = any(function_of(run.store, site).origin != Origin.USER for site in sites)
        return [replace(entry, is_handover=True) if is_unpacking else entry]
    if seen.sleep == Sleep.CLIENT and not run.trains:
        return [replace(entry, cause=Cause.IDLE)]
    if entry.waiting:  # another lane's own time
        return [entry]
    moments = cover_of([seen]) & run.moments
    if seen.sleep == Sleep.INTERPRETER:
        return _holders_of_the_interpreter(run, entry, moments)
    if entry.cause == Cause.BLOCKED and seen.sleep == Sleep.LOCK and _is_for_the_engine(run, seen):
        return [replace(entry, cause=Cause.ARITHMETIC)]
    if waits and not waits.followed_sites.isdisjoint(seen.frames):
        entry = replace(entry, is_handover=True)
    if entry.cause == Cause.INPUT:
        return [entry]
    if run.has_waits:
        is_unknown = bool(waits and not waits.unexplained_sites.isdisjoint(seen.frames))
        is_unknown &= seen.sleep == Sleep.LOCK
    else:
        # Without edges and sockets, a server's wait for requests looks like any other.
        is_in_library = function_of(run.store, seen.frames[-1]).origin != Origin.USER
        is_unknown = seen.sleep == Sleep.LOCK or (is_in_library and not run.trains)
    # A loop that trains has no clients, so a wait for what feeds it is a wait for input.
    if feeding.feeds(seen) and (run.trains or not is_unknown):
        return [replace(entry, cause=Cause.INPUT)]
    return [replace(entry, cause=Cause.UNEXPLAINED) if is_unknown else entry]


def _holders_of_the_interpreter(run: Run, entry: Entry, moments: Intervals) -> list[Entry]:
    # All threads are sampled together, so the holder's sample ends with the waiter's.
    others = run.threads if run.stepping_tracks[1:] else set(run.threads) - set(run.stepping_tracks)
    holders = [own for own in run.samples.within(others, moments) if own.state == SampleState.PYTHON]
    return spread(Cause.GIL, entry.time, holders, is_once=entry.is_once, waiting=entry.seen)


def _is_for_the_engine(run: Run, waiting: Activity) -> bool:
    # A sample shows only the moment of its end, and a wait may be shorter than the time between two samples.
    return waiting.end is not None and run.engine.is_waited_for(waiting.end - 1)
