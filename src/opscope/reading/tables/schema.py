"""The event tables. Times are integer nanoseconds; `start` counts from the Unix epoch where that is known.

Rows come in no particular order. `own` is self time: `dur` less the time of the rows of the same table
that are nested directly inside it on its track. It is never negative.
"""

from typing import NamedTuple


class Column(NamedTuple):
    dtype: str
    dimension: str | None = None  # the member of `Dimensions` that the numbers refer to


STILL_ALIVE = 2**63 - 1  # `allocations.freed` of memory that was never freed

_INT, _SMALL = Column("int64"), Column("int8")
_TRACK, _NAME = Column("int32", "tracks"), Column("int32", "names")
_LAYER, _FUNCTION = Column("int32", "layers"), Column("int32", "functions")
_FRAME, _DETAIL = Column("int32", "frames"), Column("int32", "details")
_INTERVAL = {"track": _TRACK, "start": _INT, "dur": _INT, "own": _INT}

TABLES: dict[str, dict[str, Column]] = {
    # Everything that `stats --by name` lists. `layer` is the innermost one; `depth` counts the operators
    # around the span; `link` is shared, within a process, by a device's kernel and the span that launched it.
    "spans": {
        **_INTERVAL,
        "name": _NAME,
        "layer": _LAYER,
        "detail": _DETAIL,
        "depth": Column("int16"),
        "link": _INT,
    },
    # `kind` is a LayerCall. On a device's track, a row is one kernel's time. A FORWARD_PIECE
    # without a layer marks an operator outside any module that backward goes through.
    "layer_calls": {**_INTERVAL, "layer": _LAYER, "kind": _SMALL},
    # `phase` is a Phase, `name` the model, optimizer or loader, and `number` counts that one's rows from 0.
    # A model's call has a `detail`: its first inputs, `training`, `builds_graph` and `input_wants_gradient`.
    "phases": {**_INTERVAL, "phase": _SMALL, "name": _NAME, "number": _INT, "detail": _DETAIL},
    # Traced Python calls. `recursive` has bit 0 set when the function was already running on the thread.
    "calls": {**_INTERVAL, "function": _FUNCTION, "caller": _FUNCTION, "recursive": _SMALL},
    # Sampled Python stacks: each stands for `dur` of its thread's time. `state` is a SampleState,
    # `sleep` a Sleep and `cpu` a Cpu. `layer` and `name`, the outermost operator, are what it was inside.
    # A sample shows its thread at its end, and for all of `dur` if it has `slept_through`.
    "samples": {
        "track": _TRACK,
        "start": _INT,
        "dur": _INT,
        "frame": _FRAME,
        "state": _SMALL,
        "sleep": _SMALL,
        "slept_through": _SMALL,
        "cpu": _SMALL,
        "layer": _LAYER,
        "name": _NAME,
    },
    # One tensor's storage, from `start` to `freed`. `device` names the device ("cpu", "cuda:0") and `name`
    # the outermost operator. `role` is a Role. `earlier` is 1 if it was allocated before recording began,
    # and 2 if in a light step; such tensors are here only if they were alive at the peak or at the end.
    "allocations": {
        "track": _TRACK,
        "start": _INT,
        "freed": _INT,
        "bytes": _INT,
        "device": _NAME,
        "name": _NAME,
        "layer": _LAYER,
        "frame": _FRAME,
        "phase": _SMALL,
        "role": _SMALL,
        "earlier": _SMALL,
    },
    # Traced memory (Python heap, NumPy, tensors) by function, as running totals: the latest row counts.
    # Bytes go to the innermost function of the user's code, or to the innermost of all where there is none.
    "heap": {
        "track": _TRACK,
        "start": _INT,
        "function": _FUNCTION,
        "allocated": _INT,
        "held": _INT,
        "peak": _INT,
    },
    # A recorded stream's kernels and copies, summed, in every step. Collectives are left out. `busy` includes
    # `copying`, and `starved` is the idle time that ended with a late launch. No phase begins or ends
    # between `launched` and `last_launched`, which are 0 if unknown.
    "device_sums": {
        "track": _TRACK,
        **dict.fromkeys(("start", "dur", "busy", "copying", "starved", "count"), _INT),
        **dict.fromkeys(("launched", "last_launched"), _INT),
    },
    # The calls in which a thread may have waited for a recorded device, in every step.
    "device_waits": {"track": _TRACK, "start": _INT, "dur": _INT, "name": _NAME},
    # `state` is a DeviceWatch, and holds for the whole process.
    "device_watch": {"track": _TRACK, "start": _INT, "dur": _INT, "state": _SMALL},
    # `kind` is a Wait, by the thread itself or, if `task` is not 0, by one of its tasks. A `channel` holds
    # within a process or, if it is negative, within a host. A GET or PUT needed the PUT or GET that has
    # `behind` newer ones after it; -1 is for a call that would not have waited.
    "waits": {
        "track": _TRACK,
        **dict.fromkeys(("start", "dur", "task", "channel", "behind"), _INT),
        "kind": _SMALL,
        "frame": _FRAME,
    },
    # A request to a server, from its arrival at the host to its answer. `name` is its method and route.
    # It lay `unread` until its handler began, on the thread or, if `task` is not 0, in that task.
    "requests": {"track": _TRACK, "name": _NAME, **dict.fromkeys(("start", "dur", "unread", "task"), _INT)},
    "counters": {"track": _TRACK, "start": _INT, "name": _NAME, "value": Column("float64")},
    # Readings of a Gauge, whose name has the category "opscope".
    "gauges": {"track": _TRACK, "start": _INT, "name": _NAME, "value": _INT},
    # `scope` is a MarkScope.
    "marks": {"track": _TRACK, "start": _INT, "name": _NAME, "scope": _SMALL},
    # What a running or killed process is in the middle of: spans and collectives, and with a `since` of 0,
    # each thread's layer and outermost operator.
    "unfinished": {"track": _TRACK, "since": _INT, "name": _NAME, "layer": _LAYER},
    # Totals of the events that `--keep` let go. A row sums `spans` (it has a `name`), `layer_calls` (a
    # `layer` and `kind`) or `calls` (a `function`, and `kind` is their `recursive`).
    "dropped": {
        "track": _TRACK,
        "name": _NAME,
        "layer": _LAYER,
        "function": _FUNCTION,
        "kind": _SMALL,
        "count": _INT,
        "dur": _INT,
        "own": _INT,
        "shortest": _INT,
        "longest": _INT,
    },
    # Sums of all `phases`, kept or not, once some may be missing. `period` runs from the end of the last one
    # of the same name. A run is the calls between two updates of the weights: `runs` counts the calls that
    # open one, and `in_runs` is their time from its first batch on.
    "phase_sums": {
        "track": _TRACK,
        "phase": _SMALL,
        "name": _NAME,
        "detail": _DETAIL,
        **dict.fromkeys(("calls", "dur", "period", "runs", "in_runs"), _INT),
    },
}
