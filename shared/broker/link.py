"""One connection with one channel. It is never repaired: after any error it is thrown away."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

import aio_pika
import aiormq
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from yarl import URL

from shared.broker import frames
from shared.errors import describe

DIAL_SECONDS = 3
ANSWER_SECONDS = 15
CLOSE_SECONDS = 1
HEARTBEAT_SECONDS = 4
# The client passes on this many frames in one turn of the event loop. With its default of ten, a consumer
# falls ever further behind in a process that is busy with HTTP.
FRAME_BUFFER = 3000

# They log each failure with a traceback. Here it becomes a BrokerError, which the caller reports.
for _library in ("aiormq", "aio_pika"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class BrokerError(Exception):
    pass


class Link(TransportFactory):
    """Keeps hold of the socket, because a polite close hangs on a blocked or silent broker."""

    channel: aiormq.Channel

    def __init__(self, url: URL, name: str) -> None:
        frames.tolerate_undecodable_messages()
        self._connection = aio_pika.Connection(
            url.with_query({"heartbeat": HEARTBEAT_SECONDS, "name": name, **url.query})
        )
        self._connection.kwargs["transport_factory"] = self
        self._writer: asyncio.StreamWriter | None = None
        # While this is clear the socket is not read, so the broker keeps what it would send.
        self.reading = asyncio.Event()
        self.reading.set()
        # Resolves to the reason once the link is unusable.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def create(self, url: URL, **options: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        dialler = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        async with asyncio.timeout(DIAL_SECONDS):
            reader, self._writer = await dialler.create(url, **options)
        frames.READ_GATES[reader] = self.reading
        return reader, self._writer

    async def open(self) -> None:
        with self.deadline():
            await self._connection.connect()
        with self.deadline():
            assert self._connection.transport
            connection = self._connection.transport.connection
            channel = await connection.channel(on_return_raises=True, frame_buffer_size=FRAME_BUFFER)
            self.channel = cast(aiormq.Channel, channel)
        self.channel.closing.add_done_callback(self._on_closed)

    def _on_closed(self, closing: asyncio.Future[Any]) -> None:
        error = None if closing.cancelled() else closing.exception()
        self.abort(describe(error) if isinstance(error, Exception) else "the broker connection was closed")

    def abort(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)
        if self._writer:
            self._writer.transport.abort()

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
        closing = asyncio.gather(self._connection.close(), return_exceptions=True)
        try:
            await asyncio.wait([closing], timeout=CLOSE_SECONDS)
        finally:
            self.abort("the broker connection was closed")


@asynccontextmanager
async def connect(urls: Sequence[URL], name: str) -> AsyncIterator[Link]:
    """Opens a link to whichever node answers, trying them in random order to spread the load."""
    errors = set()
    for url in random.sample(urls, len(urls)):
        link = Link(url, name)
        try:
            try:
                await link.open()
            except BrokerError as error:
                errors.add(f"{url.host}: {error}")
                continue
            yield link
            return
        finally:
            await link.close()
    raise BrokerError("; ".join(sorted(errors)))
