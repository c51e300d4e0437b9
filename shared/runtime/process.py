"""The one place that wires a service together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from ..database import Database, wakeups
from ..inbox import Inbox
from ..inbox.consumer import Consumer
from ..inbox.queue import InboxQueue
from ..jobs import Worker
from ..jobs.queue import JobQueue
from ..migrations import schema
from ..outbox.cdc import ChangeStream
from ..outbox.relay import Relay
from ..resources import RESOURCES
from ..runner.call import Around
from ..runner.pool import WorkPool
from ..runner.queue import Queue
from ..runner.scheduler import Scheduler
from ..runner.waiting import wait_for
from ..runner.work_types import KnownTypes
from ..settings import RuntimeSettings
from ..telemetry.logs import log
from ..topology import Service
from . import retention, shutdown
from .supervisor import supervise

# How long a service that starts "now", or has bindings, puts off answering, so as to bind its queue first.
SUBSCRIBE_WAIT_SECONDS = 10
# The same for any service, so as to tell the other replicas which types it handles.
REPORT_WAIT_SECONDS = 2
# For the relay's three batches, the inbox, and everything else that runs in the background.
BACKGROUND_CONNECTIONS = 5
PROBE_CONNECTIONS = 2

Loop = Callable[[asyncio.Event], Awaitable[None]]


class Runtime:
    """A service's connections and background loops. Each loop outlives any outage, and none can starve another.

    It owns nothing of its process: it reads no environment, and sets up no logging, tracer or signal handler.
    With no `inbox` no event is handled, and with no `worker` no job is run. With no `broker_url` nothing is sent or
    consumed. The other keywords are the fields of `RuntimeSettings`.
    """

    def __init__(
        self,
        service: Service,
        *,
        inbox: Inbox | None = None,
        worker: Worker | None = None,
        around: Around | None = None,
        database_url: object,
        broker_url: object = None,
        **settings: object,
    ) -> None:
        self.service = service
        self.settings = RuntimeSettings.of_keywords(database_url=database_url, broker_url=broker_url, **settings)
        self._inbox, self._worker, self._around = inbox, worker, around
        self._url = self.settings.database_url.get_secret_value()
        # Requests have the first pool, and can take no connection of any other.
        self.database = Database(self._url, self.settings.database_pool_size)
        self.background = Database(self._url, BACKGROUND_CONNECTIONS)
        self.probes = Database(self._url, PROBE_CONNECTIONS)
        # What `resource(session, kind)` looks through.
        self.resources: list[object] = [self.background]
        self._session_info = {RESOURCES: self.resources}
        for database in (self.database, self.background, self.probes):
            database.session_info = self._session_info
        self._forget_parts()

    def _forget_parts(self) -> None:
        """They belong to one event loop. An application's tests run the same runtime on many, one after another."""
        self.change_stream: ChangeStream | None = None
        self._consumer: Consumer | None = None
        self._loops: dict[str, Loop] = {}
        self._wakers: list[Callable[[], None]] = []
        self._types: list[KnownTypes] = []
        self._tasks: list[asyncio.Task[None]] = []

    def migrate(self) -> None:
        """Makes or upgrades the tables of the outbox, the inbox and jobs. Several replicas may call it together."""
        schema.migrate_shared(self.service, self._url)

    @asynccontextmanager
    async def assembled(self, resources: Iterable[object] = ()) -> AsyncIterator[None]:
        """Makes the parts and starts none of them, so that a test's harness can drive them step by step."""
        if self._loops:
            raise RuntimeError("this runtime is running already")
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self._forget_parts)
            cleanup.callback(self.resources.__delitem__, slice(len(self.resources), None))
            self.resources += resources
            pools = [self.database, self.background, self.probes]
            cleanup.push_async_callback(_close, pools)
            self._loops["retention"] = partial(retention.run, self.background, self.settings.retention_seconds)
            if self.settings.broker_url and self.settings.relay_mode != "off":
                self._add_relay(cleanup)
            if queues := self._queues():
                pools.append(work_pool := WorkPool(self._url, self.settings.work_pool_size))
                self.scheduler = Scheduler(queues, work_pool, self._around)
                self._loops["scheduler"] = self.scheduler.run
            for queue in queues:
                self._types.append(queue.types)
                self._wakers.append(queue.look_within)
                cleanup.enter_context(wakeups.NEW_WORK.calling(queue.look_within))
            for pool in pools:
                pool.session_info = self._session_info
            yield

    def _add_relay(self, cleanup: AsyncExitStack) -> None:
        relay = Relay(self.service, self.settings, self.background)
        self._loops["relay"] = relay.run
        self._wakers.append(partial(relay.backlog.sweep_within, 0))
        cleanup.enter_context(wakeups.NEW_EVENTS.calling(relay.backlog.hint))
        if self.settings.relay_mode == "cdc":
            self.change_stream = ChangeStream(self.background, relay.backlog)
            self._loops["change stream"] = self.change_stream.run

    def _queues(self) -> list[Queue[Any]]:
        settings, queues = self.settings, list[Queue[Any]]()
        if self._inbox and settings.consumer_enabled:
            self.handlers = InboxQueue(self.service, self._inbox, settings, self.background)
            queues.append(self.handlers)
            if settings.broker_url and self.service.has_queue:
                self._consumer = Consumer(self.service, settings, self.handlers)
                self._loops["consumer"] = self._consumer.run
        if self._worker and settings.worker_enabled:
            # Even with no types, as it clears away the tick of a schedule that has been removed.
            self.jobs = JobQueue(self._worker, self.background)
            queues.append(self.jobs)
        elif self._worker:
            # It may add jobs that older workers cannot read, so they must know of its release.
            self._types.append(types := KnownTypes(self.background, "jobs", self._worker.types.values()))
            self._loops["job types"] = types.keep_reporting
        return queues

    def is_alive(self) -> bool:
        return not any(task.done() for task in self._tasks)

    def wake(self) -> None:
        """After a repair, so that it takes effect at once."""
        for wake in self._wakers:
            wake()

    async def read_types(self) -> None:
        """After a pause, so that it holds in this process at once."""
        for types in self._types:
            await types.read()

    async def _run_checked(self, loop: Loop, stop: asyncio.Event) -> None:
        """So a consumer takes nothing that it could not store, and a relay never sends another service's rows."""
        await schema.check(self.service, self.background)
        await loop(stop)

    async def _report_types(self) -> None:
        """So that, once this replica answers, older ones leave it what only it handles. Each loop tries again."""
        with suppress(Exception):
            async with asyncio.timeout(REPORT_WAIT_SECONDS):
                for types in self._types:
                    await schema.check(self.service, self.background)
                    await types.report()

    @asynccontextmanager
    async def running(self, resources: Iterable[object] = ()) -> AsyncIterator[None]:
        """Runs the relay, the consumer and the worker. `resource(session, kind)` finds each of `resources`."""
        async with self.assembled(resources):
            stop = asyncio.Event()
            self._tasks = [
                asyncio.create_task(supervise(name, partial(self._run_checked, loop, stop), stop), name=name)
                for name, loop in self._loops.items()
            ]
            try:
                await self._report_types()
                if self._consumer and (self.service.starts == "now" or self.service.bindings):
                    # So that, unless a server is away, whatever happens once the service answers is after its start.
                    await wait_for(self._consumer.subscribed, SUBSCRIBE_WAIT_SECONDS)
                log.info("started", tasks=list(self._loops), relay_mode=self.settings.relay_mode)
                yield
            finally:
                # Drain, then abort. An abort loses nothing: it is no worse than a crash.
                stop.set()
                self.wake()
                _, late = await asyncio.wait(self._tasks, timeout=shutdown.TASK_DRAIN_SECONDS)
                for task in late:
                    task.cancel()
                await asyncio.wait(self._tasks, timeout=shutdown.TASK_ABORT_SECONDS)
                log.info("stopped", aborted=[task.get_name() for task in late])


async def _close(pools: Iterable[Database]) -> None:
    await asyncio.wait([asyncio.create_task(pool.close()) for pool in pools], timeout=shutdown.CLOSE_SECONDS)
