"""Pipelined publishing with confirms."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiormq

from shared.broker import frames
from shared.broker.frames import Outgoing
from shared.broker.link import BrokerError, Link


async def publish(link: Link, exchange: str, messages: Sequence[Outgoing]) -> dict[str, str]:
    """Returns why each message that the broker did not confirm and route failed, by message id.

    An id must not be in flight twice on one link, because returns are matched by it.
    """
    confirms: list[asyncio.Future[Any]] = []
    try:
        with link.deadline():
            confirms = frames.send(link.channel, exchange, messages)
            # Confirms come mostly in order, so waiting for the last one first wakes this task once.
            for confirm in reversed(confirms):
                if not confirm.done():
                    await asyncio.wait([confirm, link.lost], return_when=asyncio.FIRST_COMPLETED)
                    link.check()
    except BrokerError as error:
        if not confirms:
            return {message.message_id: str(error) for message in messages}

    failures = {}
    for message, confirm in zip(messages, confirms, strict=True):
        link.channel.message_id_delivery_tag.pop(message.message_id, None)
        if not confirm.done():
            failures[message.message_id] = link.lost.result()
        elif refusal := confirm.exception():
            returned = isinstance(refusal, aiormq.PublishError)
            failures[message.message_id] = "no queue took it" if returned else "the broker refused it (nack)"
    return failures
