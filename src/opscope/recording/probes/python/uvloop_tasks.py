"""Follows the tasks of a server on uvloop, whose own handles are compiled and cannot be watched."""

import contextlib
from typing import Any

from opscope import _native


def follow(loop_type: Any, undo: contextlib.ExitStack) -> None:
    """`uvloop.Loop` is a Python class over the compiled one, so it can be given methods."""
    for name, is_for_any_thread in (("call_soon", False), ("call_soon_threadsafe", True)):
        if name not in vars(loop_type):
            setattr(loop_type, name, _native.following_callbacks(getattr(loop_type, name), is_for_any_thread))
            undo.callback(delattr, loop_type, name)
