"""Reads what a broker delivers: a CloudEvent in structured or in binary mode, or plain JSON.

Each becomes a CloudEvent in structured mode, which is the one form that the inbox stores. Whatever cannot raises
ValueError, and the error's text is what its dead letter says.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from aio_pika.abc import AbstractIncomingMessage
from pydantic_core import from_json, to_json

from .envelope import MAX_EVENT_BYTES, Envelope
from .payloads import with_exact_numbers

# A dead letter is moved about, and needs an id for that. This header keeps its exchange, key and id as they were sent.
AS_SENT = "x-as-sent"

_ATTRIBUTE_HEADER = re.compile(r"(?:cloudevents[_:]|ce-)(?!data$)([a-z0-9]+)")


class Arrived(NamedTuple):
    envelope: Envelope
    text: str


class _CheckedEnvelope(Envelope):
    """Checked on arrival only, so that whatever is stored can always be read."""

    specversion: Literal["1.0"] = "1.0"


def structured(body: bytes | bytearray) -> Arrived:
    text = _text_of(body)
    return Arrived(_CheckedEnvelope.parse(text), text)


def read(delivery: AbstractIncomingMessage) -> Arrived:
    if (delivery.content_type or "").lower().startswith("application/cloudevents"):
        return structured(delivery.body)
    text = _text_of(delivery.body)
    headers = ((_ATTRIBUTE_HEADER.fullmatch(name.lower()), value) for name, value in delivery.headers.items())
    if attributes := {name[1]: value for name, value in headers if name}:
        # In binary mode an event with no data has no body.
        return _wrapped(attributes, _json_of(text or "null"), text or "null")
    data = _json_of(text)
    exchange, routing_key, message_id = as_sent(delivery)
    if _is_envelope(data, routing_key):
        return Arrived(_CheckedEnvelope.model_validate(data).with_exact_data(text), text)
    if not message_id:
        raise ValueError("plain JSON needs an id in its AMQP message_id, or a repeat could not be told from a new one")
    attributes = {
        "id": message_id,
        "type": delivery.type or routing_key,
        "source": delivery.app_id or exchange or "amq.default",
        "time": delivery.timestamp,
        "correlationid": delivery.correlation_id,
        "traceparent": delivery.headers.get("traceparent"),
    }
    return _wrapped(attributes, data, text)


def as_sent(delivery: AbstractIncomingMessage) -> tuple[str, str, str]:
    """Its exchange, routing key and id."""
    match delivery.headers.get(AS_SENT):
        case [str(exchange), str(routing_key), str(message_id)]:
            return exchange, routing_key, message_id
    return delivery.exchange or "", delivery.routing_key or "", delivery.message_id or ""


def _is_envelope(data: Any, routing_key: str) -> bool:
    """For a CloudEvent whose content type does not say so."""
    names = data.keys() if isinstance(data, dict) else set()
    return "specversion" in names or (names >= {"id", "source", "type", "data"} and data["type"] == routing_key)


def _text_of(body: bytes | bytearray) -> str:
    if len(body) > MAX_EVENT_BYTES:
        raise ValueError(f"the message is too large: {len(body)} bytes, and the limit is {MAX_EVENT_BYTES}")
    return body.decode().removeprefix("\ufeff")


def _json_of(text: str) -> Any:
    try:
        # In brackets it is nested as deeply as it will be in its envelope.
        [data] = from_json(f"[{text}]")
    except ValueError:
        raise ValueError("its body is not JSON, or is nested too deeply") from None
    return data


def _wrapped(attributes: Mapping[str, object], data: Any, data_text: str) -> Arrived:
    """The data's own text goes into the envelope, so it is not written again and no number is rounded."""
    head = to_json({"specversion": "1.0"} | {name: _plain(value) for name, value in attributes.items()}).decode()
    envelope = _CheckedEnvelope.model_validate_json(head)
    envelope.data = with_exact_numbers(data, data_text, None)
    return Arrived(envelope, f'{head[:-1]},"data":{data_text}}}')


def _plain(value: object) -> str | None:
    """A header may be of any AMQP type, and every attribute has a form as text."""
    if isinstance(value, bytes | bytearray):
        return value.decode()
    return None if value is None else str(value)
