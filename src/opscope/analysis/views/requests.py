"""A server's latency by route: time in line, work, and other waits."""

import numpy as np

from opscope.analysis.graph.latency import Share, spent_on
from opscope.analysis.graph.requests import follow_requests, read_requests
from opscope.analysis.run.groups import rows_by
from opscope.analysis.run.selection import Selection, process_of_tracks
from opscope.analysis.views.result import Result
from opscope.analysis.views.row import Field, Row, declared
from opscope.reading.tables.store import Store

NO_REQUESTS = (
    "There are no requests in this recording. They are recorded for uvicorn, hypercorn, gunicorn, waitress, "
    "and the servers of Flask and Django, when `steps` is not left out of --only."
)
UNSEEN = (
    "A request counts from when its last byte reached this host's kernel, which is known to a few "
    "milliseconds, until its answer was written. The network, a proxy, connecting and the client's own time "
    "are not in it. Nor is the kernel's queue, on a Unix socket or under hypercorn."
)
_NOT_FOLLOWED = (
    "The split of some routes is unknown, since no waits were recorded during their requests. That needs "
    "`functions` in --only, and a busy server records them in some stretches only."
)
_MOST_SPLIT = 100  # routes


class RequestRow(Row):
    name: Field[str] = declared("Route", is_name=True)
    count: Field[int]
    p50_us: Field[float] = declared("p50")
    p95_us: Field[float] = declared("p95")
    p99_us: Field[float] = declared("p99")
    mean_us: Field[float]
    queue_us: Field[float | None] = declared("In line")
    work_us: Field[float | None]
    wait_us: Field[float | None] = declared("Other waits")


def by_request(store: Store, selection: Selection | None = None) -> Result[RequestRow, Row]:
    """The route with the most time comes first."""
    if not store.row_counts["requests"]:
        return Result("request", [], Row(), [NO_REQUESTS])
    requests, pieces = store.derived(read_requests), store.derived(follow_requests)
    chosen = np.ones(len(requests.name), np.bool_)
    if selection:
        for process, here in rows_by(process_of_tracks(store)[requests.track]).items():
            chosen[here] = selection.holds(process, requests.end[here] - 1)
    totals = np.bincount(requests.name[chosen], requests.dur[chosen] + 1)
    rows = []
    for place, name in enumerate(np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)].tolist()):
        own = chosen & (requests.name == name)
        dur = requests.dur[own] / 1000
        spent = spent_on(store, pieces.only(own[pieces.request])) if place < _MOST_SPLIT else []
        whole = sum(part.time for part in spent)
        queue, work, wait = (
            float(dur.mean()) * sum(part.time for part in spent if part.share == share) / whole
            if whole
            else None
            for share in Share
        )
        p50, p95, p99 = np.percentile(dur, [50, 95, 99], method="higher").tolist()
        route = store.dimensions.names[name].name
        rows.append(
            RequestRow(
                name=route,
                count=len(dur),
                p50_us=p50,
                p95_us=p95,
                p99_us=p99,
                mean_us=float(dur.mean()),
                queue_us=queue,
                work_us=work,
                wait_us=wait,
            )
        )
    return Result(
        "request", rows, Row(), [UNSEEN, *[_NOT_FOLLOWED] * any(row.work_us is None for row in rows)]
    )
