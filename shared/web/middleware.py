"""The outermost layer of the application, which every request and the start-up pass through."""

import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..settings import RelaySettings, Settings, SettingsError
from ..telemetry import metrics
from .routing import has_body_limit
from .visit import Capacity, Visit

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_REDIRECTS = range(300, 400)
_DURATION = metrics.histogram("http_request_duration_seconds", "HTTP requests", ["method", "route", "status"])


class ServiceMiddleware:
    """Refuses to start on bad settings, with one line. Then gives each request its `Visit`, and times it."""

    def __init__(self, app: ASGIApp, load_settings: Callable[[], RelaySettings]) -> None:
        self._app = self._without_cors = app
        self._load_settings = load_settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            return await self._serve(scope, receive, send)
        if scope["type"] == "lifespan":
            # An error from the lifespan itself would print a traceback.
            try:
                _refuse_several_workers()
                settings = self._load_settings()
            except SettingsError as error:
                await receive()
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                # A test client would otherwise wait for ever. A server that has had the message prints no more.
                raise
            origins = settings.cors_origins if isinstance(settings, Settings) else ()
            self._app = _with_cors(self._without_cors, origins) if origins else self._without_cors
        return await self._app(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, visit = time.perf_counter(), 500, None
        if capacity := scope.get("state", {}).get(Capacity.KEY):
            visit = scope[Visit.KEY] = Visit(capacity, scope, receive)

        async def answer(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if scope.get("root_path") or status in _REDIRECTS:
                    message["headers"] = [
                        (name, _for_client(value, status, scope) if name == b"location" else value)
                        for name, value in message.get("headers", ())
                    ]
            await send(message)

        async def take() -> Message:
            return await (visit.receive if visit and has_body_limit(scope.get("route")) else receive)()

        try:
            # problems.py has logged it. A server or a tracker would report it again, with the values at hand.
            with suppress(Exception):
                await self._app(scope, take, answer)
        finally:
            # The route's template and a known method, so that no caller can invent a label.
            route = getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in _METHODS else "other"
            _DURATION.labels(method, route, status).observe(time.perf_counter() - started)
            if visit:
                # Without the circle between the two, the body is freed now rather than by the collector.
                del scope[Visit.KEY]
                await visit.end()


def _with_cors(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["Authorization", "Idempotency-Key", "Prefer", "traceparent", "tracestate"],
        expose_headers=["Location", "Retry-After", "Idempotent-Replayed", "Preference-Applied", "WWW-Authenticate"],
    )


def _for_client(location: bytes, status: int, scope: Scope) -> bytes:
    """A `Location` that is right behind a proxy too.

    A redirect to `http://` and this very host becomes a path. The proxy may have ended TLS, and a client that followed
    the whole address would send its request again in the clear.
    """
    origin = b"http://" + dict(scope["headers"]).get(b"host", b"")
    # A browser takes a path that starts with two slashes, of either kind, for another host's address.
    if status in _REDIRECTS and re.match(re.escape(origin) + rb"/(?![/\\])", location):
        return location.removeprefix(origin)
    prefix = scope.get("root_path", "").rstrip("/")
    return _under(prefix, location, scope) if prefix else location


def _under(prefix: str, location: bytes, scope: Scope) -> bytes:
    """A path that a route gave as `Location`, as the client of a proxy must ask for it."""
    path = location.decode("latin-1").partition("?")[0]
    if not path.startswith("/") or path.startswith("//"):
        return location
    # The prefix may be a route's first word as well, so only a match shows that the route has added it.
    asked = {"type": "http", "method": "GET", "path": path, "root_path": prefix, "headers": []}
    if path.startswith(f"{prefix}/") and any(route.matches(asked)[0] != Match.NONE for route in scope["app"].routes):
        return location
    return prefix.encode() + location


def _refuse_several_workers() -> None:
    """uvicorn does not tell an application how many workers it runs, so this reads what uvicorn read."""
    option = re.search(r"--workers[ =](\d+)", " ".join(sys.argv))
    workers = option[1] if option else os.getenv("UVICORN_WORKERS") or os.getenv("WEB_CONCURRENCY") or "1"
    if multiprocessing.parent_process() and "--reload" not in sys.argv and workers.strip() not in ("0", "1"):
        raise SettingsError(
            "several workers (--workers, WEB_CONCURRENCY) would each answer /metrics with counters of their own;"
            " pass --workers 1 and run more replicas"
        )
