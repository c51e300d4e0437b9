"""Connections to the broker."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from typing import Any

import aio_pika
from aio_pika.abc import AbstractIncomingMessage
from aio_pika.exceptions import ChannelClosed
from yarl import URL

from ..telemetry.errors import describe
from . import underlay

# Missed heartbeats show a dead socket before ANSWER_SECONDS blames the broker.
HEARTBEAT_SECONDS = 4
# A broker under a memory alarm keeps its heartbeat and answers nothing.
ANSWER_SECONDS = 15
# A polite close hangs on a blocked broker.
CLOSE_SECONDS = 1
# In older versions a delivery limit of -1 means 0, so that one crash would dead-letter good messages.
LEAST_RABBITMQ = 4


class BrokerError(Exception):
    pass


class BrokerConnection:
    """An aio-pika connection with one channel, on which no wait is endless. After any error it is thrown away."""

    channel: underlay.Channel

    def __init__(self, url: URL, name: str) -> None:
        options = {"heartbeat": str(HEARTBEAT_SECONDS), "name": name, **url.query}
        self._client = aio_pika.Connection(url.with_query(options))
        self._socket = underlay.Socket()
        # While this is clear the socket is not read, so the broker keeps what it would send.
        self.reading = self._socket.reading
        # Resolves to the reason once the connection is unusable.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def open(self) -> None:
        with self.deadline():
            version = await underlay.connect(self._client, self._socket)
        if (major := version.partition(".")[0]).isdecimal() and int(major) < LEAST_RABBITMQ:
            raise BrokerError(f"RabbitMQ {version} is too old: {LEAST_RABBITMQ}.0 or later is needed")
        with self.deadline():
            self.channel = await underlay.Channel(self._client, on_return_raises=True)
            await self.channel.watch(self._on_closed, lambda: self.abort("the broker cancelled the consumer"))

    async def consume(self, queue: str, prefetch: int, on_delivery: Callable[[AbstractIncomingMessage], None]) -> None:
        """Calls `on_delivery` for each message, in order. A connection consumes one queue at most.

        An ack with `multiple` covers every earlier delivery, seen or not. So if one is missed, or `on_delivery`
        raises, the connection is aborted, and the broker takes back all that was not acknowledged.
        """
        tags = count(1)

        async def deliver(message: AbstractIncomingMessage) -> None:
            try:
                self.check()
                if message.delivery_tag != (expected := next(tags)):
                    raise BrokerError(f"delivery {expected} from {queue} did not reach the consumer")
                on_delivery(message)
            except Exception as error:
                self.abort(describe(error))

        with self.deadline():
            await self.channel.set_qos(prefetch_count=prefetch)
            await (await self.channel.get_queue(queue, ensure=False)).consume(deliver)

    async def try_to_bind(self, queue: str, exchange: str, routing_key: str) -> str | None:
        """Returns the broker's refusal, if any. That closes the channel, so each try has its own."""
        with self.deadline():
            try:
                async with self._client.channel(publisher_confirms=False) as channel:
                    await (await channel.get_queue(queue, ensure=False)).bind(exchange, routing_key)
            except ChannelClosed as refusal:
                return describe(refusal)
        return None

    async def is_blocked(self) -> bool:
        """Whether a memory or disk alarm stops publishers. If so, the connection is of no further use."""
        blocked = self._socket.blocked
        blocked.add_done_callback(lambda _: self.abort("the broker is blocked"))
        # On a connection that is blocked already, aio-pika would wait for ever to open a channel.
        if not blocked.done():
            with suppress(BrokerError), self.deadline():
                # The broker tells only those who publish. What is rolled back reaches no queue and no statistic.
                channel = await self._client.channel(publisher_confirms=False)
                transaction = channel.transaction()
                await transaction.select()
                await channel.default_exchange.publish(aio_pika.Message(b"?"), "", mandatory=False)
                await transaction.rollback()
        if not blocked.done():
            self.check()
        return blocked.done()

    def _on_closed(self, closing: asyncio.Future[Any]) -> None:
        error = None if closing.cancelled() else closing.exception()
        self.abort(describe(error) if isinstance(error, Exception) else "the broker connection was closed")

    def abort(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)
        self._socket.abort()

    def check(self) -> None:
        if self.lost.done():
            raise BrokerError(self.lost.result())

    @contextmanager
    def deadline(self, seconds: float = ANSWER_SECONDS) -> Iterator[None]:
        """Every wait on the broker goes in here. However it fails, the caller sees a BrokerError."""
        self.check()
        timer = asyncio.get_running_loop().call_later(
            seconds, self.abort, f"the broker did not answer in {seconds:g} s; it is blocked or unreachable"
        )
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            # aiormq raises CancelledError into tasks that nobody cancelled.
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            self.abort(describe(error))
            raise BrokerError(self.lost.result()) from None
        finally:
            timer.cancel()

    async def close(self) -> None:
        self.reading.set()
        closing = asyncio.gather(self._client.close(), return_exceptions=True)
        try:
            await asyncio.wait([closing], timeout=CLOSE_SECONDS)
        finally:
            self.abort("the broker connection was closed")


@asynccontextmanager
async def connect(urls: Sequence[URL], name: str) -> AsyncIterator[BrokerConnection]:
    """Connects to whichever node answers, trying them in random order to spread the load."""
    errors = set()
    for url in random.sample(urls, len(urls)):
        broker = BrokerConnection(url, name)
        try:
            try:
                await broker.open()
            except BrokerError as error:
                errors.add(f"{url.host}: {error}")
                continue
            yield broker
            return
        finally:
            await broker.close()
    raise BrokerError("; ".join(sorted(errors)) or "no broker_url is set")
