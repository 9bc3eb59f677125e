"""The shapes of eager products and convolutions, which the engine's log does not have.

The engine may run queued operators in any order. So in a few steps each of these is waited for, and the
entry that ends meanwhile is its own.
"""

import ctypes
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from mxnet.base import c_str

from opscope import _native
from opscope.formats.nesting import Array
from opscope.recording.probes.guard import guarded
from opscope.recording.probes.mxnet import library
from opscope.recording.probes.mxnet.engine_log import Entries
from opscope.recording.probes.mxnet.waiting import wait_for_engine
from opscope.recording.writer import events

_OPERATORS = ("Convolution", "Deconvolution", "FullyConnected", "dot", "batch_dot")
_FIRST_STEPS = 4  # each time that shapes are wanted
_MOST_CALLS = 2000  # in a step
_TYPES = {0: "float32", 1: "float64", 2: "float16"}  # by the C API's numbers
_CPU = 1  # a device type. Nothing is waited for on any other.


class _Call(NamedTuple):
    name: str
    start: int
    end: int
    detail: int


class Shapes:
    def __init__(self) -> None:
        self._names: dict[int | None, str] = {}  # by the operator's handle
        self._calls: deque[_Call] = deque()
        self._under_way: list[int] = []  # the starts of calls that are not among those yet
        self._logs: deque[tuple[Entries, Array]] = deque()  # each with its operators' details
        self._first_step = self._step = self._calls_left = 0

    def begin(self) -> None:
        for name in _OPERATORS if not self._names else ():
            library.call("NNGetOpHandle", c_str(name), ctypes.byref(handle := ctypes.c_void_p()))
            self._names[handle.value] = name
        self._first_step = self._step = _native.steps_ended()
        self._calls_left = _MOST_CALLS

    def _is_due(self) -> bool:
        """Up to half of a run can be warm-up, so shapes return each time that the steps have doubled."""
        if (step := _native.steps_ended()) != self._step:
            count = step - self._first_step + 1
            self._step = step
            self._calls_left = _MOST_CALLS if count <= _FIRST_STEPS or count.bit_count() == 1 else 0
        return self._calls_left > 0

    def layer(self, name: str, function: library.Function) -> library.Function:
        def described(*arguments: Any) -> int:
            operator = self._names.get(getattr(arguments[0], "value", None))
            if not (operator and self._is_due()):
                return function(*arguments)
            self._under_way.append(start := _native.now())
            try:
                if not (failed := function(*arguments)):
                    self._describe(operator, start, arguments)
                return failed
            finally:
                self._under_way.remove(start)

        return described if name == "MXImperativeInvokeEx" else function

    @guarded("the shapes of MXNet's operators")
    def _describe(self, name: str, start: int, arguments: tuple[Any, ...]) -> None:
        self._calls_left -= 1
        inputs, output = [ctypes.c_void_p(own) for own in arguments[2]], ctypes.c_void_p(arguments[4]._obj[0])
        if _number("MXNDArrayGetContext", output, ctypes.c_int()) != _CPU:
            return
        if any(_number("MXNDArrayGetStorageType", own) for own in inputs):  # sparse
            return
        types = [_TYPES.get(_number("MXNDArrayGetDType", own)) for own in (*inputs, output)]
        if None in types:
            return
        detail = {
            "op_type": name,
            "dims": list(map(_shape, inputs)),
            "types": types[:-1],
            "output_dims": [_shape(output)],
            "output_bytes": int(np.prod(_shape(output))) * np.dtype(types[-1]).itemsize,
        }
        wait_for_engine()
        self._calls.append(_Call(name, start, _native.now(), events.define_detail(detail)))

    def with_details(self, entries: Entries, taken: int, may_hold: bool) -> list[tuple[Entries, Array]]:
        """Logs, with a detail for each operator. This one was `taken` at that moment.

        It may have the operator of a call that had not returned by then, and is then held for the next time.
        """
        self._logs.append((entries, np.zeros(len(entries.operators), np.int64)))
        unsettled = self._under_way.copy()
        while self._calls and self._calls[0].end <= taken:
            self._find_operator(self._calls.popleft())
        unsettled += [call.start for call in self._calls.copy()]
        since, ready = min(unsettled if may_hold else [], default=None), []
        while self._logs and (since is None or (self._logs[0][0].operators[:, 3] <= since).all()):
            ready.append(self._logs.popleft())
        return ready

    def _find_operator(self, call: _Call) -> None:
        for entries, details in reversed(self._logs):
            label, _, _, end = entries.operators.T
            labels = [at for at, (_, name) in enumerate(entries.labels) if name == call.name]
            rows = np.flatnonzero(np.isin(label, labels) & (end > call.start) & (end <= call.end))
            if len(rows):
                details[rows[np.argmax(end[rows])]] = call.detail
                return

    @property
    def holds_logs(self) -> bool:
        return bool(self._logs)

    def after_fork_in_child(self) -> None:
        self._logs.clear()
        self._calls.clear()


def _number(function: str, array: ctypes.c_void_p, *others: ctypes.c_int) -> int:
    library.call(function, array, ctypes.byref(found := ctypes.c_int()), *map(ctypes.byref, others))
    return found.value


def _shape(array: ctypes.c_void_p) -> list[int]:
    count, axes = ctypes.c_int(), ctypes.POINTER(ctypes.c_int)()
    library.call("MXNDArrayGetShapeEx", array, ctypes.byref(count), ctypes.byref(axes))
    return list(axes[: max(count.value, 0)])
