"""From some moments of a run to the function that was at work in them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

from opscope.analysis.run.intervals import Times
from opscope.analysis.run.where import Where
from opscope.formats.kinds import Origin, SampleState, Sleep
from opscope.reading.tables.dimensions import Frame, Function
from opscope.reading.tables.roles import FileRole
from opscope.reading.tables.store import Store

# Not functions that anyone would look for by name. Their time is that of the function around them.
_ANONYMOUS = re.compile(r"<(listcomp|dictcomp|setcomp|genexpr)>$")


class Activity(NamedTuple):
    """All that was seen of one stack in one state."""

    frames: tuple[Frame, ...]  # outermost first
    state: SampleState
    weight: float  # nanoseconds, or the number of tensors that it made
    sleep: Sleep = Sleep.UNKNOWN
    start: Times | None = None  # of each sample
    end: Times | None = None


class Culprit(NamedTuple):
    where: Where
    function: int
    caller: str | None  # the user's function that called it


def function_of(store: Store, frame: Frame) -> Function:
    return store.dimensions.functions[frame.function]


def users_frames(store: Store, frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if function_of(store, frame).origin == Origin.USER]


def named_frames(store: Store, frames: Sequence[Frame], origin: Origin = Origin.USER) -> list[Frame]:
    return [
        frame
        for frame in frames
        if (function := function_of(store, frame)).origin == origin
        and function.file != "~"
        and not _ANONYMOUS.search(function.name)
    ]


def total(activities: Iterable[Activity]) -> float:
    return sum(activity.weight for activity in activities)


def blame(store: Store, activities: Sequence[Activity], origin: Origin = Origin.USER) -> Culprit | None:
    """The deepest function of that origin that has most of the weight, with its heaviest line."""
    weights: defaultdict[int, float] = defaultdict(float)
    depths: dict[int, int] = {}
    lines: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    callers: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for activity in activities:
        named = named_frames(store, activity.frames, origin)
        # Of a function that is on the stack twice, the inner call counts.
        for number, depth in {frame.function: depth for depth, frame in enumerate(named)}.items():
            weights[number] += activity.weight
            depths[number] = max(depths.get(number, 0), depth)
            lines[number][named[depth].line] += activity.weight
            callers[number][named[depth - 1].function if depth else 0] += activity.weight
    if not any(weights.values()):
        return None
    enough = max(weights.values()) / 2
    chosen = max((n for n in weights if weights[n] > enough), key=lambda n: (depths[n], weights[n]))
    function = store.dimensions.functions[chosen]
    line, caller = (max(own[chosen], key=own[chosen].__getitem__) for own in (lines, callers))
    called_by = store.dimensions.functions[caller].name if caller else None
    return Culprit(Where(function.name, function.file, line or function.line), chosen, called_by)


def is_inside(activity: Activity, function: int, line: int | None) -> bool:
    """Whether its stack goes through that function: at that line, or without one at any."""
    return any(frame.function == function and line in (None, frame.line) for frame in activity.frames)


def place(store: Store, activities: Sequence[Activity]) -> Where:
    culprit = blame(store, activities)
    return culprit.where if culprit else Where()


def above_the_model(store: Store, activity: Activity) -> Activity:
    """Down to the line that calls a module."""
    is_outside = (not function_of(store, frame).has(FileRole.MODULE_CALL) for frame in activity.frames)
    return activity._replace(frames=activity.frames[: len(list(takewhile(bool, is_outside)))])


def is_in_the_model(store: Store, activity: Activity) -> bool:
    """Below a module's call, or in an operator."""
    is_below = len(above_the_model(store, activity).frames) < len(activity.frames)
    return is_below or activity.state == SampleState.OPERATOR


def is_called_by_backward(store: Store, activity: Activity) -> bool:
    """Whether autograd has called code of the user's."""
    below = dropwhile(lambda frame: not function_of(store, frame).has(FileRole.AUTOGRAD), activity.frames)
    return bool(users_frames(store, list(below)))


def is_calling_a_graph(store: Store, activity: Activity) -> bool:
    """Whether it is in torch.compile's own code around a graph, with none of the user's below that."""
    inner_first = (function_of(store, frame) for frame in reversed(activity.frames))
    return any(
        own.has(FileRole.COMPILED_CALL)
        for own in takewhile(lambda own: own.origin != Origin.USER, inner_first)
    )


def beyond(
    store: Store, activities: Iterable[Activity], usual: Iterable[Activity], times: float = 1
) -> list[Activity]:
    """What is left of them, less so many times the usual weight of the same lines of the user's."""

    def lines(activity: Activity) -> object:
        return tuple(frame[1:] for frame in users_frames(store, activity.frames))

    expected: defaultdict[object, float] = defaultdict(float)
    for activity in usual:
        expected[lines(activity)] += times * activity.weight
    found = []
    for activity in activities:
        matched = min(expected[lines(activity)], activity.weight)
        expected[lines(activity)] -= matched
        if activity.weight > matched:
            found.append(activity._replace(weight=activity.weight - matched))
    return found
