"""The real relay, consumer and scheduler of one process, moved one step at a time.

A list stands in for the broker, as a real one cannot be told what to deliver next. Each process is both the producer
and the subscriber, on one database.
"""

import asyncio
from contextlib import nullcontext

from shared.events.envelope import CONTENT_TYPE
from shared.inbox.consumer import Consumer, _Deliveries
from shared.inbox.queue import InboxQueue
from shared.jobs.queue import JobQueue
from shared.outbox.relay import Relay
from shared.runner.executor import Executor
from shared.runner.pool import WorkPool
from shared.runner.scheduler import Scheduler
from tests.shared.lab import RECEIVER, SENDER
from tests.shared.machine import work


class Connection:
    """What the relay and the consumer use of a connection to the broker."""

    deadline = staticmethod(nullcontext)

    def __init__(self, replica):
        self.replica = replica
        self.lost, self.reading, self.stop = asyncio.Future(), asyncio.Event(), asyncio.Event()
        self.unacknowledged = []

    def check(self):
        """It is lost only with its process."""


class Delivery:
    type, content_type, headers = None, CONTENT_TYPE, None

    def __init__(self, connection, message):
        self.connection, self.message = connection, message
        self.body, self.body_size = message.body, len(message.body)

    async def ack(self, multiple):
        connection = self.connection
        await connection.replica.steps.pass_by("before the ack", connection.replica)
        place = connection.unacknowledged.index(self)
        del connection.unacknowledged[0 if multiple else place : place + 1]
        if not connection.unacknowledged:
            connection.stop.set()


async def publish(connection, _, messages):
    """Takes the place of `shared.broker.publishing.publish`."""
    replica, steps = connection.replica, connection.replica.steps
    await steps.pass_by("before publishing", replica)
    if (fault := steps.fault) != "nack":
        replica.world.queue += messages
    await steps.pass_by("after publishing", replica)
    return {each.message_id: fault for each in messages if fault in ("nack", "lose the confirm")}


class SteppedRelay(Relay):
    async def _ensure_routes(self, broker, event_types):
        """The stand-in has its queue already."""


class SteppedExecutor(Executor):
    async def see_through(self, queue, claimed, **options):
        if not options:
            await self.replica.steps.pass_by("before the call", self.replica, claimed)
        await super().see_through(queue, claimed, **options)


class SteppedHandlers(InboxQueue):
    async def store(self, deliveries):
        await self.replica.steps.pass_by("before storing", self.replica)
        return await super().store(deliveries)


class Replica:
    def __init__(self, world, *, is_upgraded):
        self.world, self.steps, self.is_upgraded = world, world.steps, is_upgraded
        inbox, worker = work.register(self, world, is_upgraded=is_upgraded)
        self._relay = SteppedRelay(SENDER, world.settings, world.database)
        handlers, pool = SteppedHandlers(RECEIVER, inbox, world.settings, world.database), WorkPool(world.url, 100)
        self.queues = {"inbox": handlers, "jobs": JobQueue(worker, world.database)}
        self._scheduler = Scheduler(list(self.queues.values()), pool)
        executor = self._scheduler._executor = SteppedExecutor(pool, None)
        handlers.replica = executor.replica = self
        self._consumer = Consumer(RECEIVER, world.settings, handlers)
        self._connections, self._tasks = [], []

    def tasks(self):
        # One that has raised stays listed, so that its error is seen.
        return [task for task in (*self._tasks, *self._scheduler.tasks) if not task.done() or task.exception()]

    def unacknowledged(self):
        return [delivery.message for each in self._connections for delivery in each.unacknowledged]

    async def start(self):
        for queue in self.queues.values():
            await queue.types.report()
        return self

    async def read_types(self):
        for queue in self.queues.values():
            await queue.types.read()

    async def relay(self):
        await self._relay.backlog.sweep_step()
        if lanes := self._relay.backlog.take(100, ()):
            self._tasks.append(asyncio.create_task(self._relay._relay_batch(Connection(self), lanes)))

    def consume(self, messages):
        self._connections.append(connection := Connection(self))
        deliveries = _Deliveries(connection)
        for message in messages:
            connection.unacknowledged.append(delivery := Delivery(connection, message))
            deliveries.receive(delivery)
        self._tasks.append(asyncio.create_task(self._consumer._consume(connection, deliveries, connection.stop)))

    async def look_for_work(self, kind):
        await self._scheduler.keep_up(self.queues[kind])
        await self._scheduler.claim(self.queues[kind])

    async def die(self):
        """It records nothing, and the broker takes back what it has not acknowledged."""
        for task in (tasks := self.tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.world.queue += self.unacknowledged()
        await self._scheduler.pool.close()
