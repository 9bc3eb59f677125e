"""Keeps a probe's own failure out of the profiled program."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from opscope.recorder import notes

_Arguments = ParamSpec("_Arguments")


def report_failure(what: str, error: Exception) -> None:
    notes.warn(f"could not record {what} ({type(error).__name__}: {error}). The program goes on.", lost=True)


def guarded(what: str) -> Callable[[Callable[_Arguments, object]], Callable[_Arguments, None]]:
    """For a function of ours that the program's own code will call."""

    def decorate(function: Callable[_Arguments, object]) -> Callable[_Arguments, None]:
        failed = False

        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
            nonlocal failed
            try:
                function(*args, **kwargs)
            except Exception as error:
                if not failed:
                    report_failure(what, error)
                failed = True

        return call

    return decorate
