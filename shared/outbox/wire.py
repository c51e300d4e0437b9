"""From an outbox row to the message on the wire."""

from pydantic_core import to_json

from ..broker.publishing import Outgoing
from ..topology import Service
from .claims import Claimed

MAX_ROUTING_KEY_BYTES = 255


class Unsendable(Exception):
    """No broker could ever take this event, so trying again is pointless."""


def encode(row: Claimed, service: Service, max_bytes: int, after: str | None = None) -> Outgoing:
    if len(row.type.encode()) > MAX_ROUTING_KEY_BYTES:
        raise Unsendable(f"the type is longer than a routing key's {MAX_ROUTING_KEY_BYTES} bytes")
    attributes: dict[str, object] = {
        "specversion": "1.0",
        "id": row.id,
        "source": service.source,
        "type": row.type,
        "time": row.created_at,
        "datacontenttype": "application/json",
        "subject": row.subject,
        "aggregateseq": row.sequence,
        "aggregateafter": after,
        "traceparent": row.traceparent,
        **row.origin.attributes(),
    }
    # The payload is JSON already, so it is spliced in rather than parsed and written again.
    head = to_json({name: value for name, value in attributes.items() if value})[:-1] + b',"data":'
    size = len(head) + row.payload_bytes + 1
    if row.payload is None or size > max_bytes:
        raise Unsendable(f"the event is too large: {size} bytes, and the size limit is {max_bytes}")
    body = head + row.payload.encode() + b"}"
    # A replay for a subscriber that has since been removed must not hold up its lane.
    awaited = any(not row.replay_to or each.queue in row.replay_to for each in service.topology.subscribers(row.type))
    return Outgoing(row.id, row.type, body, mandatory=awaited, queues=row.replay_to or ())
