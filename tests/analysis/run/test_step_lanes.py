import numpy as np

from opscope.analysis.run.phases import Phases
from opscope.analysis.run.step_lanes import lanes_of


def lanes(rows, tracks=None):
    """Each row is a track, a start and an end."""
    track, start, end = np.array(rows, np.int64).reshape(-1, 3).T
    phases = Phases(track, start, end, *np.zeros((4, len(track)), np.int64))
    return lanes_of(phases, np.unique(track) if tracks is None else np.array(tracks, np.int64))


def test_threads_that_follow_each_other_share_a_lane():
    assert lanes([(1, 0, 10), (2, 5, 15), (3, 10, 20), (4, 15, 30)]) == [[1, 3], [2, 4]]


def test_the_threads_of_a_pool_keep_their_lanes_though_they_take_turns():
    assert lanes([(1 + turn % 3, 10 * turn, 10 * turn + 5) for turn in range(9000)]) == [[1], [2], [3]]


def test_a_thread_id_that_is_used_again_takes_no_lane_in_between():
    rows = [(1 + turn % 5000, 10 * turn, 10 * turn + 25) for turn in range(20_000)]
    found = lanes(rows)
    assert len(found) < 10 and sorted(track for lane in found for track in lane) == list(range(1, 5001))
    for lane in map(set, found):
        start, end = np.array([row[1:] for row in rows if row[0] in lane]).T
        assert (start[1:] >= end[:-1]).all()


def test_without_phases_there_are_no_lanes():
    assert lanes([]) == [] and lanes([(1, 0, 10)], tracks=[2]) == []
