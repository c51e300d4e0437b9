"""The one place that wires a service's process together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from ..database import Database
from ..inbox import Inbox
from ..inbox.consumer import Consumer
from ..inbox.dispatcher import InboxDispatcher
from ..jobs import Worker
from ..jobs import writer as job_writer
from ..jobs.dispatcher import JobDispatcher
from ..migrations import schema
from ..outbox import writer as event_writer
from ..outbox.cdc import ChangeStream
from ..outbox.relay import Relay
from ..resources import RESOURCES
from ..runner.call import Around
from ..runner.executor import Executor
from ..runner.waiting import wait_for
from ..runner.work_types import KnownTypes
from ..settings import RelaySettings, Settings
from ..telemetry import exporting, json_logs
from ..telemetry.logs import log
from ..topology import Service
from . import retention, shutdown
from .supervisor import supervise

# How long a service that starts "now" puts off answering, so as to bind its queue first.
SUBSCRIBE_WAIT_SECONDS = 10
# The same for any service, so as to tell the other replicas which types it handles.
REPORT_WAIT_SECONDS = 2
# For the relay's three batches, the inbox, and everything else that runs in the background.
BACKGROUND_CONNECTIONS = 5
PROBE_CONNECTIONS = 2

Loop = Callable[[asyncio.Event], Awaitable[None]]


def configure_telemetry(service: Service, settings: RelaySettings) -> None:
    json_logs.configure(service.name, settings.log_level)
    exporting.configure(service.name)


class Runtime:
    """A process's connections and background loops. Each loop outlives any outage, and none can starve another.

    With no `inbox` nothing is consumed, and with no `worker`, or `WORKER_ENABLED=false`, no job is run.
    """

    def __init__(
        self,
        service: Service,
        settings: RelaySettings,
        inbox: Inbox | None,
        worker: Worker | None = None,
        around: Around | None = None,
    ) -> None:
        self.service = service
        self.settings = settings
        url = settings.database_url.get_secret_value()
        # Requests have the first pool, and can take no connection of any other.
        self.database = Database(url, settings.database_pool_size)
        self.background = Database(url, BACKGROUND_CONNECTIONS)
        self.probes = Database(url, PROBE_CONNECTIONS)
        # What `shared.resources.resource` looks through.
        self.resources: list[object] = [settings, self.background]
        self.relay: Relay | None = None
        self.change_stream: ChangeStream | None = None
        self._consumer: Consumer | None = None
        self._databases = [self.database, self.background, self.probes]
        self._wakers: list[Callable[[], None]] = []
        self._types: list[KnownTypes] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._loops: dict[str, Loop] = {
            "retention": partial(retention.run, self.background, settings.retention_seconds)
        }
        session_info: dict[str, Any] = {RESOURCES: self.resources}

        if settings.relay_mode != "off":
            self.relay = Relay(service, settings, self.background)
            self._loops["relay"] = self.relay.run
            self._wakers.append(partial(self.relay.backlog.sweep_within, 0))
            session_info[event_writer.ON_COMMIT] = self.relay.backlog.hint
        if self.relay and settings.relay_mode == "cdc":
            self.change_stream = ChangeStream(self.background, self.relay.backlog)
            self._loops["change stream"] = self.change_stream.run
        if inbox and service.subscribes_to and isinstance(settings, Settings):
            self._add_consumer(inbox, settings, around)
        if worker and isinstance(settings, Settings):
            session_info |= self._add_worker(worker, settings, around)
        for database in self._databases:
            database.session_info = session_info

    def _add_consumer(self, inbox: Inbox, settings: Settings, around: Around | None) -> None:
        places = max(2, settings.database_pool_size // 2)
        dispatcher = InboxDispatcher(self.service, inbox, settings, self.background, places, around)
        self._add_executor("handlers", dispatcher)
        self._consumer = Consumer(self.service, settings, dispatcher)
        self._loops["consumer"] = self._consumer.run

    def _add_worker(self, worker: Worker, settings: Settings, around: Around | None) -> dict[str, object]:
        """Returns what `jobs.add` needs in a session's info."""
        if not settings.worker_enabled:
            # It may add jobs that older workers cannot read, so they must know of its release.
            self._types.append(types := KnownTypes(self.background, "jobs", worker.versions))
            self._loops["job types"] = types.keep_reporting
            return {job_writer.LIMITS: worker.limits}
        # Even with no types, as it clears away the tick of a schedule that has been removed.
        dispatcher = JobDispatcher(worker, settings.database_url.get_secret_value(), self.background, around)
        self._add_executor("worker", dispatcher)
        return {job_writer.LIMITS: worker.limits, job_writer.ON_COMMIT: dispatcher.changed.set}

    def _add_executor(self, name: str, executor: Executor[Any]) -> None:
        self._types.append(executor.types)
        self._loops[name] = executor.run
        self._databases += executor.call_databases
        self._wakers.append(executor.changed.set)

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
    async def running(self) -> AsyncIterator[None]:
        stop = asyncio.Event()
        self._tasks = [
            asyncio.create_task(supervise(name, partial(self._run_checked, loop, stop), stop), name=name)
            for name, loop in self._loops.items()
        ]
        try:
            await self._report_types()
            if self._consumer and self.service.starts == "now":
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
            closing = [asyncio.create_task(database.close()) for database in self._databases]
            await asyncio.wait([*late, *closing], timeout=shutdown.TASK_ABORT_SECONDS)
            exporting.flush(shutdown.TRACE_FLUSH_SECONDS)
            log.info("stopped", aborted=[task.get_name() for task in late])
