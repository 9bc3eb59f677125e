"""How long a message between processes was held up by its own sender.

Other threads of the sending process carry the message: they pickle it, write it, and hand over the files of
its tensors. They need the GIL for that, while the sender has gone on to make the next one.
"""

import numpy as np

from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.points import read_points
from opscope.analysis.run.intervals import Times, union
from opscope.analysis.run.selection import process_of_tracks
from opscope.formats.kinds import SampleState, Sleep, Wait
from opscope.reading.tables.store import Store


def held_by_senders(store: Store, graph: Graph, shift: Times) -> Times:
    """For each row, that part of its handover. It is sampled, so a sender's messages share one proportion."""
    ops, process = graph.ops, process_of_tracks(store)
    held = np.zeros(len(ops.end), np.int64)
    rows = np.flatnonzero(graph.crosses & (ops.kind == Wait.GET))
    sent = ops.source[rows]
    since, until, sender = np.maximum(ops.end[sent], ops.start[rows]), ops.end[rows], ops.track[sent]
    writers = np.unique(ops.track[ops.kind == Wait.SEND])
    if not len(rows) or not len(writers):
        return held
    points = read_points(store, np.union1d(sender, writers).tolist(), shift, union(since, until))
    is_kept_out = np.isin(points.track, writers) & (points.sleep == Sleep.INTERPRETER)
    for track in np.unique(sender).tolist():
        its = sender == track
        own = points.taking((points.track == track) & union(since[its], until[its]).contains(points.time))
        carriers = points.taking(is_kept_out & (process[points.track] == process[track]))
        waiting = union(carriers.time + 1 - carriers.weight, carriers.time + 1)
        holds = (own.state == SampleState.PYTHON) & waiting.contains(own.time)
        held[rows[its]] = (until - since)[its] * (own.weight[holds].sum() / max(own.weight.sum(), 1))
    return held
