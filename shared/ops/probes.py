"""The routes for an orchestrator and for Prometheus. They show no user data."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ..migrations import schema
from ..refusals import Forbidden, Unauthenticated, Unavailable
from ..runtime.process import Runtime
from ..web import problems
from ..web.routing import RuntimeDep
from . import scrape

router = APIRouter(tags=["probes"])

_PROXY_HEADERS = ("forwarded", "x-forwarded-for")
_METRICS_SCOPES = ("ops", "ops:read")

T = TypeVar("T")

_under_way: dict[tuple[object, Runtime], asyncio.Task[Any]] = {}


async def _shared(read: Callable[[Runtime], Coroutine[Any, Any, T]], runtime: Runtime) -> T:
    """Whoever asks during a reading gets its result. These routes need no token, and have only two connections."""
    key = read, runtime
    if key not in _under_way:
        _under_way[key] = asyncio.create_task(read(runtime))
        _under_way[key].add_done_callback(lambda _: _under_way.pop(key))
    reading: asyncio.Task[T] = _under_way[key]
    return await asyncio.shield(reading)


@router.get("/healthz", responses=problems.documented(503))
async def liveness(runtime: RuntimeDep) -> dict[str, str]:
    """200 while the process and its background tasks are alive."""
    if not runtime.is_alive():
        raise Unavailable("task-stopped", "A background task has stopped. Restart the process.")
    return {"status": "ok"}


@router.get("/readyz", responses=problems.documented(503))
async def readiness(runtime: RuntimeDep) -> dict[str, str]:
    """200 while the database is migrated and takes writes, however busy the service is.

    The broker does not matter: that is what an outbox is for.
    """
    await _shared(_check_database, runtime)
    return {"status": "ok"}


async def _check_database(runtime: Runtime) -> None:
    await schema.check(runtime.service, runtime.probes)
    # It changes nothing, but a server that only reads refuses it.
    await runtime.probes.query(f"DELETE FROM {schema.SHARED.version_table} WHERE false")


@router.get("/metrics", response_class=PlainTextResponse, responses=problems.documented(401, 403, 503))
async def metrics(request: Request, runtime: RuntimeDep) -> Response:
    """Prometheus metrics. A direct scrape needs no token. One through a proxy needs the scope `ops` or `ops:read`."""
    if any(name in request.headers for name in _PROXY_HEADERS):
        await _require_operator(request)
    return Response(await _shared(scrape.render, runtime), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _require_operator(request: Request) -> None:
    rule = f"Through a proxy, /metrics needs the scope {' or '.join(_METRICS_SCOPES)}. A direct scrape needs no token."
    try:
        caller = await request.state.authenticator.caller(request.headers.get("authorization", ""))
    except Unauthenticated as refusal:
        raise Unauthenticated(f"{rule} {refusal.detail}") from None
    if caller.scopes.isdisjoint(_METRICS_SCOPES):
        raise Forbidden(rule)
