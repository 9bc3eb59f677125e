"""Decoded events, as the columns of the tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.formats.capture import Defined, Table
from opscope.formats.kinds import DeviceWatch, LayerCall, MarkScope, Phase, SampleState, Sleep, Wait
from opscope.reading.capture.definitions import Numbering
from opscope.reading.capture.segments import ADDED_TOTALS, Events
from opscope.reading.tables.part import Batch
from opscope.reading.tables.schema import STILL_ALIVE

_LATEST = 2**62
_LONGEST = 2**56  # two years

# For each table, the lowest and highest value of the fields that have limits.
_DURATION, _BYTES = (0, _LONGEST), (0, _LONGEST)
_LIMITS: dict[Table, dict[int, tuple[int, int]]] = {
    Table.SPANS: {0: _DURATION, 1: _DURATION},
    Table.LAYER_CALLS: {0: _DURATION, 1: _DURATION, 3: (0, max(LayerCall))},
    Table.PHASES: {0: _DURATION, 1: _DURATION, 3: (0, max(Phase)), 4: (0, _LONGEST)},
    Table.CALLS: {0: _DURATION, 1: _DURATION},
    Table.SAMPLES: {0: _DURATION, 2: (0, max(SampleState))},
    Table.ALLOCATIONS: {0: (-1, _LONGEST), 1: _BYTES},
    Table.HEAP: {1: (0, _LATEST), 2: _BYTES, 3: _BYTES},
    Table.MARKS: {1: (0, max(MarkScope))},
    Table.TOTALS: {0: (1, _LATEST), 1: (0, _LATEST), 2: (0, _LATEST), 3: _DURATION, 4: _DURATION},
    Table.DEVICE_SUMS: dict.fromkeys(range(3), _DURATION) | dict.fromkeys(range(3, 6), (0, _LATEST)),
    Table.DEVICE_WAITS: {0: _DURATION},
    Table.DEVICE_WATCH: {0: _DURATION, 1: (0, max(DeviceWatch))},
    Table.WAITS: {0: _DURATION, 1: (min(Wait), max(Wait))},
    Table.REQUESTS: {0: _DURATION, 2: _DURATION},
}


def possible(table: Table, events: Events) -> Events:
    """Leaves out events that no recorder writes. Rings and a cut chunk have no checksum to catch them."""
    limits = {1: (0, _LATEST)} | {2 + field: limit for field, limit in _LIMITS.get(table, {}).items()}
    for row, (lowest, highest) in limits.items():
        values = events[row]
        if len(values) and (values.min() < lowest or values.max() > highest):
            events = events[:, (values >= lowest) & (values <= highest)]
    return events


def as_batches(table: Table, events: Events, numbering: Numbering) -> list[Batch]:
    if table == Table.TOTALS:
        of_phases = (events[1] & ~ADDED_TOTALS) >> 40 == Table.PHASES
        return [
            _as_batch(table, events[:, ~of_phases], numbering),
            _phase_sums(events[:, of_phases], numbering),
        ]
    if table != Table.COUNTERS:
        return [_as_batch(table, events, numbering)]
    ours = numbering.is_ours(events[2])
    _, gauges = _as_batch(table, events[:, ours], numbering)
    value = np.nan_to_num(gauges["value"]).clip(0, _LATEST).astype(np.int64)
    return [_as_batch(table, events[:, ~ours], numbering), ("gauges", {**gauges, "value": value})]


def unfinished_batch(rows: list[tuple[int, ...]], numbering: Numbering) -> Batch:
    track, start, name, layer = np.array(rows, np.int64).reshape(-1, 4).T
    return "unfinished", {
        "track": numbering.translate(Defined.TRACK, track, required=True),
        "since": start,
        "name": numbering.translate(Defined.NAME, name),
        "layer": numbering.translate(Defined.LAYER, layer),
    }


def _as_batch(table: Table, events: Events, numbering: Numbering) -> Batch:
    track, start, *field = events
    translate = numbering.translate
    columns: dict[str, NDArray[Any]] = {"track": translate(Defined.TRACK, track, required=True)}
    if table == Table.TOTALS:
        return "dropped", columns | _dropped(start & ~ADDED_TOTALS, field, numbering)
    columns["start"] = start
    if table <= Table.CALLS:
        columns |= {"dur": field[0], "own": np.maximum(field[0] - field[1], 0)}

    if table == Table.SPANS:
        columns |= {
            "name": translate(Defined.NAME, field[2], required=True),
            "layer": translate(Defined.LAYER, field[3]),
            "detail": translate(Defined.DETAIL, field[4]),
            "depth": field[5] & 0x7FFF,
            "link": field[5] >> 16,
        }
    elif table == Table.LAYER_CALLS:
        columns |= {"layer": translate(Defined.LAYER, field[2]), "kind": field[3]}
    elif table == Table.PHASES:
        name = translate(Defined.NAME, field[2], required=True)
        columns |= {"name": name, "phase": field[3], "number": field[4]}
        columns["detail"] = translate(Defined.DETAIL, field[5])
    elif table == Table.CALLS:
        columns |= {
            "function": translate(Defined.FUNCTION, field[2], required=True),
            "recursive": field[3] & 1,
            "caller": translate(Defined.FUNCTION, field[4]),
        }
    elif table == Table.SAMPLES:
        columns |= {"dur": field[0], "frame": translate(Defined.FRAME, field[1]), "state": field[2]}
        columns |= {
            "sleep": (field[3] & 7).clip(max=max(Sleep)),
            "slept_through": field[3] >> 3 & 1,
            "cpu": field[3] >> 4 & 3,
            "layer": translate(Defined.LAYER, field[4]),
            "name": translate(Defined.NAME, field[5]),
        }
    elif table == Table.ALLOCATIONS:
        columns |= {
            "freed": np.where(field[0] < 0, STILL_ALIVE, start + field[0]),
            "bytes": field[1],
            "name": translate(Defined.NAME, field[2]),
            "layer": translate(Defined.LAYER, field[3]),
            "frame": translate(Defined.FRAME, field[4]),
            "phase": field[5] & 15,
            "role": field[5] >> 4 & 3,
            "earlier": field[5] >> 8 & 3,
            "device": translate(Defined.NAME, field[5] >> 16, required=True),
        }
    elif table == Table.HEAP:
        function = translate(Defined.FUNCTION, field[0], required=True)
        columns |= {"function": function, "allocated": field[1], "held": field[2], "peak": field[3]}
    elif table == Table.DEVICE_SUMS:
        columns |= {"dur": field[0], "busy": field[1], "copying": field[2], "starved": field[3] >> 24}
        columns |= {"count": field[3] & 0xFFFFFF, "launched": field[4], "last_launched": field[5]}
    elif table == Table.DEVICE_WAITS:
        columns |= {"dur": field[0], "name": translate(Defined.NAME, field[1], required=True)}
    elif table == Table.DEVICE_WATCH:
        columns |= {"dur": field[0], "state": field[1]}
    elif table == Table.REQUESTS:
        columns |= {"dur": field[0], "name": translate(Defined.NAME, field[1], required=True)}
        columns |= {"unread": np.minimum(field[2], field[0]), "task": field[3]}
    elif table == Table.WAITS:
        columns |= {"dur": field[0], "kind": field[1], "channel": field[2], "behind": field[3]}
        columns |= {"frame": translate(Defined.FRAME, field[4]), "task": field[5]}
    else:
        columns["name"] = translate(Defined.NAME, field[0], required=True)
        columns |= (
            {"value": field[1].copy().view(np.float64)} if table == Table.COUNTERS else {"scope": field[1]}
        )
    return table.name.lower(), columns


def _phase_sums(events: Events, numbering: Numbering) -> Batch:
    track, key, *sums, detail = events
    return "phase_sums", {
        "track": numbering.translate(Defined.TRACK, track, required=True),
        "phase": key >> 32 & 15,
        "name": numbering.translate(Defined.NAME, key & 0xFFFFFFFF, required=True),
        "detail": numbering.translate(Defined.DETAIL, detail),
        **dict(zip(("calls", "dur", "period", "runs", "in_runs"), sums, strict=True)),
    }


def _dropped(
    key: NDArray[np.int64], field: list[NDArray[np.int64]], numbering: Numbering
) -> dict[str, NDArray[Any]]:
    columns = dict(zip(("count", "dur", "own", "shortest", "longest"), field, strict=False))
    columns["kind"] = key >> 32 & 3
    for column, table, kind in (
        ("name", Table.SPANS, Defined.NAME),
        ("layer", Table.LAYER_CALLS, Defined.LAYER),
        ("function", Table.CALLS, Defined.FUNCTION),
    ):
        rows = key >> 40 == table
        columns[column] = np.zeros(len(key), np.int64)
        columns[column][rows] = numbering.translate(kind, key[rows] & 0xFFFFFFFF, kind != Defined.LAYER)
    return columns
