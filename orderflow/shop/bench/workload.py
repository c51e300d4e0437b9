"""The work that every contender gets: two-line orders over 200 SKUs, about 500 bytes on the wire."""

import json
from typing import Any

from shared.ids import new_id
from shared.values import now

SKUS = [f"SKU-{number:03}" for number in range(200)]
UNITS = 10**9
UNIT_PRICE = 1250
EVENT_TYPE = "order.created.v1"
# What a baseline prints when it has its tables and its connections.
READY = "ready for work"


def lines(number: int, *, best_seller: bool = False) -> list[dict[str, Any]]:
    first = 0 if best_seller else number % 100
    indexes = (first, 100 + number * 7 % 100)
    return [{"sku": SKUS[index], "quantity": 2, "unit_price_minor": UNIT_PRICE} for index in indexes]


def payload(number: int, order_id: str) -> dict[str, Any]:
    return {
        "order_id": order_id,
        "customer_id": f"customer-{number % 1000}",
        "currency": "USD",
        "total_minor": 5000,
        "lines": lines(number),
    }


def envelope(event_type: str, subject: str, data: dict[str, Any]) -> bytes:
    """The first event of its aggregate."""
    attributes = {
        "specversion": "1.0",
        "id": str(new_id()),
        "source": "/orders",
        "type": event_type,
        "time": now().isoformat(),
        "datacontenttype": "application/json",
        "subject": subject,
        "aggregateseq": 1,
        "data": data,
    }
    return json.dumps(attributes, separators=(",", ":")).encode()


def message(number: int) -> bytes:
    order_id = str(new_id())
    return envelope(EVENT_TYPE, order_id, payload(number, order_id))
