"""The budget of a server's requests."""

from collections import defaultdict
from enum import Enum, auto
from typing import NamedTuple

from opscope.analysis.graph.latency import Share, Spent, frames_that_start_the_server
from opscope.analysis.graph.requests import Doing
from opscope.analysis.run.stacks import stack_of
from opscope.analysis.run.where import Where
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.culprits import Activity
from opscope.analysis.verdict.budget.entry import Cause
from opscope.analysis.verdict.budget.request_operators import read_request_operators
from opscope.formats.kinds import Cpu, Origin, Phase, SampleState
from opscope.reading.tables.dimensions import Frame
from opscope.reading.tables.store import Store

_OF_A_PHASE = {Phase.COMPILE: Cause.COMPILING, Phase.GC: Cause.GC}


class Line(Enum):
    """What a request stood in line for."""

    WINDOW = auto()  # a batch to fill
    LOOP = auto()
    LOCK = auto()
    WORKER = auto()


_Key = tuple[Cause, Line | None, int]  # with a function


class Row(NamedTuple):
    cause: Cause
    line: Line | None
    where: Where
    share: float
    gain: float  # with the wait for a CPU that would go with it
    seen: list[Activity]

    @property
    def place(self) -> object:
        return self.cause, self.line, self.where[:2]


def busy_library(store: Store, spent: list[Spent], requests: int) -> int | None:
    """The function that has most of the work outside the user's code, if that is more than any server's."""
    # A thread that writes to a socket often loses its CPU right there, to the reader that it has woken.
    at_work = [
        own for own in spent if own.cpu == Cpu.HAD or (not own.cpu and own.state != SampleState.NATIVE)
    ]
    seen = [
        _activity(store, own)
        for own in at_work
        if _cause(store, own) == Cause.HOST and not _places(store, own, None)
    ]
    if culprits.total(seen) < thresholds.FRAMEWORK_NS * requests:
        return None
    culprit = culprits.blame(store, seen, Origin.LIBRARY)
    return culprit and culprit.function


def rows_of(store: Store, spent: list[Spent], library: int | None) -> list[Row]:
    """By cause and by the user's function, or else that one of a library. The largest comes first."""
    groups: defaultdict[_Key, list[tuple[Activity, list[Frame]]]] = defaultdict(list)
    without_a_cpu: defaultdict[_Key, float] = defaultdict(float)
    for own in spent:
        cause = _cause(store, own)
        # A collection falls wherever its threshold is crossed.
        places = _places(store, own, library)[-1:] if cause != Cause.GC else []
        if cause == Cause.BLOCKED and not places:  # a library's wait that no edge leads on from
            cause = Cause.UNEXPLAINED
        line = _line(own) if cause == Cause.QUEUE and places else None
        key = cause, line, places[0].function if places else 0
        if own.share == Share.WORK and own.cpu == Cpu.IN_LINE:
            without_a_cpu[key] += own.time
        else:
            groups[key].append((_activity(store, own), places))
    whole, lost = max(sum(own.time for own in spent), 1), sum(without_a_cpu.values())
    at_work = max(sum(own.time for own in spent if own.share == Share.WORK) - lost, 1)
    rows = [Row(Cause.CPU, None, Where(), lost / whole, 0, [])] if lost else []
    for key, group in groups.items():
        (cause, line, function), seen = key, [activity for activity, _ in group]
        at_places = [activity._replace(frames=tuple(places)) for activity, places in group]
        culprit = culprits.blame(store, at_places, Origin.LIBRARY if function == library else Origin.USER)
        # A place that only hands the CPU over would leave most of its wait to the next one.
        time = culprits.total(seen)
        gain = time + min(without_a_cpu[key], lost * time / at_work)
        rows.append(Row(cause, line, culprit.where if culprit else Where(), time / whole, gain / whole, seen))
    return sorted(rows, key=lambda row: -row.share)


def _activity(store: Store, own: Spent) -> Activity:
    frames = stack_of(store, own.frame).frames
    return Activity(frames, own.state, own.time, start=own.moments, end=own.moments + 1)


def _cause(store: Store, own: Spent) -> Cause:
    """Time in line behind a collection or a compilation goes with it."""
    if own.phase in _OF_A_PHASE:
        return _OF_A_PHASE[own.phase]
    if own.share != Share.WORK:
        return Cause.QUEUE if own.share == Share.QUEUE else Cause.BLOCKED
    if not own.frame:
        return Cause.UNRECORDED
    activity = _activity(store, own)
    if culprits.above_the_model(store, activity).frames != activity.frames:
        return Cause.ARITHMETIC
    usual = Cause.ARITHMETIC if own.state == SampleState.OPERATOR else Cause.HOST
    return store.derived(read_request_operators).causes.get(own.frame, usual)


def _line(own: Spent) -> Line:
    if own.doing == Doing.GATHERING or (own.is_suspended and own.doing != Doing.LOCKED_OUT):
        return Line.WINDOW
    if own.doing == Doing.LOCKED_OUT:
        return Line.LOCK
    return Line.LOOP if own.is_on_own_thread else Line.WORKER


def _places(store: Store, own: Spent, library: int | None) -> list[Frame]:
    frames = culprits.above_the_model(store, _activity(store, own)).frames
    starting = store.derived(frames_that_start_the_server)
    users = [frame for frame in culprits.named_frames(store, frames) if frame not in starting]
    return users or [frame for frame in frames if frame.function == library]
