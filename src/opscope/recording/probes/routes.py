"""Gives a request the pattern that a framework's router matched, which has no id or query of a client's."""

import functools
from typing import Any, ClassVar

from opscope.recording.probes.base import Probe
from opscope.recording.probes.private import Private
from opscope.recording.probes.requests import current


class _RouteProbe(Probe):
    private: ClassVar[Private]

    def __init__(self) -> None:
        super().__init__()
        match = self.private.get()

        @functools.wraps(match)
        def match_and_note(*args: Any, **kwargs: Any) -> Any:
            request = current.get()
            is_first = request is not None and request.route is None
            found = match(*args, **kwargs)
            if request and is_first:  # of nested routers, the outermost ends last and knows the whole pattern
                try:
                    request.route = self.pattern(found)
                except Exception as error:
                    self.fail(error)
            return found

        self.wrap(self.private, lambda _: match_and_note)

    def pattern(self, found: Any) -> str | None:
        raise NotImplementedError


class WerkzeugRouteProbe(_RouteProbe):
    """Flask's and Quart's."""

    private = Private("werkzeug.routing:MapAdapter.match", "3.1", "https://github.com/pallets/werkzeug")

    def pattern(self, found: Any) -> str | None:
        return getattr(found[0], "rule", None)


class DjangoRouteProbe(_RouteProbe):
    private = Private("django.urls.resolvers:URLResolver.resolve", "5.2", "https://github.com/django/django")

    def pattern(self, found: Any) -> str | None:
        return f"/{found.route}"
