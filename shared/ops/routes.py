"""The console and the /ops routes. `create_app` includes this router, and `console_app` serves it to be mounted."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from ..runtime.process import Runtime
from . import console, looking, repairing
from .access import LOGIN, login_by

router = APIRouter()
for part in (looking, repairing, console):
    router.include_router(part.router)


def console_app(runtime: Runtime, *, operator: Callable[..., Any]) -> ASGIApp:
    """`/console` and `/ops`, to mount under any prefix.

    `operator` is a FastAPI dependency that gives the operator's name, or raises. Only the page's own files are served
    without it, and whoever passes it may see every payload and make every repair.
    """
    app, login = FastAPI(openapi_url=None), login_by(operator)
    app.include_router(router)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        scope[LOGIN] = login
        scope.setdefault("state", {})["runtime"] = runtime
        # Inside a FastAPI application it is only a router, so `operator` has that one's state and exception handlers.
        await (app.router if isinstance(scope.get("app"), FastAPI) else app)(scope, receive, send)

    return serve
