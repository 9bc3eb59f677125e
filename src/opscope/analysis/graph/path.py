"""The critical path: the segments that its steps would have ended sooner without."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.operations import NONE, Role
from opscope.analysis.run.intervals import Times

_Walk = tuple[int, int]  # a row to start from, and the time to go back to


class Path(NamedTuple):
    """Pieces of segments. What lies between them is the time that a handoff itself took."""

    row: Times
    start: Times
    end: Times
    wait: Times  # the row through which the path left the stepping lane; its own if it has not


def path_of_loop(graph: Graph, crosses_ranks: bool = False) -> Path:
    """It stays in a worker for as long as that worker is the limit, whatever the loop does meanwhile."""
    windows = zip(graph.windows.start.tolist(), graph.windows.end.tolist(), strict=True)
    return _follow(
        graph, [(int(graph.steps_in(start, end)[-1]), start) for start, end in windows], crosses_ranks
    )


def path_of_each_step(graph: Graph) -> Path:
    """For a server, whose clients set the pace: a step's path goes back only to the step before."""
    steps, end = graph.steps.tolist(), graph.ops.end
    follows = graph.windows.contains(end[graph.steps]).tolist()
    return _follow(
        graph, [(b, int(end[a])) for (a, b), own in zip(pairwise(steps), follows, strict=False) if own]
    )


def path_of_each_wait(graph: Graph) -> Path:
    """For steps on several threads, each of which has a time of its own to account for."""
    ops = graph.ops
    rows = graph.was_blocked & np.isin(ops.track, ops.track[graph.steps]) & graph.windows.contains(ops.end)
    return _follow(graph, zip(np.flatnonzero(rows).tolist(), ops.start[rows].tolist(), strict=True))


def _follow(graph: Graph, walks: Iterable[_Walk], crosses_ranks: bool = False) -> Path:
    ops = graph.ops
    start, end, since, lane, previous, held, sent = (
        own.tolist()
        for own in (ops.start, ops.end, graph.since, graph.lane, graph.previous, graph.held, ops.source)
    )
    # A device that works is the limit whatever its host does, so this is the path while the device is idle.
    is_followed = graph.was_blocked & (graph.is_handoff | (crosses_ranks & graph.is_between_ranks))
    is_followed |= ops.kind == Role.MEETING
    source = np.where(is_followed, ops.source, NONE).tolist()
    is_step, stepping = (ops.kind == Role.STEP).tolist(), graph.on_stepping_lane().tolist()
    pieces = []
    for row, floor in walks:
        home, wait = lane[row], row
        while row != NONE and end[row] > floor:
            home = lane[row] if is_step[row] else home
            wait = row if lane[row] == home else wait
            if held[row]:
                pieces.append((sent[row], max(end[row] - held[row], floor), end[row], wait))
            if source[row] != NONE:
                row = source[row]
                continue
            pieces.append((row, max(since[row], floor), start[row], wait))
            # Of what came before a lane's first operation, only the stepping lane's side is known.
            row = stepping[row] if previous[row] == NONE else previous[row]
    found = np.array(pieces, np.int64).reshape(-1, 4)
    return Path(*found[found[:, 2] > found[:, 1]].T)
