"""A server has no end of its own: it is stopped by a signal."""

import signal

from opscope.analysis.run.phases import read_phases
from opscope.analysis.run.selection import one_of
from opscope.analysis.run.steps import find_steps, is_training
from opscope.analysis.verdict.endings.failures import Failure
from opscope.analysis.verdict.endings.fates import LAST_MOMENTS_NS, Fate, is_root, place_of, sightings
from opscope.analysis.verdict.endings.hang import PATIENCE_NS
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store
from opscope.units import format_time


def is_server(store: Store) -> bool:
    """A job that trains may serve its metrics on the side."""
    return bool(store.row_counts["requests"]) and not any(
        is_training(store, steps, read_phases(store, steps.process)) for steps in find_steps(store)
    )


def was_stopped(store: Store, status: int | None) -> bool:
    """One that was stuck in a request may have been ended for that."""
    return status == -signal.SIGTERM and store.derived(is_server) and not store.derived(unanswered)


def went_with_it(failure: Failure, fates: list[Fate]) -> bool:
    """Nobody is left to learn the status of a child that is stopped with its server."""
    end = max((own.last_seen for own in fates if is_root(own.process)), default=0)
    status = failure.fate.status
    return not failure.error and status in (None, -signal.SIGTERM) and failure.moment > end - LAST_MOMENTS_NS


def unanswered(store: Store) -> str:
    """A sentence on a request that a thread had long been in at the end. It may be a stream, so no hang."""
    dimensions, in_request = store.dimensions, set()
    for number, frame in dimensions.frames.items():
        if frame.parent in in_request or dimensions.functions[frame.function].has(FileRole.REQUEST):
            in_request.add(number)
    for process, track, since, last in store.rows(
        f"""SELECT process, track, greatest(first, outside, answered) AS since, last FROM (
                SELECT track, min(start) AS first, max(start + dur) AS last,
                    max(start + dur) FILTER (NOT {one_of("frame", in_request)}) AS outside
                FROM samples GROUP BY 1
            ) LEFT JOIN (SELECT track, max(start + dur) AS answered FROM requests GROUP BY 1) USING (track)
            JOIN tracks ON track = id WHERE last - since >= {PATIENCE_NS} ORDER BY since LIMIT 1"""
    ):
        seen = [own for own in sightings(store, [process], last - LAST_MOMENTS_NS) if own.track == track]
        where = place_of(store, max(seen, key=lambda own: own.dur, default=None))
        return (
            f"A request was still unanswered after {format_time((last - since) / 1000)}, in {where}. "
            "It is in none of the figures."
        )
    return ""
