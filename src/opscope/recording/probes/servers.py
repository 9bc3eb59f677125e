"""Sees the requests of ASGI and WSGI servers, at the one function of each that calls the application."""

import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from opscope.recording.probes.base import Probe
from opscope.recording.probes.private import Private
from opscope.recording.probes.python import uvloop_tasks
from opscope.recording.probes.requests import Request, current


def _private(path: str, versions: str, project: str) -> Private:
    return Private(path, versions, f"https://github.com/{project}")


class _AsgiProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._loop_type: type | None = None

    def observed(self, app: Callable[..., Awaitable[Any]], connection: Any) -> Callable[..., Awaitable[Any]]:
        # Only under a server: elsewhere, nothing would tell a task's wait for a client from any other.
        if (loop_type := type(sys.modules["asyncio"].get_running_loop())) is not self._loop_type:
            self._loop_type = loop_type
            if loop_type.__module__ == "uvloop":
                with self.guard():
                    uvloop_tasks.follow(loop_type, self.undo)
        return functools.partial(self._serve, app, connection)

    async def _serve(self, app: Any, connection: Any, scope: Any, receive: Any, send: Any, *rest: Any) -> Any:
        request = self._begin(scope, connection)
        if request is None:
            return await app(scope, receive, send, *rest)

        async def send_and_look(message: Any) -> None:
            await send(message)
            if message.get("type") == "http.response.body" and not message.get("more_body"):
                self._end(request, scope)

        current.set(request)  # in this request's own task
        try:
            return await app(scope, receive, send_and_look, *rest)
        finally:
            self._end(request, scope)

    def _begin(self, scope: Any, connection: Any) -> Request | None:
        try:
            if scope["type"] == "http":
                return Request(scope["method"], connection, id(sys.modules["asyncio"].current_task()))
        except Exception as error:
            self.fail(error)
        return None

    def _end(self, request: Request, scope: Any) -> None:
        try:
            if not request.is_answered:
                # Starlette and FastAPI leave it there.
                request.route = request.route or getattr(scope.get("route"), "path", None)
                request.answered()
        except Exception as error:
            self.fail(error)


class UvicornProbe(_AsgiProbe):
    module = "uvicorn.protocols.http.h11_impl"

    def __init__(self) -> None:
        super().__init__()
        private = _private(f"{self.module}:RequestResponseCycle.run_asgi", "0.58", "encode/uvicorn")
        run = private.get()

        @functools.wraps(run)
        def run_asgi(cycle: Any, app: Any) -> Any:
            try:
                app = self.observed(app, cycle.transport.get_extra_info("socket"))
            except Exception as error:
                self.fail(error)
            return run(cycle, app)

        self.wrap(private, lambda _: run_asgi)


class UvicornHttptoolsProbe(UvicornProbe):
    module = "uvicorn.protocols.http.httptools_impl"


class HypercornProbe(_AsgiProbe):
    def __init__(self) -> None:
        super().__init__()
        private = _private("hypercorn.asyncio.task_group:_handle", "0.18", "pgjones/hypercorn")
        handle = private.get()
        self.wrap(private, lambda _: lambda app, *rest: handle(self.observed(app, None), *rest))


class _WsgiProbe(Probe):
    """`private` handles one request, from calling the application until its last byte is written."""

    private: ClassVar[Private]

    def __init__(self) -> None:
        super().__init__()
        handle = self.private.get()

        @functools.wraps(handle)
        def handle_and_time(*args: Any, **kwargs: Any) -> Any:
            request = None
            try:
                request = Request(*self.describe(*args, **kwargs))
            except Exception as error:
                self.fail(error)
            outer = current.set(request)
            try:
                return handle(*args, **kwargs)
            finally:
                current.reset(outer)
                try:
                    if request:
                        request.answered()
                except Exception as error:
                    self.fail(error)

        self.wrap(self.private, lambda _: handle_and_time)

    def describe(self, *args: Any) -> tuple[object, Any]:
        """Its method and its socket."""
        raise NotImplementedError


class GunicornProbe(_WsgiProbe):
    private = _private("gunicorn.workers.sync:SyncWorker.handle_request", "27", "benoitc/gunicorn")

    def describe(self, *args: Any) -> tuple[object, Any]:
        return args[2].method, args[3]


class GunicornThreadsProbe(_WsgiProbe):
    private = _private("gunicorn.workers.gthread:ThreadWorker.handle_request", "27", "benoitc/gunicorn")

    def describe(self, *args: Any) -> tuple[object, Any]:
        return args[1].method, args[2].sock


class WaitressProbe(_WsgiProbe):
    private = _private("waitress.task:Task.service", "3.0", "Pylons/waitress")

    def describe(self, *args: Any) -> tuple[object, Any]:
        return getattr(args[0].request, "command", None), args[0].channel.socket


class WerkzeugProbe(_WsgiProbe):
    private = _private("werkzeug.serving:WSGIRequestHandler.run_wsgi", "3.1", "pallets/werkzeug")

    def describe(self, *args: Any) -> tuple[object, Any]:
        return args[0].command, args[0].connection


class WsgirefProbe(_WsgiProbe):
    """Django's own server is built on it."""

    private = _private("wsgiref.handlers:BaseHandler.run", "3.10 to 3.14", "python/cpython")

    def describe(self, *args: Any) -> tuple[object, Any]:
        handler = getattr(args[0], "request_handler", None)
        return getattr(handler, "command", None), getattr(handler, "connection", None)
