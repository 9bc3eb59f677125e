"""Groups the threads that never work at once, since a server may start one for each request."""

from collections import defaultdict

import numpy as np

from opscope.analysis.run.groups import rows_by
from opscope.analysis.run.intervals import Times
from opscope.analysis.run.phases import Phases

# The kernel gives an ended thread's id to a later one, so one track may be many threads. A track that sits
# out this many phases of the others is not at work meanwhile.
_SAT_OUT = 1000


def lanes_of(phases: Phases, tracks: Times) -> list[list[int]]:
    """Each track goes to the first lane that is free for all of its stints."""
    track, start, end = _stints(phases, tracks)
    # Two stints overlap if either is under way at the other's start.
    until = np.maximum(np.searchsorted(start, end), np.arange(len(start)) + 1).tolist()
    taken = [0] * len(start)  # at the start of each stint, a bit for each lane that is at work
    lanes: defaultdict[int, list[int]] = defaultdict(list)
    for own, stints in sorted(rows_by(track).items(), key=lambda item: item[1][0]):
        met, busy = [other for stint in stints.tolist() for other in range(stint, until[stint])], 0
        for other in met:
            busy |= taken[other]
        lane = ~busy & (busy + 1)  # the lowest bit that is not set
        for other in met:
            taken[other] |= lane
        lanes[lane].append(own)
    return list(lanes.values())


def _stints(phases: Phases, tracks: Times) -> tuple[Times, Times, Times]:
    """The track, start and end of each stretch of a thread's work, by start."""
    track, start, end = (
        own[np.isin(phases.track, tracks)] for own in (phases.track, phases.start, phases.end)
    )
    rows = np.argsort(track, kind="stable")
    first = np.flatnonzero((np.diff(track[rows], prepend=-1) != 0) | (np.diff(rows, prepend=0) > _SAT_OUT))
    order = np.argsort(rows[first])
    return track[rows[first]][order], start[rows[first]][order], np.maximum.reduceat(end[rows], first)[order]
