"""Messages on their way out and in, and the filter through which the client reads the broker's frames."""

import asyncio
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, NamedTuple

import pamqp.frame
from aiormq import InvalidFrameError
from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic, Connection
from pamqp.constants import FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_HEARTBEAT, FRAME_METHOD
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

# Reading gives way to other work once it has handed on this many. So a batch goes on as soon as the database has
# answered, and the next one is read during its waits.
DELIVERIES_BETWEEN_PAUSES = 20
_READ_BYTES = 16 * 1024
_KINDS = (FRAME_METHOD, FRAME_HEADER, FRAME_BODY, FRAME_HEARTBEAT)
_FRAME_START = struct.Struct(">BHI")
_BODY_SIZE_AND_FLAGS = struct.Struct(">4xQH")
# All other properties are short strings or single bytes.
_STRUCTURED = Basic.Properties.flags["headers"] | Basic.Properties.flags["timestamp"]
_UNDECODABLE = Basic.Properties(message_type="orderflow.undecodable")
_PLAIN = ContentHeader()


class Outgoing(NamedTuple):
    message_id: str
    routing_key: str
    body: bytes
    mandatory: bool
    # If there are any, it goes straight to these and passes no exchange.
    queues: Sequence[str] = ()


@dataclass(slots=True)
class Delivery:
    tag: int
    body: bytearray
    size: int = 0
    # Left empty unless there are headers, which are all that a consumer wants of it.
    header: ContentHeader = _PLAIN


def is_undecodable(message: DeliveredMessage | Delivery) -> bool:
    return message.header.properties.message_type == _UNDECODABLE.message_type


class FrameFilter(asyncio.StreamReader):
    """Stands between one socket and aiormq, which it relies on to read by `readexactly` alone. It has three tasks.

    - It marks a consumed or fetched message that cannot be decoded, which would kill the connection at each delivery.
    - It reads only while `reading` is set. aiormq would read ahead however large the messages are.
    - It hands deliveries straight to `on_delivery`. By way of aiormq they take a quarter of a consumer's time.
    """

    def __init__(self, socket: asyncio.StreamReader, reading: asyncio.Event) -> None:
        super().__init__()
        self.blocked: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.on_delivery: Callable[[Delivery], None] | None = None
        self._socket, self._reading = socket, reading
        self._unfiltered, self._filtered = b"", BytesIO()
        self._delivery: Delivery | None = None
        self._delivered = 0
        self._route_was_undecodable = False

    async def readexactly(self, n: int) -> bytes:
        while not (part := self._filtered.read(n)):
            if self._delivered >= DELIVERIES_BETWEEN_PAUSES:
                self._delivered = 0
                await asyncio.sleep(0)
            if not (arrived := await self._socket.read(_READ_BYTES)):
                raise asyncio.IncompleteReadError(self._unfiltered, n)
            await self._reading.wait()
            whole, self._unfiltered = _split(self._unfiltered + arrived)
            frames = b"".join([self._filter(*each) for each in whole])
            # A broker that delivers sends no heartbeats, and aiormq must not take it for silent.
            self._filtered = BytesIO(frames or (Heartbeat.value if self.on_delivery else b""))
        return part

    def _filter(self, kind: int, channel: int, frame: bytes) -> bytes:
        """What aiormq gets in the frame's place."""
        payload = frame[_FRAME_START.size : -1]
        if kind == FRAME_METHOD:
            return self._method(channel, frame, payload)
        if kind == FRAME_HEADER:
            size, header = self._header(frame, payload)
            if not self._delivery:
                return pamqp.frame.marshal(header, channel) if header.properties is _UNDECODABLE else frame
            self._delivery.size, self._delivery.header = size, header
        elif kind == FRAME_BODY and self._delivery:
            self._delivery.body += payload
        else:
            return frame
        if len(self._delivery.body) >= self._delivery.size and self.on_delivery:
            self.on_delivery(self._delivery)
            self._delivery, self._delivered = None, self._delivered + 1
        return b""

    def _method(self, channel: int, frame: bytes, payload: bytes) -> bytes:
        method = int.from_bytes(payload[:4])
        if method == Basic.Deliver.index and self.on_delivery:
            tag = 5 + payload[4]
            self._route_was_undecodable = not payload[tag + 8 :].isascii() and _decoded(frame) is None
            self._delivery = Delivery(int.from_bytes(payload[tag : tag + 8]), bytearray())
            return b""
        if method == Basic.GetOk.index and _decoded(frame) is None:
            self._route_was_undecodable = True
            return pamqp.frame.marshal(Basic.GetOk(int.from_bytes(payload[4:12]), False, "", "", 0), channel)
        if method == Connection.Blocked.index and not self.blocked.done():
            self.blocked.set_result(None)
        return frame

    def _header(self, frame: bytes, payload: bytes) -> tuple[int, ContentHeader]:
        size, flags = _BODY_SIZE_AND_FLAGS.unpack_from(payload)
        # The usual one is plain ASCII, and so is sure to decode.
        is_plain = not flags & _STRUCTURED and payload[_BODY_SIZE_AND_FLAGS.size :].isascii()
        header = _PLAIN if is_plain else _decoded(frame)
        if header is None or self._route_was_undecodable:
            header, self._route_was_undecodable = ContentHeader(body_size=size, properties=_UNDECODABLE), False
        return size, header


def _split(data: bytes) -> tuple[list[tuple[int, int, bytes]], bytes]:
    """Each whole frame with its kind and channel, and the bytes that are left."""
    frames, at = [], 0
    while at + _FRAME_START.size <= len(data):
        kind, channel, size = _FRAME_START.unpack_from(data, at)
        last = at + _FRAME_START.size + size
        if kind not in _KINDS or (last < len(data) and data[last] != FRAME_END):
            raise InvalidFrameError("the other end does not speak AMQP 0-9-1")
        if last >= len(data):
            break
        frames.append((kind, channel, data[at : last + 1]))
        at = last + 1
    return frames, data[at:]


def _decoded(frame: bytes) -> Any:
    try:
        return pamqp.frame.unmarshal(frame)[2]
    except Exception:
        return None
