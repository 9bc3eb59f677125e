"""Comes between MXNet's Python code and its C library, which it calls through one shared object."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from mxnet.base import _LIB, check_call

Function = Callable[..., int]
Layer = Callable[[str, Function], Function]  # wraps the function of that name, or gives it back

_layers: dict[str, Layer] = {}
_originals: dict[str, Function] = {}  # those that MXNet had looked up, and may have given a result type


def call(name: str, *arguments: object) -> None:
    """A call of our own, which no layer sees."""
    check_call(_unwrapped(name)(*arguments))


@functools.cache
def _unwrapped(name: str) -> Any:
    return _LIB[name]


def set_layer(key: str, layer: Layer | None) -> None:
    """Adds or removes one. They apply in the order of their keys, the first innermost."""
    if _layers.get(key) == layer:
        return
    if layer is None:
        del _layers[key]
    else:
        _layers[key] = layer
    looked_up = [name for name in list(vars(_LIB)) if name.startswith("MX")]
    if not isinstance(_LIB, _Layered):
        _originals.update({name: vars(_LIB)[name] for name in looked_up})
        _LIB.__class__ = _Layered
    for name in looked_up:
        vars(_LIB).pop(name, None)
    if not _layers:
        vars(_LIB).update(_originals)
        _LIB.__class__ = ctypes.CDLL


class _Layered(ctypes.CDLL):
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("MX"):
            return super().__getattr__(name)
        function = _originals.get(name) or _originals.setdefault(name, self[name])
        for _, layer in sorted(_layers.copy().items()):
            function = layer(name, function)
        setattr(self, name, function)
        return function
