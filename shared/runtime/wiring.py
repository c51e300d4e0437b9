"""What a service is made of, apart from its routes. The application and a test's harness both start from this."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from starlette.types import Lifespan

from ..inbox import Inbox
from ..jobs import Worker
from ..runner.call import Around
from ..settings import Settings
from ..topology import Service
from .process import Runtime


@dataclass(frozen=True)
class Wiring:
    inbox: Inbox
    worker: Worker
    settings: type[Settings]
    lifespan: Lifespan[FastAPI] | None
    around: Around | None = None

    @asynccontextmanager
    async def opened(
        self, app: FastAPI, service: Service, settings: Settings
    ) -> AsyncIterator[tuple[Runtime, Mapping[str, Any]]]:
        """Runs the service's own lifespan. Gives a runtime that has not started, and what the lifespan has yielded."""
        runtime = Runtime(service, inbox=self.inbox, worker=self.worker, around=self.around, **settings.keywords())
        runtime.resources.append(settings)
        app.state.resources = runtime.resources
        async with self.lifespan(app) if self.lifespan else nullcontext() as state:
            runtime.resources.extend((state or {}).values())
            yield runtime, state or {}
