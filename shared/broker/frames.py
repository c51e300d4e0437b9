"""The two places where the project works beneath aio-pika's interface, on AMQP frames.

Reading: one message with an undecodable property would kill the connection, again at each redelivery.
And the client reads ahead without limit, however large the messages are.
Writing: the client spends more time on each message than the broker does, so a batch is encoded in one go.
"""

import asyncio
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import aiormq
import aiormq.connection
import pamqp.frame
from aiormq.abc import ChannelFrame, DeliveredMessage
from aiormq.connection import ReceivedFrame
from pamqp.commands import Basic
from pamqp.header import ContentHeader

from shared.events import CONTENT_TYPE

_METHOD, _HEADER, _BODY, _HEARTBEAT = 1, 2, 3, 8
_FRAME_START = struct.Struct(">BHI")
_BASIC_PUBLISH, _BASIC_DELIVER, _BASIC_GET_OK = (struct.pack(">HH", 60, method) for method in (40, 60, 71))
# Class, weight, body size, and flags for the content type, delivery mode and message id.
_CONTENT_HEADER = struct.Struct(">HHQH")
_PROPERTY_FLAGS = 0x8000 | 0x1000 | 0x0080

# Frames are taken from a stream only while its event is set.
READ_GATES: WeakKeyDictionary[asyncio.StreamReader, asyncio.Event] = WeakKeyDictionary()


class _UndecodableHeader(ContentHeader):
    pass


def is_undecodable(message: DeliveredMessage) -> bool:
    return isinstance(message.header, _UndecodableHeader)


class _TolerantReceiver(aiormq.connection.FrameReceiver):
    _method_was_undecodable = False

    def __init__(self, reader: asyncio.StreamReader) -> None:
        super().__init__(reader)
        self._gate = READ_GATES.get(reader)

    async def get_frame(self) -> ReceivedFrame:
        if self._gate and not self._gate.is_set():
            await self._gate.wait()
        try:
            start = await self.reader.readexactly(_FRAME_START.size)
            kind, channel, size = _FRAME_START.unpack(start)
            if kind not in (_METHOD, _HEADER, _BODY, _HEARTBEAT):
                raise aiormq.InvalidFrameError("the other end does not speak AMQP 0-9-1")
            rest = await self.reader.readexactly(size + 1)
        except (asyncio.IncompleteReadError, OSError) as error:
            raise aiormq.AMQPConnectionError("the connection to the broker was lost") from error
        try:
            if kind != _HEADER or not self._method_was_undecodable:
                return pamqp.frame.unmarshal(start + rest)
        except Exception:
            if kind == _METHOD and rest.startswith((_BASIC_DELIVER, _BASIC_GET_OK)):
                self._method_was_undecodable = True
                return size, channel, _without_routing_key(rest)
            if kind != _HEADER:
                raise
        self._method_was_undecodable = False
        return size, channel, _UndecodableHeader(body_size=_CONTENT_HEADER.unpack_from(rest)[2])


def _without_routing_key(method: bytes) -> Basic.Deliver | Basic.GetOk:
    if method.startswith(_BASIC_GET_OK):
        return Basic.GetOk(delivery_tag=int.from_bytes(method[4:12]))
    tag_end = 5 + method[4]
    return Basic.Deliver(method[5:tag_end].decode(), int.from_bytes(method[tag_end : tag_end + 8]))


def tolerate_undecodable_messages() -> None:
    """Affects the whole process: aiormq has no hook for a single connection."""
    setattr(aiormq.connection, "FrameReceiver", _TolerantReceiver)  # noqa: B010


class Outgoing(NamedTuple):
    message_id: str
    routing_key: str
    body: bytes
    mandatory: bool


def _short_string(text: str) -> bytes:
    encoded = text.encode()
    return bytes([len(encoded)]) + encoded


def send(channel: aiormq.Channel, exchange: str, messages: Sequence[Outgoing]) -> list[asyncio.Future[Any]]:
    """Publishes persistent messages in one write, and returns a future for each confirm.

    A future fails if its message is nacked or returned. None is resolved once the channel has closed.
    """
    publish = _BASIC_PUBLISH + b"\0\0" + _short_string(exchange)
    persistent_event = _short_string(CONTENT_TYPE) + b"\2"
    chunk = channel.max_content_size
    parts: list[bytes] = []
    confirms = []

    def add_frame(kind: int, payload: bytes) -> None:
        parts.extend((_FRAME_START.pack(kind, channel.number, len(payload)), payload, b"\xce"))

    for message_id, routing_key, body, mandatory in messages:
        add_frame(_METHOD, publish + _short_string(routing_key) + bytes([mandatory]))
        header = _CONTENT_HEADER.pack(60, 0, len(body), _PROPERTY_FLAGS)
        add_frame(_HEADER, header + persistent_event + _short_string(message_id))
        for offset in range(0, len(body), chunk):
            add_frame(_BODY, body[offset : offset + chunk])

    for message in messages:
        channel.delivery_tag += 1
        confirms.append(channel.loop.create_future())
        channel.confirmations[channel.delivery_tag] = confirms[-1]
        channel.message_id_delivery_tag[message.message_id] = channel.delivery_tag
    channel.write_queue.put_nowait(ChannelFrame(payload=b"".join(parts), should_close=False))
    return confirms
