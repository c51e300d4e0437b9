"""Messages on their way out and in, and the filter through which the client reads the broker's frames."""

import asyncio
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, NamedTuple

import pamqp.frame
from aiormq import InvalidFrameError
from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic, Connection
from pamqp.constants import FRAME_BODY, FRAME_HEADER, FRAME_HEARTBEAT, FRAME_METHOD
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

# Then other work has its turn. So a batch goes on as soon as the database answers, and the next is read in its waits.
DELIVERIES_AT_ONCE = 20
_READ_BYTES = 16 * 1024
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
    """Stands between one socket and aiormq, and passes on only frames that aiormq can decode, while `reading` is set.

    Otherwise a message with an undecodable property would kill the connection, again at each redelivery, and the
    client would read ahead however large the messages are. Deliveries go straight to `on_delivery`, if it is set:
    by way of aiormq they take a quarter of a consumer's time. It relies on aiormq reading by `readexactly` alone.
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
            if self._delivered >= DELIVERIES_AT_ONCE:
                self._delivered = 0
                await asyncio.sleep(0)
            if not (arrived := await self._socket.read(_READ_BYTES)):
                raise asyncio.IncompleteReadError(self._unfiltered, n)
            await self._reading.wait()
            frames = b"".join(self._whole_frames(self._unfiltered + arrived))
            # A broker that delivers sends no heartbeats, and aiormq must not take it for silent.
            self._filtered = BytesIO(frames or (Heartbeat.value if self.on_delivery else b""))
        return part

    def _whole_frames(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while (start := at + _FRAME_START.size) <= len(data):
            kind, channel, size = _FRAME_START.unpack_from(data, at)
            if kind not in (FRAME_METHOD, FRAME_HEADER, FRAME_BODY, FRAME_HEARTBEAT):
                raise InvalidFrameError("the other end does not speak AMQP 0-9-1")
            if start + size >= len(data):
                break
            frame, payload, at = data[at : start + size + 1], data[start : start + size], start + size + 1
            if kind == FRAME_METHOD:
                yield self._method(frame, payload, channel)
            elif self._delivery and kind != FRAME_HEARTBEAT:
                self._add_to(self._delivery, kind, frame, payload)
            elif kind == FRAME_HEADER and (header := self._header(frame, payload)).properties is _UNDECODABLE:
                yield pamqp.frame.marshal(header, channel)
            else:
                yield frame
        self._unfiltered = data[at:]

    def _method(self, frame: bytes, payload: bytes, channel: int) -> bytes:
        """What aiormq gets in its place."""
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

    def _header(self, frame: bytes, payload: bytes) -> ContentHeader:
        body_size, flags = _BODY_SIZE_AND_FLAGS.unpack_from(payload)
        plain = not flags & _STRUCTURED and payload[_BODY_SIZE_AND_FLAGS.size :].isascii()
        header = None if self._route_was_undecodable else _PLAIN if plain else _decoded(frame)
        self._route_was_undecodable = False
        return header or ContentHeader(body_size=body_size, properties=_UNDECODABLE)

    def _add_to(self, delivery: Delivery, kind: int, frame: bytes, payload: bytes) -> None:
        if kind == FRAME_HEADER:
            delivery.size, delivery.header = _BODY_SIZE_AND_FLAGS.unpack_from(payload)[0], self._header(frame, payload)
        else:
            delivery.body += payload
        if len(delivery.body) >= delivery.size and self.on_delivery:
            self._delivery, self._delivered = None, self._delivered + 1
            self.on_delivery(delivery)


def _decoded(frame: bytes) -> Any:
    try:
        return pamqp.frame.unmarshal(frame)[2]
    except Exception:
        return None
