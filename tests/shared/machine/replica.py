"""The real relay, consumer and executors of one process, moved one step at a time.

A list stands in for the broker, as a real one cannot be told what to deliver next. Each process is both the producer
and the subscriber, on one database.
"""

import asyncio
from contextlib import nullcontext
from math import inf

from shared.inbox.consumer import Consumer, _Deliveries
from shared.inbox.dispatcher import InboxDispatcher
from shared.jobs.dispatcher import JobDispatcher
from shared.outbox.relay import Relay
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
    type = None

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


class Stepped:
    # A frozen call does not look at its lease first, so the token alone must stop it.
    trusted_seconds = inf

    async def _work_off(self, work, claimed, **options):
        if not options:
            await self.replica.steps.pass_by("before the call", self.replica, claimed)
        await super()._work_off(work, claimed, **options)


class SteppedJobs(Stepped, JobDispatcher):
    pass


class SteppedHandlers(Stepped, InboxDispatcher):
    async def gather(self):
        """No more work arrives within a step."""

    async def store(self, deliveries):
        await self.replica.steps.pass_by("before storing", self.replica)
        return await super().store(deliveries)


class Replica:
    def __init__(self, world, *, is_upgraded):
        self.world, self.steps, self.is_upgraded = world, world.steps, is_upgraded
        inbox, worker = work.register(self, world, is_upgraded=is_upgraded)
        self._relay = SteppedRelay(SENDER, world.settings, world.database)
        handlers = SteppedHandlers(RECEIVER, inbox, world.settings, world.database, places=8)
        self.executors = {"inbox": handlers, "jobs": SteppedJobs(worker, world.url, world.database)}
        for executor in self.executors.values():
            executor.replica = self
        self._consumer = Consumer(RECEIVER, world.settings, handlers)
        self._connections, self._tasks = [], []

    def tasks(self):
        calls = (task for executor in self.executors.values() for task in executor._tasks)
        # One that has raised stays listed, so that its error is seen.
        return [task for task in (*self._tasks, *calls) if not task.done() or task.exception()]

    def unacknowledged(self):
        return [delivery.message for each in self._connections for delivery in each.unacknowledged]

    async def start(self):
        for executor in self.executors.values():
            await executor.types.report()
        return self

    async def read_types(self):
        for executor in self.executors.values():
            await executor.types.read()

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
        await self.executors[kind].keep_up()
        await self.executors[kind].claim_due()

    async def die(self):
        """It records nothing, and the broker takes back what it has not acknowledged."""
        for task in (tasks := self.tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.world.queue += self.unacknowledged()
        for executor in self.executors.values():
            for database in executor.call_databases:
                await database.close()
