"""Builds a service's ASGI application around its runtime."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.types import ASGIApp, Lifespan, Scope

from . import PROJECT
from .inbox import Inbox
from .jobs import Worker
from .ops import probes
from .ops import routes as ops_routes
from .runner.call import Around
from .runtime import Runtime
from .runtime.standalone import own_telemetry
from .runtime.wiring import Wiring
from .settings import RelaySettings, Settings, TokenSettings
from .topology import Service
from .web import docs, problems
from .web.auth import Authenticator
from .web.commits import RequireCommit
from .web.middleware import ServiceMiddleware
from .web.routing import SECURITY_SCHEMES
from .web.visit import Capacity

_QUIET_PATHS = ("/healthz", "/readyz", "/metrics")


def _is_quiet(scope: Scope) -> bool:
    return scope.get("path", "").removeprefix(scope.get("root_path", "")) in _QUIET_PATHS


class _App(FastAPI):
    def __init__(self, service: Service, load_settings: Callable[[], RelaySettings], **options: Any) -> None:
        super().__init__(
            title=f"{PROJECT}: {service.name}",
            version=version(PROJECT),
            openapi_url=None,
            docs_url=None,
            redoc_url=None,
            telemetry={
                "auto_configure": False,
                "metrics": False,
                "logs": False,
                "operation_spans": False,
                "exclude": _is_quiet,
            },
            **options,
        )
        self._load_settings = load_settings
        problems.install(self)
        self.add_middleware(RequireCommit)

    def build_middleware_stack(self) -> ASGIApp:
        # `add_middleware` would put it inside the layer that answers 500, and a browser could not read that answer.
        return ServiceMiddleware(super().build_middleware_stack(), self._load_settings)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(problems.schemas())
        components["securitySchemes"] = SECURITY_SCHEMES
        return document


def create_app(
    service: Service,
    routers: Sequence[APIRouter],
    inbox: Inbox,
    *,
    worker: Worker | None = None,
    settings: type[Settings] = Settings,
    lifespan: Lifespan[FastAPI] | None = None,
    around: Around | None = None,
) -> FastAPI:
    """The API with its embedded relay, consumer and worker. Nothing is read or connected until it starts.

    `lifespan` is entered before any handler or job runs, and left after the last. `around(session, call)` is an async
    context manager that wraps each call of a handler or job, inside its transaction.
    """
    wiring = Wiring(inbox, worker or Worker(), settings, lifespan, around)

    @asynccontextmanager
    async def run(app: FastAPI) -> AsyncIterator[dict[str, object]]:
        loaded = settings.load(service)
        with own_telemetry(service, loaded):
            async with wiring.opened(app, service, loaded) as (runtime, state), runtime.running():
                capacity = Capacity(runtime.database, loaded.database_pool_size)
                ours = {"runtime": runtime, "authenticator": Authenticator(loaded), Capacity.KEY: capacity}
                with capacity.watching_signals():
                    yield {**state, **ours}

    app = _App(service, partial(settings.load, service), lifespan=run)
    app.state.wiring = wiring
    for router in (*routers, probes.router, ops_routes.router, docs.router):
        app.include_router(router)
    docs.add_descriptions(app, service)
    return app


def create_relay_app(service: Service, settings: RelaySettings, tokens: TokenSettings) -> FastAPI:
    """The relay alone, with only the probes and metrics."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, object]]:
        runtime = Runtime(service, **settings.keywords())
        with own_telemetry(service, settings):
            async with runtime.running():
                yield {"runtime": runtime, "authenticator": Authenticator(tokens)}

    app = _App(service, lambda: settings, lifespan=lifespan)
    app.include_router(probes.router)
    return app
