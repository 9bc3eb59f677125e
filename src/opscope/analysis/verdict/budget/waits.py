"""Follows the waits of the stepping threads through the graph, to the work that they waited for."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from opscope.analysis.graph.building import MOST_KERNELS, build_graph, shift_to
from opscope.analysis.graph.contents import Contents
from opscope.analysis.graph.devices import Device
from opscope.analysis.graph.graph import Graph
from opscope.analysis.graph.operations import numbered
from opscope.analysis.graph.path import Path, path_of_each_step, path_of_each_wait, path_of_loop
from opscope.analysis.run.collective_times import collective_times
from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.kernels import WORK
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.run.steps import Steps
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget.culprits import Activity
from opscope.analysis.verdict.budget.entry import Cause, Entry, scaled, time_of
from opscope.analysis.verdict.budget.feeding import Feeding
from opscope.analysis.verdict.budget.run import Run
from opscope.formats.kinds import Phase, SampleState, Sleep, Wait
from opscope.reading.tables.dimensions import Frame

_MOST_DEVICES = 16


def follow_waits(run: Run, feeding: Feeding, peers: list[Run]) -> "Waits | None":
    if not run.steps.count:
        return None
    runs = [run, *_peers_with_devices(run, peers)] if run.device and not run.stepping_tracks[1:] else []
    steps = _end_to_end(run.steps) if runs else run.steps
    graph = build_graph(
        run.store, steps, bool(peers), [Device(own.steps, own.device) for own in runs if own.device]
    )
    return Waits(run, feeding, graph, runs[1:]) if graph else None


def follow_handoffs(run: Run) -> "Waits | None":
    """Only those between its own threads and helpers, without the cost of reading ranks and kernels."""
    graph = build_graph(run.store, run.steps, with_ranks=False) if run.steps.count else None
    return Waits(run, Feeding(run), graph, []) if graph else None


def _peers_with_devices(run: Run, peers: list[Run]) -> list[Run]:
    """Of a large job, the ranks that wait least. The others are not the limit before these are."""
    assert run.device
    times = run.store.derived(collective_times) if peers else None
    if not times or not (np.isin(times.parts.track, run.device.track) & (times.parts.number >= 0)).any():
        return []
    known = times.parts.rank >= 0
    waited = np.bincount(times.parts.rank[known], times.wait[known])
    joining = [peer for peer in peers if (peer.process.rank or 0) < len(waited)]
    affordable = np.clip(2 * MOST_KERNELS // min(len(run.device.start), MOST_KERNELS), 2, _MOST_DEVICES - 1)
    chosen = sorted(joining, key=lambda peer: waited[peer.process.rank or 0])[:affordable]
    return [peer for peer in chosen if peer.device]


def _end_to_end(steps: Steps) -> Steps:
    """A device works on through the moments between two marked steps."""
    following = np.append(steps.start[1:], steps.end[-1])
    is_close = following - steps.end < np.median(steps.end - steps.start)
    return replace(steps, end=np.where(is_close, np.maximum(following, steps.start), steps.end))


class Waits:
    def __init__(self, run: Run, feeding: Feeding, graph: Graph, peers: list[Run]) -> None:
        """`peers` are the other ranks whose devices are in the graph."""
        self._run, self._feeding, self.graph, self.peers = run, feeding, graph, peers
        self.contents = Contents(run.store, graph, shift_to(run.store, run.steps))
        self.is_one_loop = False  # whose pace the graph can replay
        if run.stepping_tracks[1:]:
            self.path = path_of_each_wait(graph)
        elif graph.is_one_loop and not self._has_clients(whole := path_of_loop(graph)):
            self.path, self.is_one_loop = whole, True
        else:
            self.path = path_of_each_step(graph)
        track, path = graph.ops.track, self.path
        self._is_elsewhere = (track[path.row] != track[path.wait]) | graph.is_suspended[path.row]

    def _has_clients(self, path: Path) -> bool:
        """A stray sample of a helper that serves this loop, as a manager does, makes it no server."""
        times, _ = self.contents.share_out(path.row, path.end - path.start)
        idle = times[self.contents.points.sleep == Sleep.CLIENT].sum()
        return not self._run.trains and bool(idle > thresholds.LEAST_ROW * self.graph.windows.total)

    def elsewhere(self, tracks: list[int], moments: Intervals) -> tuple[Intervals, list[Entry]]:
        """The moments in which the path is not on those threads, and what it goes through meanwhile."""
        run, ops = self._run, self.graph.ops
        chosen = self._is_elsewhere & np.isin(ops.track[self.path.wait], tracks)
        row, start, end, wait = (column[chosen] for column in self.path)
        time = moments.within(start, end)
        is_once = self._worst_step().contains(end - 1)
        is_loading = run.during(Phase.DATA, tracks).contains(ops.end[wait] - 1)
        is_own_task = row == wait
        group = numbered(ops.frame[wait], ops.kind[wait], is_loading, is_once, is_own_task)
        found = []
        for first in np.unique(group, return_index=True)[1].tolist():
            own = group == group[first]
            waiting = self._waiting_in(wait[own])
            is_input = is_loading[first] or (waiting.frames and self._feeding.feeds(waiting))
            like = Entry(
                Cause.INPUT if is_input else Cause.BLOCKED,
                0,
                is_once=bool(is_once[first]),
                waiting=None if is_own_task[first] else waiting,
                is_for_a_lock=bool(ops.kind[wait[first]] == Wait.ACQUIRE),
            )
            found += self._entries(like, row[own], time[own])
        return union(start, end) & moments, found

    def _waiting_in(self, rows: Times) -> Activity:
        ops = self.graph.ops
        frames = stack_of(self._run.store, int(ops.frame[rows[0]])).frames
        return Activity(frames, SampleState.WAITING, 0, Sleep.LOCK, ops.start[rows], ops.end[rows])

    def _entries(self, like: Entry, rows: Times, times: Times) -> list[Entry]:
        points = self.contents.points
        shares, unseen = self.contents.share_out(rows, times)
        points, shares = points.taking(shares > 0), shares[shares > 0]
        alike = numbered(points.frame, points.state, points.sleep)
        found = []
        for first, time in zip(
            np.unique(alike, return_index=True)[1], np.bincount(alike, shares), strict=True
        ):
            frames = stack_of(self._run.store, int(points.frame[first])).frames
            own, state = points.taking(alike == alike[first]), SampleState(points.state[first])
            seen = Activity(frames, state, time, Sleep(points.sleep[first]), own.time - own.weight, own.time)
            found.append(replace(like, time=float(time), seen=seen if frames else None))
        return found + [replace(like, time=unseen)] * (unseen > 0)

    @cached_property
    def _blocked(self) -> Intervals:
        """When the stepping threads themselves stood in the waits that are followed."""
        graph = self.graph
        is_stepping = np.isin(graph.lane, graph.lane[graph.steps])
        own = ((graph.was_blocked & graph.is_handoff) | graph.is_suspended) & is_stepping
        start = np.where(graph.is_suspended, graph.since, graph.ops.start)
        held = union((graph.ops.end - graph.held)[is_stepping], graph.ops.end[is_stepping])
        return (union(start[own], graph.ops.end[own]) | held) & graph.windows

    def _worst_step(self) -> Intervals:
        """One that waited far longer than the others, if any. What happened once is nothing to fix."""
        return self._run.cover(self._run.unusual(self._blocked)[-1:])

    def _sites(self, rows: np.ndarray) -> set[Frame]:
        ops = self.graph.ops
        frames = np.unique(ops.frame[rows & np.isin(ops.track, self._run.stepping_tracks)]).tolist()
        return {frame for number in frames for frame in stack_of(self._run.store, number).frames[-1:]}

    @cached_property
    def followed_sites(self) -> set[Frame]:
        """The lines at which a wait has an edge."""
        return self._sites((self.graph.ops.source >= 0) & (self.graph.ops.start < self.graph.ops.end))

    @cached_property
    def unexplained_sites(self) -> set[Frame]:
        return self._sites(self.graph.is_unexplained) - self.followed_sites

    def for_the_whole_run(self, own: list[Entry], elsewhere: list[Entry]) -> list[Entry]:
        """A long run's waits are followed in some stretches only. Those stand for the rest."""
        run, windows = self._run, self.graph.windows
        rest = (run.moments & union(run.start[:1], [run.end.max()])) - windows
        if not rest or not (away := time_of(elsewhere)):
            return own + elsewhere
        waits, others = ([entry for entry in own if entry.is_handover == wanted] for wanted in (True, False))
        # The path also goes past some of the loop's own work, in proportion to its waiting.
        counted = run.moments - run.device.cover(*WORK) if run.device else run.moments
        waited, blocked = time_of(waits), min((self._blocked & counted).total, away)
        # A device may hide all of that waiting.
        times = waited / max(blocked, 1) if blocked or not run.device else rest.total / windows.total
        more = min(away * times, waited + time_of(others) * self.is_one_loop, rest.total)
        changes = (waits, -min(waited, more)), (others, min(waited - more, 0)), (elsewhere, more)
        return [
            own for group, change in changes for own in scaled(group, 1 + change / max(time_of(group), 1))
        ]
