"""Looking at, sending back and dropping what a consumer could not store.

A letter is never nacked: that counts as a failed delivery, and a policy's `delivery-limit` would soon delete it.
It is copied, to the back of its queue or to the service's, and acknowledged once the broker has confirmed the copy.
"""

from collections.abc import AsyncIterator, Container
from typing import cast

from aio_pika import IncomingMessage
from aio_pika.exceptions import DeliveryError

from ..events import arriving
from ..ids import new_id
from ..refusals import Unavailable
from ..topology import Service
from . import queues, underlay
from .connection import BrokerConnection, BrokerError
from .publishing import PersistentMessage, event_message

# CC and BCC would send the copy to other queues as well. The others are the broker's own counts.
_DROPPED_HEADERS = ("CC", "BCC", "x-delivery-count", "x-acquired-count")
_KEPT_PROPERTIES = ("app_id", "content_encoding", "content_type", "correlation_id", "message_id", "timestamp", "type")
# The header of a letter that an operator has been shown. No other can be dropped.
_SHOWN = "x-shown"


async def take(broker: BrokerConnection, service: Service, limit: int | None = None) -> AsyncIterator[IncomingMessage]:
    """Yields the first dead letters, one at a time. The caller copies each before it asks for the next."""
    waiting = await queues.depth(broker, service.dead_letter_queue)
    if waiting and await broker.is_blocked():
        raise Unavailable("broker-blocked", "The broker is blocked by a memory or disk alarm.")
    queue = await broker.channel.get_queue(service.dead_letter_queue, ensure=False)
    for _ in range(waiting if limit is None else min(waiting, limit)):
        with broker.deadline():
            letter = cast(IncomingMessage | None, await queue.get(fail=False, timeout=None))
        if letter is None:
            return
        letter.headers.setdefault(arriving.AS_SENT, [*_first_route(letter), letter.message_id or ""])
        letter.message_id = letter.message_id or str(new_id())
        yield letter


def _first_route(letter: IncomingMessage) -> tuple[str, str]:
    """The exchange and routing key by which it reached the service's queue."""
    match letter.headers:
        case {"x-death": [{"exchange": str(exchange), "routing-keys": [str(routing_key), *_]}, *_]}:
            return exchange, routing_key
    return "", ""


async def rotate(
    broker: BrokerConnection, service: Service, limit: int, shown: Container[int]
) -> AsyncIterator[IncomingMessage]:
    """Yields the first dead letters, and puts each at the back. After all of them, the queue is as it was.

    Those at the places `shown`, counted from 0, are marked as shown.
    """
    place = 0
    async for letter in take(broker, service, limit):
        await _put_at_back(broker, service, letter, is_shown=place in shown)
        place += 1
        yield letter


async def discard_shown(broker: BrokerConnection, service: Service, message_ids: Container[str | None] | None) -> int:
    count = 0
    async for letter in take(broker, service):
        if letter.headers.get(_SHOWN) and (message_ids is None or letter.message_id in message_ids):
            with broker.deadline():
                await letter.ack()
            count += 1
        else:
            await _put_at_back(broker, service, letter, is_shown=False)
    # An acknowledgement gets no answer. This does, and only after the broker has read what came before it.
    await queues.depth(broker, service.dead_letter_queue)
    return count


async def _put_at_back(broker: BrokerConnection, service: Service, letter: IncomingMessage, *, is_shown: bool) -> None:
    copy = _copy(letter)
    if is_shown:
        copy.headers[_SHOWN] = True
    if not await _move(broker, letter, service.dead_letter_queue, copy):
        # The queue is at its length limit. The consumer will reject the letter again, and the broker then holds
        # it until there is room.
        await _send_back(broker, service, letter)


async def requeue(broker: BrokerConnection, service: Service) -> int:
    count = 0
    async for letter in take(broker, service):
        await _send_back(broker, service, letter)
        count += 1
    return count


async def _send_back(broker: BrokerConnection, service: Service, letter: IncomingMessage) -> None:
    """Sends it straight to the service's queue, so that no other subscriber gets it twice."""
    copy = event_message(letter.body, letter.message_id) if underlay.is_undecodable(letter) else _copy(letter)
    copy.headers.pop(_SHOWN, None)
    if not await _move(broker, letter, service.queue, copy):
        raise BrokerError(f"{service.queue} refused a dead letter")


async def _move(broker: BrokerConnection, letter: IncomingMessage, queue: str, copy: PersistentMessage) -> bool:
    with broker.deadline():
        try:
            await broker.channel.default_exchange.publish(copy, queue, mandatory=True)
        except DeliveryError:
            return False
        await letter.ack()
    return True


def _copy(letter: IncomingMessage) -> PersistentMessage:
    """Keeps the properties that say what it is and who sent it, and none that the broker would act on."""
    copy = PersistentMessage(
        letter.body,
        headers={name: value for name, value in letter.headers.items() if name not in _DROPPED_HEADERS},
        **{name: getattr(letter, name) for name in _KEPT_PROPERTIES},
    )
    try:
        copy.properties.marshal()
    except Exception:
        # The client can read some header values that it cannot write.
        return event_message(letter.body, letter.message_id)
    return copy
