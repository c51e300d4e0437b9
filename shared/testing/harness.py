"""One service's routes, handlers and jobs on its real database, with no process and no broker in between."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from math import inf
from typing import Any, TypeVar

import httpx
from fastapi import FastAPI
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import as_json
from ..events import Event, arriving, payloads
from ..ids import new_id
from ..inbox import Inbox
from ..inbox.consumer import HELD_PAUSE_SECONDS
from ..inbox.messages import Message
from ..jobs import Worker
from ..runner.call import Around
from ..runner.queue import Queue
from ..runtime.wiring import Wiring
from ..settings import Settings
from ..topology import Service, listed_services
from .client import InProcess
from .querying import query

T = TypeVar("T")

_HELD_TRIES = 20
_MAX_ROUNDS = 1000
# So many messages of each type are claimed together, and then run in order of delivery.
_HANDLERS_IN_ORDER = 100
_NEXT_DUE = """
SELECT extract(epoch FROM min(greatest(run_at, next_start_at, limits.held_until, types.held_until)) - now())::float8
FROM worker_jobs JOIN work_types AS types USING (type) LEFT JOIN worker_limits AS limits USING (type, per_value)
WHERE state IN ('scheduled', 'retrying') AND type = ANY (%s) AND kind = 'jobs' AND paused_at IS NULL
"""
_SET_CLOCK = """
CREATE OR REPLACE FUNCTION worker_now() RETURNS timestamptz LANGUAGE sql STABLE
AS 'SELECT statement_timestamp() + make_interval(secs => {ahead})'
"""


def cloud_event(event: Event, subject: object, sequence: int | None = 1, /, **attributes: object) -> bytes:
    """The message that the event's producer would publish, with a new id unless one is given."""
    sources = (service.source for service in listed_services() if type(event) in service.publishes)
    message = {
        "specversion": "1.0",
        "id": str(new_id()),
        "source": next(sources, "/elsewhere"),
        "type": event.type,
        "subject": str(subject),
        "aggregateseq": sequence,
        "data": payloads.dump(event),
        **attributes,
    }
    return as_json({name: value for name, value in message.items() if value is not None}).encode()


@dataclass(frozen=True)
class StoredEvent:
    type: str
    subject: str
    sequence: int | None
    data: Any


class Harness:
    """Runs the service's own routes, handlers, jobs and lifespan, with its own settings class and these `settings`.

    Given an `inbox` or a `worker`, it runs those alone, inside `around`. `resources` are as for `Runtime.running`.
    Handlers run one at a time, in order of delivery.
    """

    def __init__(
        self,
        service: Service,
        inbox: Inbox | None,
        url: str,
        worker: Worker | None = None,
        around: Around | None = None,
        resources: Iterable[object] = (),
        **settings: Any,
    ) -> None:
        if inbox or worker:
            app, wiring = FastAPI(), Wiring(inbox or Inbox(), worker or Worker(), Settings, None, around)
        else:
            app = import_module(f"{service.package}.main").app
            wiring = app.state.wiring
        # Nothing comes from the environment, where it could name a real server.
        loaded = wiring.settings.of(**{"database_url": url, "broker_url": None, **settings})
        self._service, self._url, self._ahead = service, loaded.database_url.get_secret_value(), 0.0
        self._job_types = list(wiring.worker.types)
        self._runner, self._cleanup = asyncio.Runner(), AsyncExitStack()
        self._runner.run(self._open(app, wiring, loaded, resources))

    async def _open(self, app: FastAPI, wiring: Wiring, settings: Settings, resources: Iterable[object]) -> None:
        """No loop is started, so only the test runs handlers and jobs."""
        runtime, state = await self._cleanup.enter_async_context(wiring.opened(app, self._service, settings))
        runtime.settings.consumer_enabled = runtime.settings.worker_enabled = True
        await self._cleanup.enter_async_context(runtime.assembled(resources))
        self.database, self._handlers, self._jobs = runtime.database, runtime.handlers, runtime.jobs
        self._scheduler, one_at_a_time = runtime.scheduler, asyncio.Semaphore(1)
        for work in self._handlers.work.values():
            work.slots, work.concurrency = one_at_a_time, _HANDLERS_IN_ORDER
        for queue in self._scheduler.queues:
            await queue.types.report()
        self._routes = InProcess(app, state, runtime, self._runner)

    async def _run_what_is_due(self, queue: Queue[Any], rounds: int = _MAX_ROUNDS) -> None:
        await self._scheduler.keep_up(queue)
        for _ in range(rounds):
            queue.next_look = inf
            await self._scheduler.claim(queue)
            await asyncio.gather(*self._scheduler.tasks)
            if queue.next_look > time.monotonic():
                return
        raise RuntimeError("work keeps falling due. A job's `at=` counts from the real clock, which this does not move")

    def close(self) -> None:
        if self._ahead:
            self.sql(_SET_CLOCK.format(ahead=0))
        self._runner.run(self._cleanup.aclose())
        self._runner.close()

    def client(self, subject: str = "demo", scope: str | None = None) -> httpx.Client:
        """Calls the routes with this token, which by default has every ordinary scope of the service."""
        return self._routes.client(subject, self._service.local_scope if scope is None else scope)

    def deliver(self, *messages: bytes) -> None:
        """Hands the messages to the inbox as one batch. Pass one twice, or out of order, to see nothing change."""

        async def process() -> None:
            unstored = [Message.arrived(*arriving.structured(message)) for message in messages]
            for _ in range(_HELD_TRIES):
                if not (unstored := await self._handlers.store(unstored)):
                    break
                await asyncio.sleep(HELD_PAUSE_SECONDS)
            else:
                raise TimeoutError("another transaction holds the aggregate")
            await self._run_what_is_due(self._handlers, _MAX_ROUNDS + len(messages))

        self._runner.run(process())

    def advance(self, by: timedelta = timedelta()) -> None:
        """Moves the jobs' clock on, and runs each job, retry and tick at its time, with no waiting."""
        end = self._ahead + by.total_seconds()
        self._runner.run(self._run_what_is_due(self._jobs))
        while self._ahead < end:
            [(next_due,)] = self.sql(_NEXT_DUE, self._job_types)
            self._ahead = end if next_due is None else min(max(next_due, self._ahead), end)
            self.sql(_SET_CLOCK.format(ahead=self._ahead))
            self._runner.run(self._run_what_is_due(self._jobs))

    def call(self, operation: Callable[[AsyncSession], Awaitable[T]]) -> T:
        """Runs one of the service's own transactions."""

        async def in_session() -> T:
            async with self.database.session() as session:
                return await operation(session)

        return self._runner.run(in_session())

    def sql(self, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        return query(self._url, statement, *parameters)

    def outbox(self) -> list[StoredEvent]:
        rows = self.sql("SELECT type, subject, sequence, payload FROM outbox_messages ORDER BY created_at, id")
        return [StoredEvent(*row) for row in rows]

    def inbox_states(self) -> list[str]:
        """In order of arrival."""
        return [state for (state,) in self.sql("SELECT state FROM inbox_messages ORDER BY created_at, id")]

    def job_states(self) -> list[str]:
        """In order of adding."""
        return [state for (state,) in self.sql("SELECT state FROM worker_jobs ORDER BY created_at, id")]
