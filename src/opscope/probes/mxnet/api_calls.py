"""Calls of MXNet's C API, under the names and counters that its own profiler gives them.

They are timed here because MXNet aborts if it starts timing them while any thread is inside one.
"""

from collections.abc import Sequence

from opscope import _native
from opscope.capture.format import Feature, Table
from opscope.kinds import SpanKind
from opscope.probes.mxnet.library import Function
from opscope.recorder import events, tallies

_CATEGORY = "MXNET_C_API"
_CALLS, _CONCURRENCY = (_CATEGORY, "MXNet C API Calls"), (_CATEGORY, "MXNet C API Concurrency")
_API_CALLS, _SPANS = Feature.API_CALLS.value, Table.SPANS.value

# The functions that MXNet 1.9 logs under other names than their own, or not at all.
_UNLOGGED_SYMBOL_FUNCTIONS = (
    *("Compose", "Copy", "CreateGroup", "CreateVariable", "Free", "GetAtomicSymbolInfo", "GetName"),
    *("GetNumOutputs", "GetOutput", "ListArguments", "ListAtomicSymbolCreators", "ListAuxiliaryStates"),
    *("ListOutputs", "Print"),
)
_LOGGED_AS: dict[str, Sequence[str]] = {
    **{f"MXSymbol{name}": () for name in _UNLOGGED_SYMBOL_FUNCTIONS},
    "MXGetLastError": (),
    "MXListAllOpNames": (),
    "MXAutogradBackward": ["MXAutogradBackwardEx"],
    "MXExecutorSimpleBindEx": ["_SimpleBindImpl"],
    "MXExecutorSimpleBindEx64": ["_SimpleBindImpl"],
    "MXInvokeCachedOpEx": ["MXInvokeCachedOp", "MXInvokeCachedOpEx"],
    "MXSymbolInferShapePartialEx": ["MXSymbolInferShapeEx"],
    "MXSymbolInferShapePartialEx64": ["MXSymbolInferShapeEx64"],
    "MXSymbolInferTypePartial": ["MXSymbolInferType"],
}


class ApiCalls:
    def __init__(self) -> None:
        self._calls = self._running = 0
        self._counters = {key: events.define_name(*key) for key in (_CALLS, _CONCURRENCY)}

    def layer(self, name: str, function: Function) -> Function:
        logged = () if "Profile" in name else _LOGGED_AS.get(name, [name])
        if len(logged) < 2:
            return self._timed(logged[0], function) if logged else function
        # The second entry is what the outer function does once the inner one has returned.
        timed, epilogue = self._timed(logged[0], function), self._timed(logged[1], lambda: 0)
        return lambda *arguments: timed(*arguments) or epilogue()

    def _timed(self, name: str, function: Function) -> Function:
        number = events.define_name(_CATEGORY, name, SpanKind.API)
        now, emit, cover, sample = _native.now, _native.emit, _native.cover_spans, self._sample

        def timed(*arguments: object) -> int:
            self._calls = calls = self._calls + 1
            self._running = running = self._running + 1
            before = now()
            sample(_CALLS, before, calls)
            sample(_CONCURRENCY, before, running)
            start = now()
            try:
                return function(*arguments)
            finally:
                end = now()
                self._running = running = self._running - 1
                emit(_SPANS, _API_CALLS, 0, start, end - start, 0, number)
                cover(end - start)
                sample(_CONCURRENCY, end, running)

        return timed

    def _sample(self, key: tuple[str, str], time: int, value: int) -> None:
        events.counter(Feature.API_CALLS, time, self._counters[key], value)
        if int(tallies.wanted) & _API_CALLS:
            tallies.by_name[key].add(value)
