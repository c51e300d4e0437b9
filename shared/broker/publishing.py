"""Pipelined publishing with confirms."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from aio_pika import DeliveryMode, Message
from aio_pika.exceptions import DeliveryError, PublishError
from pamqp.commands import Basic

from ..events.envelope import CONTENT_TYPE
from .connection import BrokerConnection, BrokerError

NO_QUEUE = "no queue took it"


class Outgoing(NamedTuple):
    message_id: str
    routing_key: str
    body: bytes
    # Whether some queue must take it. The broker is asked to return it either way, so that the log can say so.
    mandatory: bool
    # If any are named, the message goes straight to these queues and passes no exchange.
    queues: Sequence[str] = ()


class PersistentMessage(Message):
    @property
    def properties(self) -> Basic.Properties:
        """Leaves out the empty headers and the priority of 0 that aio-pika adds, which slow every consumer down."""
        properties = super().properties
        properties.delivery_mode = DeliveryMode.PERSISTENT
        properties.headers, properties.priority = self.headers or None, self.priority or None
        return properties


def event_message(body: bytes, message_id: str | None) -> PersistentMessage:
    return PersistentMessage(body, content_type=CONTENT_TYPE, message_id=message_id)


async def publish(broker: BrokerConnection, exchange: str, messages: Sequence[Outgoing]) -> dict[str, str]:
    """Sends persistent messages. Returns the reason, by id, for each that the broker did not confirm and route.

    An id must not be in flight twice on one connection, because a returned message is matched by its id.
    """
    unconfirmed = {message.message_id: "" for message in messages}

    async def send(outgoing: Outgoing) -> None:
        # Not through a `Message`, which would take a tenth of the relay's time to hold these three.
        properties = Basic.Properties(
            CONTENT_TYPE, delivery_mode=DeliveryMode.PERSISTENT, message_id=outgoing.message_id
        )
        route = ("", outgoing.queues[0]) if outgoing.queues else (exchange, outgoing.routing_key)
        if outgoing.queues[1:]:
            properties.headers = {"BCC": list(outgoing.queues[1:])}
        try:
            await broker.channel.publish_pipelined(outgoing.body, properties, *route)
            del unconfirmed[outgoing.message_id]
        except PublishError:
            unconfirmed[outgoing.message_id] = NO_QUEUE
        except DeliveryError:
            unconfirmed[outgoing.message_id] = "the broker refused it (nack)"

    with suppress(BrokerError), broker.deadline():
        sending = asyncio.gather(*map(send, messages))
        broker.lost.add_done_callback(sending.cancel)
        try:
            await sending
        finally:
            broker.lost.remove_done_callback(sending.cancel)
    return {message_id: error or broker.lost.result() for message_id, error in unconfirmed.items()}
