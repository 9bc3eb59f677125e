"""An excerpt's slices and counters, packed as the page's timeline takes them."""

import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from opscope.analysis.run.clocks import track_offsets
from opscope.analysis.run.intervals import Intervals, union
from opscope.analysis.timeline.critical_path import critical_path
from opscope.analysis.timeline.excerpt import Excerpt
from opscope.analysis.timeline.kernel_origins import Launch, launches_of
from opscope.analysis.timeline.lanes import Group, Lane, Lanes
from opscope.analysis.timeline.slices import Edge, Label, Timeline
from opscope.output.html import blocks
from opscope.output.html.blocks import Block, cut, size_of
from opscope.reading.tables.dimensions import Track
from opscope.units import counted, format_location, format_share, format_time

_MOST_LANES = 300
_MOST_COUNTERS = 12
_MOST_MODELS = 20
_MOST_OF_A_PATH, _MOST_NAMED = 2000, 4  # stretches, and the lanes in its sentence
_MOST_READINGS = 12_000  # of all counters together
_FACT_NAMES = {"dims": "Inputs", "types": "Types", "of": "Of", "file": "Where"}
_TOPICS = {"spans": "", "layer_calls": "layers", "calls": "Python calls"}


class Stop(NamedTuple):
    """A stretch of time that gets a button."""

    label: str
    start: int
    end: int


class _Slice(NamedTuple):
    lane: Lane
    start: int
    dur: int
    depth: int
    label: Label
    launch: Launch | None = None
    call: int = 0  # the number by which a table's row leads here


def timeline_blocks(excerpt: Excerpt, room: int, stops: Sequence[Stop], rest: str) -> list[Block]:
    """A timeline of about `room` bytes at most, and what it lacks. `rest` is the command that gives all."""
    timeline = Timeline(excerpt, 0)
    slices, counters = _linked(excerpt, _slices(timeline)), _counters(timeline)
    missing = list(excerpt.omitted)
    busy: Counter[Lane] = Counter()
    for piece in slices:
        busy[piece.lane] += piece.dur
    if len(busy) > _MOST_LANES:
        missing.append(counted(len(busy) - _MOST_LANES, "quieter lane"))
        lanes = dict(busy.most_common(_MOST_LANES))
        slices = [piece for piece in slices if piece.lane in lanes]
    if len(counters) > _MOST_COUNTERS:
        missing.append(counted(len(counters) - _MOST_COUNTERS, "counter"))
        counters = dict(list(counters.items())[:_MOST_COUNTERS])
    if not slices and not counters:
        return [blocks.empty("Nothing to draw", [f"Too many {', '.join(missing)}."] if missing else [])]

    slices.sort(key=lambda piece: (not piece.call, -piece.dur, piece.depth))
    count = min(len(slices), excerpt.most)
    while (size := size_of(block := _pack(excerpt, slices[:count], counters, stops))) > room and count > 1:
        count = int(count * min(0.8, room / size))
    if count < len(slices):
        longest = max(piece.dur for piece in slices[count:])
        missing.append(f"events of {format_time(longest / 1000)} or less")
    said = f"Left out to keep this page small: {', '.join(missing)}." + (
        f" For all: `{rest}`" if rest else ""
    )
    return [
        block,
        blocks.notes([*_describe_path(excerpt, _path_among(excerpt, slices)), *[said] * bool(missing)]),
    ]


def _path_among(excerpt: Excerpt, slices: list[_Slice]) -> dict[int, Intervals]:
    if not slices:
        return {}
    shown = union([min(own.start for own in slices)], [max(own.start + own.dur for own in slices)])
    return {
        track: part for track, own in excerpt.store.derived(critical_path).items() if (part := own & shown)
    }


def _describe_path(excerpt: Excerpt, path: dict[int, Intervals]) -> list[str]:
    dimensions, whole = excerpt.store.dimensions, sum(own.total for own in path.values())
    shares = []
    for number in sorted(path, key=lambda number: -path[number].total)[:_MOST_NAMED]:
        track = dimensions.tracks[number]
        place = f"{_label_of(track)} of {dimensions.processes[track.process].label}"
        if 100 * path[number].total >= whole:
            shares.append(f"{format_share(path[number].total / whole)} in {place}")
    return [f"The red line is the critical path of the steady steps. Here it is {', '.join(shares)}."] * bool(
        path
    )


def _pack_path(path: dict[int, Intervals], origin: int) -> list[tuple[int, int, int]]:
    """The longest stretches in order of time, each with its track, start and duration."""
    stretches = [
        (track, start - origin, end - start)
        for track, own in path.items()
        for start, end in zip(own.start.tolist(), own.end.tolist(), strict=True)
    ]
    return sorted(heapq.nlargest(_MOST_OF_A_PATH, stretches, key=lambda own: own[2]), key=lambda own: own[1])


def _slices(timeline: Timeline) -> list[_Slice]:
    slices = []
    running: defaultdict[Lane, list[Edge]] = defaultdict(list)
    for edge in timeline.edges():
        stack = running[edge.lane]
        if edge.label:
            stack.append(edge)
            continue
        lane, start, label, _ = stack.pop()
        assert label
        slices.append(_Slice(lane, start, edge.time - start, len(stack), label))
    for lane, start, label, _, _ in timeline.instants():
        slices.append(_Slice(lane._replace(label=f"marks: {lane.label}"), start, 0, 0, label))
    return slices


def _linked(excerpt: Excerpt, slices: list[_Slice]) -> list[_Slice]:
    """Kernels get their launches, and the calls that tables lead to get their numbers."""
    launches, shifts = launches_of(excerpt), track_offsets(excerpt.store).tolist()
    calls: defaultdict[tuple[int, int, int], dict[str, int]] = defaultdict(dict)
    for (table, track, start, dur, name), number in excerpt.calls.items():
        order = track * len(Lanes.TOPICS) + Lanes.TOPICS.index(_TOPICS[table])
        calls[order, start + shifts[track], dur][name] = number
    for index, piece in enumerate(slices):
        track, topic = divmod(piece.lane.order, len(Lanes.TOPICS))
        launch = None if Lanes.TOPICS[topic] else launches.get((track, piece.start, piece.dur))
        named = calls.get((piece.lane.order, piece.start, piece.dur), {})
        name = piece.label.name
        # The slice of a layer's backward pass says so after its name.
        call = named.get(name) or named.get(name.rpartition(" (")[0], 0)
        if launch or call:
            slices[index] = piece._replace(launch=launch, call=call)
    return slices


_Counters = dict[tuple[Group, str | None, str], list[tuple[int, float]]]


def _counters(timeline: Timeline) -> _Counters:
    """Where readings are too many, the highest of each few in a row stands for them."""
    found: _Counters = defaultdict(list)
    for group, start, label, value, _ in timeline.readings():
        if math.isfinite(value):
            found[group, label.category, label.name].append((start, value))
    for key, readings in found.items():
        run = math.ceil(len(readings) * min(len(found), _MOST_COUNTERS) / _MOST_READINGS)
        highest = (max(readings[i : i + run], key=lambda pair: pair[1]) for i in range(0, len(readings), run))
        found[key] = [*highest, readings[-1]]
    return found


def _pack(excerpt: Excerpt, slices: list[_Slice], counters: _Counters, stops: Sequence[Stop]) -> Block:
    moments = [moment for readings in counters.values() for moment, _ in (readings[0], readings[-1])]
    origin = min([*moments, *(piece.start for piece in slices)])
    end = max([*moments, *(piece.start + piece.dur for piece in slices)])
    by_lane: defaultdict[Lane, list[_Slice]] = defaultdict(list)
    for piece in slices:
        by_lane[piece.lane].append(piece)
    tracks = excerpt.store.dimensions.tracks

    def place(lane: Lane) -> tuple[Any, ...]:
        track = tracks[_track_of(lane)]
        return (
            excerpt.processes.index(track.process),
            bool(track.device),
            track.tid != track.pid,
            lane.order,
            len(lane.label),  # overlaps and marks follow the lane that they are named after
            lane.label,
        )

    groups: defaultdict[Group, Block] = defaultdict(lambda: {"lanes": [], "counters": []})
    labels: dict[Label, int] = {}
    names: dict[str, int] = {}
    above = 0
    for lane in sorted(by_lane, key=place):
        pieces = sorted(by_lane[lane], key=lambda piece: (piece.start, piece.depth))
        label, thread = _titles(lane, tracks[_track_of(lane)])
        groups[lane.group]["lanes"].append(
            {
                "label": label,
                "thread": "" if _track_of(lane) == above else thread,
                "track": _track_of(lane),
                "gaps": [b - a for a, b in pairwise([origin, *(piece.start for piece in pieces)])],
                "durs": [piece.dur for piece in pieces],
                "depths": [piece.depth for piece in pieces],
                "labels": [labels.setdefault(piece.label, len(labels)) for piece in pieces],
                "launches": {
                    index: [own.track, piece.start - own.moment, names.setdefault(own.operator, len(names))]
                    for index, piece in enumerate(pieces)
                    if (own := piece.launch)
                },
                "calls": {piece.call: index for index, piece in enumerate(pieces) if piece.call},
            }
        )
        above = _track_of(lane)
    for (group, category, name), readings in counters.items():
        unit = "bytes" if category in ("memory", "Device Storage") else "number"
        times, values = [moment - origin for moment, _ in readings], [value for _, value in readings]
        groups[group]["counters"].append({"label": name, "unit": unit, "times": times, "values": values})
    described = [
        [names.setdefault(label.name, len(names)), label.category or "", _facts(label)] for label in labels
    ]
    return {
        "type": "timeline",
        "length": max(1, end - origin),
        "names": list(names),
        "models": sorted({layer.model for layer in excerpt.store.dimensions.layers})[:_MOST_MODELS],
        "labels": described,
        "groups": [{"label": group.label, **rows} for group, rows in groups.items()],
        "path": _pack_path(_path_among(excerpt, slices), origin),
        "stops": [
            {"label": label, "start": max(first - origin, 0), "end": min(last, end) - origin}
            for label, first, last in stops
            if first < end and last > origin
        ],
    }


def _track_of(lane: Lane) -> int:
    return lane.order // len(Lanes.TOPICS)


def _label_of(track: Track) -> str:
    return track.label or f"{'stream' if track.device else 'thread'} {track.tid}"


def _titles(lane: Lane, track: Track) -> tuple[str, str]:
    """What a lane holds, and on which thread. A device's stream needs only its own name."""
    thread = _label_of(track)
    topic = lane.label.removesuffix(thread).removesuffix(": ")
    if not topic and track.device:
        return thread, ""
    return topic[:1].upper() + topic[1:] or "Spans", thread


def _facts(label: Label) -> list[tuple[str, str]]:
    args = {key: value for key, value in label.args.items() if key not in ("number", "values")}
    if isinstance(args.get("file"), str):
        args["file"] = format_location(args["file"], args.pop("line", None))
    return [
        (
            _FACT_NAMES.get(key) or key.replace("_", " ").capitalize(),
            cut(
                value
                if isinstance(value, str)
                else json.dumps(value, separators=(",", ":")).replace('"', ""),
                160,
            ),
        )
        for key, value in args.items()
        if value
    ]
