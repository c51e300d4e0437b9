"""A service's AsyncAPI 3 document, generated from the contracts."""

from typing import Any

from pydantic.json_schema import models_json_schema

from ..events import Event
from ..events.envelope import CONTENT_TYPE
from ..topology import EXCHANGE, Service

_SCHEMAS = "#/components/schemas/"


def _envelope(event: type[Event], source: str) -> dict[str, Any]:
    return {
        "type": "object",
        "required": ["specversion", "id", "source", "type", "data"],
        "properties": {
            "specversion": {"const": "1.0"},
            "id": {"type": "string", "description": "The same in every delivery of this event"},
            "source": {"const": source},
            "type": {"const": event.type},
            "subject": {"type": "string", "description": "The aggregate's id"},
            "aggregateseq": {"type": "integer", "minimum": 1, "description": "1, 2, 3 for each source and subject"},
            "aggregateafter": {
                "type": "string",
                "contentMediaType": "application/json",
                "description": "A list of [topic, aggregateseq, time]: the event before this one and, if that is on"
                " another topic, the aggregate's latest earlier event on every topic. Empty when the producer has no"
                " record of any. Absent for a first event, or when its record is incomplete",
            },
            "time": {"type": "string", "format": "date-time"},
            "datacontenttype": {"const": "application/json"},
            "traceparent": {"type": "string"},
            "authtype": {"const": "unknown", "description": "Present with `authid`"},
            "authid": {"type": "string", "description": "The subject of the token that began the chain"},
            "correlationid": {"type": "string", "description": "The same for a whole chain of events and jobs"},
            "causationid": {"type": "string", "description": "The id of the event or job that added this one"},
            "baggage": {"type": "string", "description": "The chain's names and values, as in the W3C's header"},
            "data": {"$ref": _SCHEMAS + event.__name__},
        },
    }


def _channel(event: type[Event], source: str) -> dict[str, Any]:
    exchange = {"name": EXCHANGE, "type": "topic", "durable": True, "autoDelete": False}
    return {
        "address": event.type,
        "messages": {event.__name__: {"summary": event.__doc__ or "", "payload": _envelope(event, source)}},
        "bindings": {"amqp": {"is": "routingKey", "exchange": exchange}},
    }


def document(service: Service, version: str) -> dict[str, Any]:
    channels, operations, events = {}, {}, []
    for producer in service.topology:
        for event in producer.publishes:
            for action, applies, description in (
                ("send", producer == service, "Persistent, and sent at least once."),
                ("receive", service.receives(event.type), f"From the queue `{service.queue}`. Applied once, in order."),
            ):
                if applies:
                    events.append(event)
                    channels[event.type] = _channel(event, producer.source)
                    operations[action + event.__name__] = {
                        "action": action,
                        "channel": {"$ref": f"#/channels/{event.type}"},
                        "description": description,
                    }
    _, schemas = models_json_schema([(event, "validation") for event in events], ref_template=_SCHEMAS + "{model}")
    return {
        "asyncapi": "3.0.0",
        "info": {"title": f"orderflow: {service.name}", "version": version},
        "defaultContentType": CONTENT_TYPE,
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas.get("$defs", {})},
    }
