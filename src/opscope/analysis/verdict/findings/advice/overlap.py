"""Why slow work in threads, tasks or processes does not overlap, from what let each piece of it start."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.graph.operations import NONE, latest
from opscope.analysis.run.intervals import Times
from opscope.analysis.run.selection import with_helpers
from opscope.analysis.run.stacks import passes_through, stack_of
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.waits import Waits
from opscope.analysis.verdict.findings.advice.words import Words
from opscope.analysis.verdict.findings.calls import entry_into_a_library, package_of
from opscope.formats.kinds import SampleState, Sleep, Wait
from opscope.reading.tables.roles import FileRole


class Reason(NamedTuple):
    evidence: str
    advice: str


def why_it_does_not_overlap(words: Words) -> Reason | None:
    found, waits = _blocks_the_event_loop(words) or _starts_processes(words), words.budget.waits
    return _held_back(words, waits) if waits and not found else found


def outside_the_lock(name: str) -> str:
    return f"If {name} can do without that lock, call it outside."


def is_awaited(words: Words) -> bool:
    """Whether a task sleeps in it, as against a thread."""
    return _is_mostly(words, [own for own in words.seen if _package(words, own) == "asyncio"])


def is_a_wait_without_a_waker(words: Words) -> bool:
    """It sleeps on a lock or a condition, until a timeout or inside a library. More threads would too."""
    return _is_mostly(words, [own for own in words.seen if own.sleep == Sleep.LOCK])


def _is_mostly(words: Words, some: list[culprits.Activity]) -> bool:
    return 2 * culprits.total(some) > culprits.total(words.seen)


def _package(words: Words, activity: culprits.Activity) -> str:
    entered = entry_into_a_library(words.store, activity)
    return package_of(culprits.function_of(words.store, entered).file) if entered else ""


def _blocks_the_event_loop(words: Words) -> Reason | None:
    """The thread itself sleeps while it runs a task. An `await` would have left the loop's frames."""
    blocking = [
        own
        for own in words.seen
        if own.state == SampleState.WAITING and passes_through(words.store, own.frames, FileRole.EVENT_LOOP)
    ]
    if not _is_mostly(words, blocking):
        return None
    return Reason(
        "That blocks the event loop, so no other task runs.", f"Await {words.name} with asyncio.to_thread."
    )


def _starts_processes(words: Words) -> Reason | None:
    run = words.run
    in_pool = [own for own in words.seen if _package(words, own) in ("multiprocessing", "concurrent")]
    if not _is_mostly(words, in_pool):
        return None
    helpers = with_helpers(run.store, run.steps.process)[1:]
    if len(helpers) < run.steps.count:
        return None
    return Reason(
        f"The run starts {len(helpers):,} processes for {run.steps.count:,} steps.",
        "Start the processes or their pool once, before the loop, and keep them.",
    )


def _held_back(words: Words, waits: Waits) -> Reason | None:
    """Looks at the wait before each piece of that work which is on the critical path."""
    graph, ops, path = waits.graph, waits.graph.ops, waits.path
    is_its = _segments_of(words, waits)
    time = np.bincount(path.row, path.end - path.start, len(is_its)) * is_its
    pieces, blocked = np.flatnonzero(time), np.flatnonzero(graph.was_blocked)
    if not len(pieces):
        return None
    lanes = np.unique(graph.lane[is_its])
    is_for_a_peer = graph.was_blocked & np.isin(graph.lane, lanes) & np.isin(graph.lane[ops.source], lanes)
    # A lock is not fair. Its holder may take it again and again, so the waits for it are not on the path.
    at_a_lock = np.flatnonzero(is_for_a_peer & (ops.kind == Wait.ACQUIRE))
    if 2 * (ops.end - ops.start)[at_a_lock].sum() > time.sum():
        return Reason(
            f"The threads take turns at a lock{_place_of(words, waits, at_a_lock)}.",
            outside_the_lock(words.name),
        )
    wait = np.append(blocked, NONE)[latest(graph.lane[blocked], blocked, graph.lane[pieces], pieces - 1)]
    # Only the first piece after a wait was held back by it. A lane that goes on to more is simply busy.
    in_order, done = np.argsort(graph.lane, kind="stable"), np.zeros(len(is_its))
    done[in_order] = np.cumsum((graph.work * is_its)[in_order])
    was_held = (wait != NONE) & (2 * (done[pieces] - graph.work[pieces] - done[wait]) < graph.work[pieces])
    by_a_peer = was_held & is_for_a_peer[wait]
    if 2 * time[pieces[by_a_peer]].sum() > time.sum():
        return Reason(
            f"Each call waits{_place_of(words, waits, wait[by_a_peer])} for another to end.",
            "Let more of them through at once there.",
        )
    by_the_loop = was_held & ~by_a_peer & np.isin(graph.lane[ops.source[wait]], graph.lane[graph.steps])
    # Work that uses a queue or a lock on its way has several pieces, all after one wait.
    each = len(np.unique(wait[by_the_loop])) / max(len(graph.steps) - len(graph.windows), 1)
    if 2 * time[pieces[by_the_loop]].sum() > time.sum() and round(each) > 1:
        return Reason(
            f"{each:.0f} times a step, the loop hands out one piece of that work and waits for it.",
            "Hand out all of a step's work to several workers first, and then collect the results.",
        )
    return None


def _segments_of(words: Words, waits: Waits) -> np.ndarray:
    """Whether each segment of the graph is mostly in the part's function."""
    store, place = words.store, words.part.where[:2]
    frames, index = np.unique(waits.contents.points.frame, return_inverse=True)
    is_inside = [
        any(culprits.function_of(store, frame)[:2] == place for frame in stack_of(store, number).frames)
        for number in frames.tolist()
    ]
    return np.asarray(waits.contents.mean_of_samples(np.array(is_inside, float)[index]) > 0.5)


def _place_of(words: Words, waits: Waits, rows: Times) -> str:
    """Where most of those waits are, as the end of a phrase."""
    frames = stack_of(words.store, int(np.bincount(waits.graph.ops.frame[rows]).argmax())).frames
    place = culprits.place(words.store, [culprits.Activity(frames, SampleState.WAITING, 1)])
    return f" in {place}" if place.function else ""
