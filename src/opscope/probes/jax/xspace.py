"""Turns what XLA's profiler collected into events."""

import re
from typing import NamedTuple

import numpy as np

from opscope.capture.format import Feature
from opscope.kinds import LayerCall, SpanKind
from opscope.probes.graphs import Windows, define_layers
from opscope.probes.jax.lines import read_lines, spare_tracks
from opscope.probes.jax.program import Program
from opscope.probes.protobuf import Message
from opscope.recorder import events, notes, replay

# Field numbers of xplane.proto.
_PLANE, _NAME, _EVENT_KINDS, _KEY, _VALUE, _KIND_STATS, _STAT_BYTES = 1, 2, 4, 1, 2, 5, 6

_CONTROL_FLOW = ("while", "call", "conditional")  # their time is that of the operators inside


class _Operator(NamedTuple):
    feature: int
    name: int
    layer: int
    detail: int
    direction: int
    is_control_flow: bool


class Reader:
    def __init__(self, windows: Windows) -> None:
        # By function name. JAX runs each eager operator as a program of its own.
        self.eager: set[str] = set()
        self.jitted: dict[str, str] = {}  # gives the name that Python has for it
        self.program_bytes = 0  # of the last profile, those that described the programs
        self._windows = windows
        self._programs: dict[int, Program] = {}
        self._operators: dict[int, dict[str, _Operator]] = {}

    def hand_over(self, xspace: bytes) -> bool:
        """Gives whether there was any operator."""
        planes = {plane.text(_NAME): plane for plane in Message(xspace).messages(_PLANE)}
        if any(re.match(r"/device:[GT]PU", name) for name in planes):
            notes.warn(
                "JAX's operators are recorded on the CPU only; those on other devices are not.", lost=True
            )
        host, metadata = (planes.get(name, Message(b"")) for name in ("/host:CPU", "/host:metadata"))
        self.program_bytes = sum(map(len, metadata.all(_EVENT_KINDS)))
        found = read_lines(host, planes["Task Environment"])
        if not len(found.start):
            return False
        kinds, programs = _event_kinds(host), _programs(metadata)
        keys, which = np.unique(found.program << 32 | found.kind, return_inverse=True)
        operators = [
            self._operator(key >> 32, kinds[key & 0xFFFFFFFF].message(_VALUE).text(_NAME), programs)
            for key in keys.tolist()
        ]
        kept = replay.within(self._windows, found.start)
        feature, name, layer, detail, direction, is_control_flow = np.array(operators, np.int64)[
            which[kept]
        ].T
        track, start, dur, done = found.track[kept], found.start[kept], found.dur[kept], found.done[kept]
        late = np.flatnonzero((done > start + dur) & (is_control_flow == 0))
        dur[late] = done[late] - start[late]
        track[late] = spare_tracks(start[late], done[late])
        replay.spans(feature, track, start, dur, name, layer=layer, detail=detail)
        replay.layer_pieces(track, start, dur, layer, direction)
        self._operators = {number: known for number, known in self._operators.items() if number in programs}
        self._programs.clear()
        return True

    def _operator(self, program: int, name: str, programs: dict[int, Message]) -> _Operator:
        known = self._operators.setdefault(program, {})
        if name not in known:
            known[name] = self._define(self._program(program, programs), name)
        return known[name]

    def _program(self, number: int, programs: dict[int, Message]) -> Program:
        if number not in self._programs:
            stats = programs.get(number, Message(b"")).messages(_KIND_STATS)
            self._programs[number] = Program(next((hlo for s in stats for hlo in s.all(_STAT_BYTES)), b""))
        return self._programs[number]

    def _define(self, program: Program, name: str) -> _Operator:
        instruction = program.instruction(name)
        detail = events.define_detail(instruction.detail) if instruction.detail else 0
        function = plain_name(program.function)
        feature, kind, layer = Feature.GRAPH_OPERATORS, SpanKind.GRAPH_OPERATOR, 0
        if function in self.eager and function not in self.jitted:
            feature, kind = Feature.OPERATORS, SpanKind.OPERATOR
        elif function:
            scopes = instruction.scopes
            chain = [(".".join(scopes[:depth]), "") for depth in range(len(scopes) + 1)]
            layer = define_layers(self.jitted.get(function, program.function), chain)
        direction = LayerCall.BACKWARD if instruction.is_backward else LayerCall.FORWARD_PIECE
        defined = events.define_name("operator", name, kind)
        return _Operator(feature, defined, layer, detail, direction, instruction.opcode in _CONTROL_FLOW)


def plain_name(function: str) -> str:
    """What is left of a function's name in that of its program."""
    return re.sub(r"[^A-Za-z0-9]", "", function)


def _programs(metadata: Message) -> dict[int, Message]:
    """By id, which ends the name: `jit_step(4)`."""
    described = (entry.message(_VALUE) for entry in metadata.messages(_EVENT_KINDS))
    return {int(n[1]): found for found in described if (n := re.search(r"\((\d+)\)$", found.text(_NAME)))}


def _event_kinds(plane: Message) -> dict[int, Message]:
    return {entry.integer(_KEY): entry for entry in plane.messages(_EVENT_KINDS)}
