"""Turns what XLA's profiler collected into events."""

import re
from typing import NamedTuple

import numpy as np

from opscope import _native
from opscope.capture.format import Feature
from opscope.kinds import LayerCall, SpanKind
from opscope.probes.graphs import Windows, define_layers
from opscope.probes.jax.program import Program
from opscope.probes.protobuf import Message
from opscope.recorder import events, notes, replay
from opscope.tables.nesting import Array

THREAD_STAT = "opscope_track"  # XLA knows a thread only by a hash, so each of Python's leaves its track there

# Field numbers of xplane.proto.
_PLANE, _NAME, _LINE, _EVENT_KINDS, _STAT_KINDS, _PLANE_STATS, _KEY, _VALUE = 1, 2, 3, 4, 5, 6, 1, 2
_KIND_STATS, _STAT_KIND, _STAT_UNSIGNED, _STAT_BYTES = 5, 1, 3, 6
_KIND, _OFFSET, _DURATION, _STAT = range(4)  # the columns of `read_xline`

_LINE_HEAD_BYTES = 256
_THREAD_POOL = re.compile(rb"tf_([A-Za-z_-]+)")


class _Operator(NamedTuple):
    feature: int = 0  # none for an event that is no operator
    name: int = 0
    layer: int = 0
    detail: int = 0
    direction: int = 0


class Reader:
    def __init__(self, windows: Windows) -> None:
        # By function name. JAX runs each eager operator as a program of its own.
        self.eager: set[str] = set()
        self.jitted: dict[str, str] = {}  # gives the name that Python has for it
        self.program_bytes = 0  # of the last profile, those that described the programs
        self._windows = windows
        self._programs: dict[int, Program] = {}
        self._operators: dict[int, dict[str, _Operator]] = {}

    def hand_over(self, xspace: bytes) -> None:
        planes = {plane.text(_NAME): plane for plane in Message(xspace).messages(_PLANE)}
        if any(re.match(r"/device:[GT]PU", name) for name in planes):
            notes.warn(
                "JAX's operators are recorded on the CPU only; those on other devices are not.", lost=True
            )
        host, metadata = (planes.get(name, Message(b"")) for name in ("/host:CPU", "/host:metadata"))
        self.program_bytes = sum(map(len, metadata.all(_EVENT_KINDS)))
        if (found := _read_lines(host)) is None:
            return
        track, start, rows = found
        start += _began(planes["Task Environment"]) + replay.wall_clock_offset()

        kinds, programs = _by_id(host), _by_id(metadata)
        keys, which = np.unique(rows[:, _STAT] << 32 | rows[:, _KIND], return_inverse=True)
        operators = [
            self._operator(key >> 32, kinds[key & 0xFFFFFFFF].message(_VALUE).text(_NAME), programs)
            for key in keys.tolist()
        ]
        columns = np.array(operators, np.int64)[which]
        kept = (columns[:, 0] != 0) & replay.within(self._windows, start)
        feature, name, layer, detail, direction = columns[kept].T
        times = track[kept], start[kept], rows[kept, _DURATION] // 1000
        replay.spans(feature, *times, name, layer=layer, detail=detail)
        replay.layer_pieces(*times, layer, direction)
        self._operators = {number: known for number, known in self._operators.items() if number in programs}
        self._programs.clear()

    def _operator(self, program: int, name: str, programs: dict[int, Message]) -> _Operator:
        known = self._operators.setdefault(program, {})
        if name not in known:
            is_marker = name.startswith("end: ")
            known[name] = _Operator() if is_marker else self._define(self._program(program, programs), name)
        return known[name]

    def _program(self, number: int, programs: dict[int, Message]) -> Program:
        if number not in self._programs:
            stats = programs.get(number, Message(b"")).message(_VALUE).messages(_KIND_STATS)
            self._programs[number] = Program(next((hlo for s in stats for hlo in s.all(_STAT_BYTES)), b""))
        return self._programs[number]

    def _define(self, program: Program, name: str) -> _Operator:
        instruction = program.instruction(name)
        detail = events.define_detail(instruction.detail) if instruction.detail else 0
        function = plain_name(program.function)
        if function in self.eager and function not in self.jitted:
            return _Operator(
                Feature.OPERATORS, events.define_name("operator", name, SpanKind.OPERATOR), 0, detail
            )
        scopes = instruction.scopes
        chain = [(".".join(scopes[:depth]), "") for depth in range(len(scopes) + 1)]
        return _Operator(
            Feature.GRAPH_OPERATORS,
            events.define_name("operator", name, SpanKind.GRAPH_OPERATOR),
            define_layers(self.jitted.get(function, program.function), chain) if function else 0,
            detail,
            LayerCall.BACKWARD if instruction.is_backward else LayerCall.FORWARD_PIECE,
        )


def plain_name(function: str) -> str:
    """What is left of a function's name in that of its program."""
    return re.sub(r"[^A-Za-z0-9]", "", function)


def _read_lines(host: Message) -> tuple[Array, Array, Array] | None:
    """The track, start and row of each event that belongs to a program."""
    stats = _stat_ids(host)
    tracks, starts, all_rows = [], [], []
    for line in host.all(_LINE):
        line_id, start, found = _native.read_xline(line, stats.get("program_id", -1))
        if not found:
            continue
        rows = np.frombuffer(found, np.int64).reshape(-1, 4)
        if marks := _native.read_xline(line, stats.get(THREAD_STAT, -1))[2]:
            track = int(np.frombuffer(marks, np.int64)[_STAT])
        else:
            pool = _THREAD_POOL.search(bytes(line[:_LINE_HEAD_BYTES]))
            track = events.define_track(line_id & 0x7FFFFFFF, pool[1].decode() if pool else "XLA")
        tracks.append(np.full(len(rows), track))
        starts.append(start + rows[:, _OFFSET] // 1000)
        all_rows.append(rows)
    return (np.concatenate(tracks), np.concatenate(starts), np.concatenate(all_rows)) if tracks else None


def _began(environment: Message) -> int:
    wanted = _stat_ids(environment)["profile_start_time"]
    stats = environment.messages(_PLANE_STATS)
    return next(stat.integer(_STAT_UNSIGNED) for stat in stats if stat.integer(_STAT_KIND) == wanted)


def _by_id(plane: Message) -> dict[int, Message]:
    return {entry.integer(_KEY): entry for entry in plane.messages(_EVENT_KINDS)}


def _stat_ids(plane: Message) -> dict[str, int]:
    return {entry.message(_VALUE).text(_NAME): entry.integer(_KEY) for entry in plane.messages(_STAT_KINDS)}
