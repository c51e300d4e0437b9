"""Places one order and tells what happened to it, from the services' own records."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from orderflow.console import out
from orderflow.shop.demo_prices import PRICES, list_missing
from shared.ids import new_id
from shared.testing.deployment import Deployment, Replica
from shared.testing.waiting import until

UNITS = 100
ORDER = {"currency": "USD", "lines": [{"sku": "MUG-1", "quantity": 2}]}


def _top_up(warehouse: Replica) -> None:
    for sku in PRICES:
        if missing := max(0, UNITS - warehouse.http.get(f"/stock/{sku}").json().get("available", 0)):
            body = {"items": [{"sku": sku, "delta": missing}]}
            key = {"Idempotency-Key": str(new_id())}
            warehouse.http.post("/stock/adjustments", json=body, headers=key).raise_for_status()


def show(deployment: Deployment, replicas: Mapping[str, Replica]) -> None:
    orders, warehouse = replicas["orders"], replicas["warehouse"]
    list_missing(deployment.servers.database_url(orders.service))
    _top_up(warehouse)
    out.print(f"Priced and stocked {', '.join(PRICES)}. Ordering 2 of MUG-1.\n")
    order = orders.post("/orders", ORDER)
    placed_at = datetime.fromisoformat(order["created_at"])

    def row(replica: Replica, box: str, state: str) -> Any:
        rows = lambda: replica.get(f"/ops/{box}", subject=order["id"], state=state)["items"]  # noqa: E731
        return until(f"a {state} row in the {box} of {replica.service.name}; see {replica.log}", rows)[0]

    out.print("Each time is from a database row. A marker can follow the next step: nobody waits for it.\n")

    def step(number: int, moment: str, title: str, detail: str) -> None:
        elapsed = (datetime.fromisoformat(moment) - placed_at).total_seconds() * 1000
        out.print(f"{number}. {elapsed:+5.0f} ms  {title}", style="bold")
        out.print(f"{'':13}{detail}")

    event = row(orders, "outbox", "published")
    detail = f"order {order['id']} is {order['status']}; outbox row {event['type']}"
    step(1, event["created_at"], "orders commits the order and its event in one transaction", detail)
    detail = f"event {event['id']}, sequence {event['sequence']}"
    step(2, event["published_at"], "the relay publishes it, and marks the row only after RabbitMQ confirms", detail)

    received, reply = row(warehouse, "inbox", "processed"), row(warehouse, "outbox", "published")
    level = warehouse.get("/stock/MUG-1")
    detail = f"MUG-1 has {level['reserved']} reserved and {level['available']} available; outbox row {reply['type']}"
    step(3, received["finished_at"], "warehouse commits the inbox row, the reservation and its reply together", detail)
    step(4, reply["published_at"], "the warehouse's relay has the reply confirmed", f"event {reply['id']}")

    answer = row(orders, "inbox", "processed")
    detail = f"order {order['id']} is {orders.get('/orders/' + order['id'])['status']}"
    step(5, answer["finished_at"], "orders commits the inbox row and the new status together", detail)


def print_curl_line(deployment: Deployment, replicas: Mapping[str, Replica]) -> None:
    out.print("\nPlace an order yourself:", style="bold")
    out.print(
        f"  curl {replicas['orders'].url}/orders -H 'Content-Type: application/json' -H 'Prefer: wait=5'"
        f" -H 'Authorization: Bearer {deployment.token('orders', 'demo', 'orders')}' -d '{json.dumps(ORDER)}'"
    )
