"""How opscope tells its user about trouble."""

import contextlib
import sys

_said: set[str] = set()


class OpscopeError(RuntimeError):
    """Bad input or an impossible request. The message names the cause and the next step."""

    __module__ = "opscope"


def notice(message: str) -> None:
    """Say something on stderr, once a process. A closed stderr must not harm the profiled program."""
    if message in _said:
        return
    _said.add(message)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"opscope: {message}\n")
        sys.stderr.flush()
