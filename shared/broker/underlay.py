"""The one place that goes beneath aio-pika, to aiormq (its "underlay") and the socket. Each part says why."""

import asyncio
import struct
from collections.abc import Callable
from io import BytesIO
from typing import Any, cast

import aio_pika
import aiormq
import pamqp.frame
from aio_pika.abc import AbstractIncomingMessage, UnderlayConnection
from aio_pika.tools import OneShotCallback
from aiormq.abc import DeliveredMessage
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from pamqp.commands import Basic, Connection
from pamqp.constants import FRAME_BODY, FRAME_HEADER, FRAME_HEARTBEAT, FRAME_METHOD
from pamqp.header import ContentHeader
from yarl import URL

from ..events.envelope import CONTENT_TYPE

# A node that does not take the connection in this time is passed over for the next.
DIAL_SECONDS = 3
# aiormq passes on ten frames at a time, so in a process that is busy with HTTP a relay or a consumer would fall ever
# further behind. All of a relay's batches may leave at once.
OUTGOING_MESSAGES = 3000
# Fifty deliveries are decoded at a time, and then other work, such as the database's answer, gets the event loop.
INCOMING_FRAMES = 150

_FRAME_START = struct.Struct(">BHI")
_UNDECODABLE = "orderflow.undecodable"
# The properties of a relay's message, up to its id.
_USUAL_PROPERTIES = Basic.Properties(content_type=CONTENT_TYPE, delivery_mode=2, message_id="?").marshal()[:-2]


class Socket(asyncio.StreamReader, TransportFactory):
    """Dials the broker, and hands its frames to aiormq, which reads by `readexactly` alone.

    - It can be aborted. A polite close hangs on a blocked or silent broker.
    - It reads only while `reading` is set. The broker's prefetch counts messages, however large they are.
    - It notices that the broker has blocked the connection, for which aio-pika has no callback.
    - It marks a message that cannot be decoded. Such a message would kill the connection at each delivery, or
      never reach the consumer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reading = asyncio.Event()
        self.reading.set()
        self.blocked: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._writer: asyncio.StreamWriter | None = None
        self._frame = BytesIO()
        self._route_was_undecodable = False

    async def create(self, url: URL, **options: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        dialler = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        async with asyncio.timeout(DIAL_SECONDS):
            self._reader, self._writer = await dialler.create(url, **options)
        return self, self._writer

    def abort(self) -> None:
        if self._writer:
            self._writer.transport.abort()
        # The client has to read the end of the stream before it fails the calls that are waiting.
        self.reading.set()

    async def readexactly(self, n: int) -> bytes:
        if part := self._frame.read(n):
            return part
        start = await self._reader.readexactly(_FRAME_START.size)
        kind, channel, size = _FRAME_START.unpack(start)
        if kind not in (FRAME_METHOD, FRAME_HEADER, FRAME_BODY, FRAME_HEARTBEAT):
            raise aiormq.InvalidFrameError("the other end does not speak AMQP 0-9-1")
        await self.reading.wait()
        frame = start + await self._reader.readexactly(size + 1)
        if kind == FRAME_METHOD:
            frame = self._decodable_method(frame, channel)
        elif kind == FRAME_HEADER:
            frame = self._decodable_header(frame, channel)
        self._frame = BytesIO(frame)
        return self._frame.read(n)

    def _decodable_method(self, frame: bytes, channel: int) -> bytes:
        """Drops the exchange and routing key of a consumed or fetched message if they are not text."""
        method, fields = int.from_bytes(frame[7:11]), frame[11:-1]
        if method == Basic.Deliver.index:
            # The consumer's name, with its length in front, is followed by the delivery tag and the route.
            tag = 1 + fields[0]
            if not fields[tag + 8 :].isascii() and not _decodes(frame):
                self._route_was_undecodable = True
                consumer, delivery_tag = fields[1:tag].decode(), int.from_bytes(fields[tag : tag + 8])
                return pamqp.frame.marshal(Basic.Deliver(consumer, delivery_tag, False, "", ""), channel)
        elif method == Basic.GetOk.index and not _decodes(frame):
            self._route_was_undecodable = True
            return pamqp.frame.marshal(Basic.GetOk(int.from_bytes(fields[:8]), False, "", "", 0), channel)
        elif method == Connection.Blocked.index and not self.blocked.done():
            self.blocked.set_result(None)
        return frame

    def _decodable_header(self, frame: bytes, channel: int) -> bytes:
        """Puts the mark in place of the properties if they, or the route before them, cannot be decoded."""
        body_size, properties = int.from_bytes(frame[11:19]), frame[19:-1]
        # The usual properties are sure to decode, which saves decoding them twice.
        is_usual = properties.startswith(_USUAL_PROPERTIES) and properties[len(_USUAL_PROPERTIES) :].isascii()
        if not self._route_was_undecodable and (is_usual or _decodes(frame)):
            return frame
        self._route_was_undecodable = False
        return pamqp.frame.marshal(ContentHeader(0, body_size, Basic.Properties(message_type=_UNDECODABLE)), channel)


def _decodes(frame: bytes) -> bool:
    try:
        decoded = pamqp.frame.unmarshal(frame)[2]
        if isinstance(decoded, ContentHeader):
            # aio-pika refuses some values that aiormq accepts, such as an unknown delivery mode.
            aio_pika.IncomingMessage(DeliveredMessage(Basic.Deliver(), decoded, b"", None))  # type: ignore[arg-type]
    except Exception:
        return False
    return True


def is_undecodable(message: AbstractIncomingMessage) -> bool:
    return message.type == _UNDECODABLE


class _BufferedConnection(aiormq.Connection):
    FRAME_BUFFER_SIZE = OUTGOING_MESSAGES

    async def channel(self, *arguments: Any, **options: Any) -> aiormq.abc.AbstractChannel:
        options["frame_buffer_size"] = INCOMING_FRAMES
        return await super().channel(*arguments, **options)


async def connect(client: aio_pika.Connection, socket: Socket) -> str:
    """As `client.connect()`, but over `socket` and with the larger buffers. Returns the broker's version."""
    connection = _BufferedConnection(client.url, transport_factory=socket, **client.kwargs)
    await connection.connect()
    # Closing the client waits for this callback.
    on_closed = OneShotCallback(client.close_callbacks)
    connection.closing.add_done_callback(on_closed)
    client.transport = UnderlayConnection(connection, on_closed)
    return str(connection.server_properties.get("version"))


class Channel(aio_pika.Channel):
    async def publish_pipelined(self, body: bytes, properties: Basic.Properties, exchange: str, key: str) -> None:
        """As `Exchange.publish`, which makes each message wait until the one before it is written to the socket."""
        underlay = cast(aiormq.Channel, await self.get_underlay_channel())
        await underlay.basic_publish(
            body, exchange=exchange, routing_key=key, properties=properties, mandatory=True, wait=False
        )

    async def bind_pipelined(self, queue: str, exchange: str, key: str) -> None:
        """As `Queue.bind`, which waits a round trip for the broker's answer."""
        await (await self.get_underlay_channel()).queue_bind(queue, exchange, key, nowait=True)

    async def watch(self, on_closed: Callable[[asyncio.Future[Any]], None], on_cancelled: Callable[[], None]) -> None:
        """aio-pika does not report a cancelled consumer, and reports why a channel closed only after a delay."""
        underlay = await self.get_underlay_channel()
        underlay.closing.add_done_callback(on_closed)
        underlay.on_consumer_cancel_callbacks.add(lambda _: on_cancelled())
