"""The operators of the steps that are examined closely, each split into dispatch and arithmetic."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.graph.operations import numbered
from opscope.analysis.hardware.work import bytes_on_host
from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.selection import Selection, names_of_kind, one_of, selected
from opscope.analysis.verdict.budget.run import Run
from opscope.analysis.verdict.thresholds import (
    CACHE_BYTES_PER_NS,
    GLUE_NS,
    LOOP_CALLS,
    LOOP_ROUNDS,
    SHAPES_COST_NS,
    SPAN_COST_NS,
    TINY_NS,
)
from opscope.formats.kinds import LayerCall, Phase, SpanKind
from opscope.reading.tables.roles import NameRole


class Operators(NamedTuple):
    """The outermost ones that do work, by start."""

    start: Times
    end: Times
    name: Times
    layer: Times
    detail: Times
    dispatch: Times  # the part of its time
    lost: Times  # the part for which it was preempted
    ours: Times  # what recording it and those inside it added
    is_eager: NDArray[np.bool_]
    in_loop: NDArray[np.bool_]
    after: Times  # when the Python that calls it began; its own start if a longer stretch came before it
    until: Times  # its own end or, for the last before light steps, that of a short stretch up to them
    weight: NDArray[np.float64]  # how many steps its own stands for

    @property
    def arithmetic(self) -> Times:
        return self.end - self.start - self.dispatch - self.lost

    def cover(self, chosen: Any = slice(None)) -> Intervals:
        return union(self.start[chosen], self.end[chosen])

    def glue(self, chosen: NDArray[np.bool_]) -> Intervals:
        chosen = chosen & self.is_eager
        last = chosen & (self.until > self.end)
        return union(self.after[chosen], self.start[chosen]) | union(self.end[last], self.until[last])

    def near(self, moments: Intervals) -> Times:
        """The rows of those that, with their glue, reach into the moments. There is at least one moment."""
        low, high = (
            np.searchsorted(self.until, moments.start[0]),
            np.searchsorted(self.after, moments.end[-1]),
        )
        return np.flatnonzero(moments.within(self.after[low:high], self.until[low:high] + 1) > 0) + int(low)


def read_operators(run: Run, tracks: list[int], moments: Intervals) -> Operators:
    store, sample = run.store, run.sample
    names = store.dimensions.names
    works = [n for n in names_of_kind(store, SpanKind.OPERATOR) if not names[n].has(NameRole.WRAPPER)]
    # Where operators have namespaces, a name without one is a node of the backward pass.
    eager = [n for n in works if names[n].name.partition("::")[0].isidentifier() and "::" in names[n].name]
    eager = eager or [n for n in works if "::" not in names[n].name]
    process = run.steps.process
    spans = selected(store, "spans", Selection({process: None}, {process: moments}))
    found = store.columns(
        f"SELECT start, dur, own, name, layer, detail, track FROM {spans} "
        f"WHERE {one_of('track', run.threads)} "
        f"AND {one_of('name', [*eager, *names_of_kind(store, SpanKind.GRAPH_OPERATOR)])} "
        "ORDER BY start, dur DESC"
    )
    backward = run.during(Phase.BACKWARD)
    # Another thread's operators, such as a producer's, are not on the step's path. Backward's are.
    on_path = np.isin(found["track"], tracks) | backward.contains(found["start"])
    start, dur, own, name, layer, detail, track = (
        column[on_path].astype(np.int64) for column in found.values()
    )
    is_eager = np.isin(name, eager)
    is_outermost = start >= np.concatenate([start[:1], np.maximum.accumulate(start + dur)[:-1]])
    owner = np.cumsum(is_outermost) - 1
    calling = _calling(
        own * (is_eager & (own < TINY_NS)), name, detail, bytes_on_host(store, track, name, detail)
    )
    dispatch = np.bincount(owner, calling).astype(np.int64)
    ours = np.bincount(owner, (SPAN_COST_NS + SHAPES_COST_NS * (detail > 0)) * (not run.is_imported))
    start, dur, name, layer, detail = (column[is_outermost] for column in (start, dur, name, layer, detail))
    is_eager = is_eager[is_outermost]
    end, preemptions = start + dur, run.preemptions.of(tracks)
    lost = preemptions.within(start, end)
    dispatch = np.minimum(dispatch, dur - lost)

    # An optimizer loops over the parameters, and backward repeats whatever loop the forward pass had.
    in_backward = backward.contains(start)
    in_optimizer = (run.during(Phase.OPTIMIZER) - run.during(Phase.FORWARD)).contains(start)
    is_small = is_eager & (dur - lost - dispatch < 2 * TINY_NS)
    step = (np.searchsorted(run.start, start, "right") - 1).clip(min=0)
    passes = np.bincount(np.searchsorted(run.start, backward.start, "right"), minlength=len(run.start) + 1)[
        1:
    ]
    issued = is_small & ~in_backward & ~in_optimizer
    in_loop = issued & _repeats(numbered(step, name, layer, issued), passes[step])
    in_loop |= issued & np.isin(layer, _looped_layers(run, tracks, moments))
    place = numbered(step, layer)
    in_loop |= is_small & in_backward & np.isin(place, place[in_loop])
    if in_backward.any():  # the node of a custom function may have a loop of its own
        node = _node_at(run, spans, start, set(works) - set(eager))
        in_node = is_small & in_backward & (node >= 0)
        in_loop |= in_node & _repeats(numbered(node, name, layer, in_node), np.ones_like(node))
    # Light steps have no operators. The first after them follows the start of its step, and what follows the
    # last before them calls one that was not recorded.
    window = np.searchsorted(run.examined.start, start, "right")
    after = np.maximum(np.append(0, end)[:-1], np.append(0, run.examined.start)[window])
    is_last = np.diff(window, append=-1) != 0
    until = np.maximum(end, np.append(0, run.examined.end)[window] * is_last)

    def is_glue(since: Times, to: Times) -> NDArray[np.bool_]:
        return to - since - run.delays.within(since, to) - preemptions.within(since, to) <= GLUE_NS

    return Operators(
        start,
        end,
        name,
        layer,
        detail,
        dispatch,
        lost,
        ours.astype(np.int64),
        is_eager,
        in_loop,
        np.where(is_glue(after, start), after, start),
        np.where(is_glue(end, until), until, end),
        sample.weights.at(start),
    )


def _node_at(run: Run, spans: str, start: Times, names: set[int]) -> Times:
    """For each time, a number for the call of those names that it lies in, or -1."""
    began, ended = run.store.columns(
        f"SELECT start, start + dur FROM {spans} WHERE {one_of('track', run.threads)} "
        f"AND {one_of('name', names)} ORDER BY start"
    ).values()
    node = np.searchsorted(began, start, "right") - 1
    return np.asarray(np.where(start < np.append(ended, 0)[node], node, -1))


def _repeats(kind: Times, passes: Times) -> NDArray[np.bool_]:
    """Whether a loop makes the calls of each kind. Each step is judged alone, as a loop may run in only some.

    A few backward passes are micro-batches, each of which runs the model once. Many are themselves the loop.
    """
    return np.asarray(
        np.bincount(kind)[kind] >= LOOP_CALLS * np.where(passes < LOOP_CALLS, passes.clip(1), 1)
    )


def _looped_layers(run: Run, tracks: list[int], moments: Intervals) -> Times:
    """Those that one call of their model calls over and over, as it does a recurrent cell."""
    process, forward = run.steps.process, run.during(Phase.FORWARD, tracks)
    calls = selected(run.store, "layer_calls", Selection({process: None}, {process: moments}))
    start, layer = run.store.columns(
        f"SELECT start, layer FROM {calls} WHERE {one_of('track', tracks)} "
        f"AND kind = {LayerCall.FORWARD:d} AND layer > 0"
    ).values()
    rows = forward.contains(start)
    kind = numbered(np.searchsorted(forward.start, start[rows], "right"), layer[rows])
    return np.unique(layer[rows][np.bincount(kind)[kind] >= LOOP_ROUNDS])


def _calling(time: Times, name: Times, detail: Times, size: Times) -> NDArray[np.float64]:
    """Tiny operators' time, less what moving their data needs. Calls with shapes stand for those without."""
    moving = np.minimum(size / CACHE_BYTES_PER_NS, time)
    part = np.bincount(name, moving) / np.maximum(np.bincount(name, time * (detail > 0)), 1)
    return np.asarray(time - np.where(detail > 0, moving, time * part[name]))
