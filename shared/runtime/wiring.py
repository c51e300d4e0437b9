"""What a service is made of, apart from its routes. The application and a test's harness both start from this."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from starlette.types import Lifespan

from ..inbox import Inbox
from ..jobs import Worker
from ..resources import RESOURCES
from ..runner.call import Around
from ..settings import Settings


@dataclass(frozen=True)
class Wiring:
    inbox: Inbox | None
    worker: Worker | None
    settings: type[Settings]
    lifespan: Lifespan[FastAPI] | None
    around: Around | None = None

    @asynccontextmanager
    async def opened(self, app: FastAPI, resources: list[object]) -> AsyncIterator[Mapping[str, Any]]:
        """Runs the service's own lifespan, and adds what it yields to `resources`."""
        app.state[RESOURCES] = resources
        async with self.lifespan(app) if self.lifespan else nullcontext() as state:
            resources.extend((state or {}).values())
            yield state or {}
