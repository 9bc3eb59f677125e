"""MXNet's own profiler, used as a log of the engine's operators and allocations."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from mxnet.base import c_str_array

from opscope.probes.mxnet import library

_PIECE = 4 << 20
_NEXT_ENTRY = b"\n\n    {"  # an empty line comes before each entry, and an entry holds a begin and its end

_REST = rb'\n {8}"ts": (\d+),\n(?: {8}"id": \d+,\n)? {8}"pid": \d+,\n {8}"tid": (\d+)\n'
# Each operator is logged twice, as B/E and as b/e, but the body of a custom operator only as b/e.
_OPERATOR = re.compile(
    rb'"name": "([^\n]*)",\n {8}"cat": "(operator|Custom Operator)",\n {8}"ph": "(?:B|b(?<=::pure_python'
    rb'",\n {8}"cat": "Custom Operator",\n {8}"ph": "b))",' + _REST + rb'(?:[^\n]*\n){6} {8}"ts": (\d+)'
)
_MEMORY = re.compile(
    rb'"cat": "Device Storage",\n[^\n]*\n {8}"ts": (\d+),\n {8}"args": \{ "([^"]*)": (\d+) \},\n[^\n]*\n'
    rb' {8}"tid": (\d+)'
)


class Entries(NamedTuple):
    """As text. Times are microseconds of the system's clock, and a thread is a hash."""

    operators: list[tuple[bytes, ...]]  # name, category, start, thread, end
    memory: list[tuple[bytes, ...]]  # time, counter, bytes, thread


class EngineLog:
    def __init__(self) -> None:
        self.is_running = False
        self._settings: dict[str, object] = {}
        self.set(operators=False, memory=False, split=False)
        self._set_state()
        # What is there already, from MXNET_PROFILER_AUTOSTART or an earlier use, is not ours.
        self._dump("")

    def set(self, operators: bool, memory: bool, split: bool) -> None:
        settings: dict[str, object] = {
            "profile_symbolic": operators,
            "profile_imperative": operators,
            "profile_memory": memory,
            "profile_api": False,
            "continuous_dump": False,
            "aggregate_stats": split,  # the only switch for the bulking of eager operators
        }
        if settings != self._settings:
            self._settings = settings
            self._configure("")
        if self.is_running != (operators or memory):
            self.is_running = operators or memory
            self._set_state()

    def take(self) -> Iterator[Entries]:
        """What has finished since the last call."""
        with open(os.memfd_create("opscope-mxnet"), "rb", buffering=0) as file:
            self._dump(f"/proc/self/fd/{file.fileno()}")
            text = b""
            while piece := file.read(_PIECE):
                text += piece
                whole = max(text.rfind(_NEXT_ENTRY), 0) if len(piece) == _PIECE else len(text)
                yield Entries(_OPERATOR.findall(text, 0, whole), _MEMORY.findall(text, 0, whole))
                text = text[whole:]
            if text:
                yield Entries(_OPERATOR.findall(text), _MEMORY.findall(text))

    def _dump(self, path: str) -> None:
        # MXNet writes to its file again at exit, so it knows the name for no longer than this.
        self._configure(path)
        try:
            if not self.is_running:
                library.call("MXSetProfilerState", 1)  # it refuses to dump unless it has run since the last
                self._set_state()
            library.call("MXDumpProfile", 0)
        finally:
            self._configure("")
            self._set_state()

    def _configure(self, path: str) -> None:
        """MXNet deletes the file that it is given, which it cannot do to a link in /proc."""
        settings = self._settings | {"filename": path}
        values = [str(value) for value in settings.values()]
        library.call("MXSetProfilerConfig", len(settings), c_str_array(list(settings)), c_str_array(values))

    def _set_state(self) -> None:
        library.call("MXSetProfilerState", int(self.is_running))
