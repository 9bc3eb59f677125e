"""One request to a server, from its arrival until its answer. Nothing that a client sent is kept."""

import contextvars
import functools

from opscope import _native
from opscope.formats.capture import Feature, Table
from opscope.recording.writer import events

_METHODS = frozenset(["GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH"])
_TABLE, _FEATURE = int(Table.REQUESTS), int(Feature.STEPS)

current: "contextvars.ContextVar[Request | None]" = contextvars.ContextVar("opscope request", default=None)


class Request:
    """`task` is the id of the asyncio task that handles it."""

    __slots__ = ("_began", "_method", "_task", "_unread", "is_answered", "route")

    def __init__(self, method: object, connection: object, task: int = 0) -> None:
        self.route: str | None = None  # a pattern, which the framework's router gives
        self.is_answered = False
        self._method, self._task = method if method in _METHODS else "OTHER", task
        self._began, self._unread = _native.now(), _native.time_unread(connection)

    def answered(self) -> None:
        """What its handler does afterwards, such as a background task, is no part of it."""
        self.is_answered = True
        arrived, name = self._began - self._unread, _name_of(self._method, self.route)
        _native.emit(_TABLE, _FEATURE, 0, arrived, _native.now() - arrived, name, self._unread, self._task)


@functools.lru_cache(maxsize=1024)
def _name_of(method: str, route: str | None) -> int:
    return events.define_name("request", f"{method} {route or '(no route)'}")
