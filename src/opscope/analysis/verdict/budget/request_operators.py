"""What the requests with recorded operators say about the others, whose samples show only compiled code."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.requests import read_requests
from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.preemptions import find_preemptions
from opscope.analysis.run.selection import cover_of_spans, names_of_kind, one_of
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.entry import Cause
from opscope.formats.kinds import SampleState, SpanKind
from opscope.reading.tables.store import Store


class RequestOperators(NamedTuple):
    causes: dict[int, Cause]  # of the stacks that call PyTorch's operators: arithmetic or dispatch
    per_request: float  # eager operators


def read_request_operators(store: Store) -> RequestOperators:
    requests = store.derived(read_requests)
    hosts = [number for number, track in store.dimensions.tracks.items() if track.device is None]
    eager, in_graphs = (
        cover_of_spans(store, hosts, one_of("name", names_of_kind(store, kind)))
        for kind in (SpanKind.OPERATOR, SpanKind.GRAPH_OPERATOR)
    )
    has_any = (eager | in_graphs).within(requests.began, requests.end) > 0
    recorded = union(requests.began[has_any], requests.end[has_any])
    return RequestOperators(
        _causes(store, eager, recorded), recorded.contains(eager.start).sum() / max(has_any.sum(), 1)
    )


def _causes(store: Store, eager: Intervals, recorded: Intervals) -> dict[int, Cause]:
    """By most of a stack's samples: they lie in large operators, or in and between tiny ones."""
    frame, time, state, name = store.columns(
        f"SELECT frame, start + dur - 1, state, name FROM samples WHERE state != {SampleState.WAITING:d}"
    ).values()
    in_operator = (state == SampleState.OPERATOR) & (name > 0)
    is_large = eager.end - eager.start >= thresholds.TINY_NS
    in_long = in_operator & union(eager.start[is_large], eager.end[is_large]).contains(time)
    in_large = in_long & np.isin(name, _mostly_long(store))
    by_tiny = union(eager.start[~is_large] - thresholds.GLUE_NS, eager.end[~is_large]).contains(time)
    is_known = recorded.contains(time)
    known, large, tiny = (
        np.bincount(frame, is_known & own) for own in (is_known, in_large, (by_tiny | in_long) & ~in_large)
    )
    return {
        own: Cause.ARITHMETIC if large[own] >= tiny[own] else Cause.DISPATCH
        for own in np.unique(frame[in_operator]).tolist()
        if 2 * (large[own] + tiny[own]) > known[own]
    }


def _mostly_long(store: Store) -> Times:
    """The names with most of their time at work in long calls.

    The sampler may take the thread's CPU, which makes the very call that it sees a long one.
    """
    track, start, dur, name = store.columns(
        f"SELECT track, start, dur, name FROM spans WHERE dur >= {thresholds.TINY_NS}"
    ).values()
    lost = np.zeros_like(dur)
    for its, rows in find_preemptions(store).by_thread(track):
        lost[rows] = its.within(start[rows], start[rows] + dur[rows])
    in_long = np.bincount(name, dur - lost, len(store.dimensions.names) + 1)
    for own, time in store.rows(
        f"SELECT name, sum(dur) FROM spans WHERE dur < {thresholds.TINY_NS} GROUP BY 1"
    ):
        in_long[own] -= time
    return np.flatnonzero(in_long > 0)
