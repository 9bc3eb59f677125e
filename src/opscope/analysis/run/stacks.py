"""Sampled Python stacks, without what is not the program's own work."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.analysis.run.selection import Selection, selected
from opscope.analysis.run.steps import find_steps
from opscope.formats.kinds import Origin, SampleState
from opscope.reading.tables.dimensions import Frame, Function, Track
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store


class Stack(NamedTuple):
    frames: tuple[Frame, ...] = ()  # outermost first, without opscope's own and those that launched it
    user: Frame | None = None  # the innermost frame of the user's code
    model_caller: Frame | None = None  # the user's frame that called the outermost module
    importing: bool = False  # below the user's code, a library is being imported
    ours: bool = False  # the innermost frame was opscope's

    @property
    def owner(self) -> Frame | None:
        """The frame that answers for this stack's time and memory."""
        return self.user or (self.frames[-1] if self.frames else None)


class Sampled(NamedTuple):
    """All the time that threads spent in one stack and state."""

    stack: Stack
    state: SampleState
    holds_up_work: bool  # it is a main thread, or takes steps
    dur: int


@dataclass
class Samples:
    kept: list[Sampled] = field(default_factory=list)
    # The nanoseconds that were left out.
    importing: int = 0
    idle: int = 0  # helper threads and workers that waited, outside the user's code
    ours: int = 0


@dataclass
class StackNode:
    """A function as reached through one chain of callers. The root has no function."""

    function: Function | None
    total_us: float = 0
    self_us: float = 0
    children: dict[int, "StackNode"] = field(default_factory=dict)  # by function number


def passes_through(store: Store, frames: Iterable[Frame], role: FileRole) -> bool:
    return any(store.dimensions.functions[frame.function].has(role) for frame in frames)


def stack_of(store: Store, frame: int) -> Stack:
    known = store.derived(_stacks_so_far)
    frames, missing = store.dimensions.frames, []
    outer = frame
    while outer not in known:
        missing.append(outer)
        outer = frames[outer].parent
    for number in reversed(missing):
        inner = frames[number]
        known[number] = _deeper(known[inner.parent], inner, store.dimensions.functions[inner.function])
    return known[frame]


def read_samples(store: Store, selection: Selection | None = None) -> Samples:
    samples = Samples()
    # A main thread that takes none of the steps, as a server's does not, holds up nothing by waiting.
    working = {steps.process: set(steps.track.tolist()) for steps in find_steps(store)}
    merged: defaultdict[tuple[int, int, bool], int] = defaultdict(int)
    for track_number, frame, state, dur in store.rows(
        f"SELECT track, frame, state, sum(dur) FROM {selected(store, 'samples', selection)} "
        "GROUP BY ALL ORDER BY ALL"
    ):
        track, stack = store.dimensions.tracks[track_number], stack_of(store, frame)
        leads = _is_main_thread(track) and not store.dimensions.processes[track.process].is_child
        stands_by = leads and track.process in working and track_number not in working[track.process]
        # Our wrappers are also innermost while the compiled code that they wrap runs, which is the user's.
        if not stack.frames or (stack.ours and state == SampleState.PYTHON):
            samples.ours += dur
        elif stack.importing:
            samples.importing += dur
        elif state == SampleState.WAITING and (stands_by or (not stack.user and not leads)):
            samples.idle += dur
        else:
            holds_up_work = _is_main_thread(track) or track_number in working.get(track.process, ())
            merged[frame, state, holds_up_work] += dur
    samples.kept = [
        Sampled(stack_of(store, frame), SampleState(state), main, dur)
        for (frame, state, main), dur in merged.items()
    ]
    return samples


def stack_tree(store: Store, selection: Selection | None = None) -> StackNode:
    """The stacks of all threads merged, as a flame graph draws them."""
    root = StackNode(None)
    for sampled in read_samples(store, selection).kept:
        node = root
        node.total_us += sampled.dur / 1000
        for frame in sampled.stack.frames:
            function = store.dimensions.functions[frame.function]
            if function.has(FileRole.MODULE_CALL) and function.name.endswith("_call_impl"):
                continue  # two of these stand between every layer and the next
            if frame.function not in node.children:
                node.children[frame.function] = StackNode(function)
            node = node.children[frame.function]
            node.total_us += sampled.dur / 1000
        node.self_us += sampled.dur / 1000
    return root


def _stacks_so_far(store: Store) -> dict[int, Stack]:
    return {0: Stack()}


def _is_main_thread(track: Track) -> bool:
    return track.tid == track.pid or track.label == "MainThread"


def _deeper(outer: Stack, frame: Frame, function: Function) -> Stack:
    if function.origin == Origin.OPSCOPE:
        return outer._replace(ours=True)
    if function.origin == Origin.USER:
        return Stack((*outer.frames, frame), frame, outer.model_caller)
    if function.file.endswith("multiprocessing/process.py") and function.name.endswith("_bootstrap"):
        # A forked worker has its parent's frames above this one, and runs none of them.
        return Stack((frame,))
    if not outer.frames and function.file.endswith(("runpy.py", "<frozen runpy>")):
        return outer
    importing = outer.importing or function.has(FileRole.IMPORT)
    model_caller = outer.model_caller or (outer.user if function.has(FileRole.MODULE_CALL) else None)
    return Stack((*outer.frames, frame), outer.user, model_caller, importing)
