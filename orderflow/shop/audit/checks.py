"""What counts as a difference, and the step that repairs each."""

from collections.abc import Iterator
from typing import NamedTuple

from orderflow.shop.audit.books import Books, Entry, Record
from shared.inbox.models import UNFINISHED
from warehouse_service.stock import sum_by_sku

_AGREEING = {"reserved": "reserved", "rejected": "rejected", "cancelled": "released", "shipped": "shipped"}

_STOCK = """
SELECT sku, coalesce(stock.reserved, 0), coalesce(held.quantity, 0) FROM stock FULL JOIN (
    SELECT (line ->> 'sku') COLLATE "C" AS sku, sum((line ->> 'quantity')::bigint) AS quantity
    FROM reservations, jsonb_array_elements(lines) AS line WHERE status = 'reserved' GROUP BY 1
) AS held USING (sku)
WHERE coalesce(stock.reserved, 0) <> coalesce(held.quantity, 0) ORDER BY sku
"""


class Difference(NamedTuple):
    kind: str
    subject: str
    event_id: str | None
    detail: str
    repair: str


def of_stock(warehouse: Books) -> Iterator[Difference]:
    """Read in one snapshot of one database, so these need no grace period."""
    with warehouse.connection.transaction(), warehouse.connection.cursor("stock") as cursor:
        for sku, reserved, held in cursor.execute(_STOCK):
            detail = f"{sku} has {reserved} reserved, but its open reservations hold {held}"
            repair = f"something other than the service wrote to the table: stop it, and set stock.reserved to {held}"
            yield Difference("stock-mismatch", sku, None, detail, repair)


def of_events(subject: str, producer: Books, sent: Entry, consumer: Books, got: Entry) -> Iterator[Difference]:
    sender, receiver = producer.service.name, consumer.service.name
    arrived = {row.event_id for row in got.received}
    kept = {row.sequence for row in got.received}
    for_pending = f"on {sender}: GET /ops/status, and bring back the relay or the broker"
    for row in sent.sent:
        if row.state in ("pending", "failed"):
            if row.state == "failed":
                repair = f"on {sender}: POST /ops/outbox/{row.event_id}/retry, or /discard"
                for_pending = "repair the failed event before it"
            else:
                repair = for_pending
            detail = f"{row.type} {row.event_id} is {row.state} in the outbox of {sender}"
            yield Difference("event-unpublished", subject, row.event_id, detail, repair)
        elif row.state == "published" and row.event_id not in arrived and consumer.service.receives(row.type):
            if row.sequence is None:
                purged = consumer.remembers(row.event_id)
            else:
                purged = row.sequence <= got.position and row.sequence not in kept
            if not purged:
                detail = f"{row.type} {row.event_id} was published but is missing from the inbox of {receiver}"
                repair = (
                    f'if {receiver} is consuming, on {sender}: POST /ops/outbox/replay {{"since": "{row.reference}"}}'
                )
                yield Difference("event-missing", subject, row.event_id, detail, repair)
    for row in got.received:
        if row.state in UNFINISHED:
            repair = (
                f"repair or replay the event before it; if it will never come, on {receiver}: POST /ops/inbox/skip-gaps"
                if row.state == "waiting"
                else f"on {receiver}: read its last_error, then POST /ops/inbox/{row.reference}/retry, or /discard"
            )
            detail = f"{row.type} {row.event_id} is {row.state} in the inbox of {receiver}"
            yield Difference("event-unapplied", subject, row.event_id, detail, repair)


def of_order(subject: str, in_orders: Entry, in_warehouse: Entry) -> Iterator[Difference]:
    order, reservation = in_orders.record, in_warehouse.record
    if order is None:
        if reservation and not _is_written_off(reservation, in_orders):
            repair = (
                f"on warehouse: POST /reservations/{subject}/release if it is reserved, and replay;"
                " on orders: discard its events, and place the order again if it is still wanted"
            )
            yield Difference("order-missing", subject, None, f"a {reservation.status} reservation has no order", repair)
    elif reservation is None:
        repair = "on orders: POST /ops/outbox/replay; if its event is gone, cancel the order and skip gaps on warehouse"
        yield Difference("reservation-missing", subject, None, f"a {order.status} order has no reservation", repair)
    elif _AGREEING.get(order.status) != reservation.status:
        detail = f"the order is {order.status} but its reservation is {reservation.status}"
        repair = "repair its events, on both services"
        if reservation.status == "reserved" and order.status in _AGREEING:
            action = "ship" if order.status == "shipped" else "release"
            repair += f"; then on warehouse: POST /reservations/{subject}/{action}"
        yield Difference("status-mismatch", subject, None, detail, repair)
    elif reservation.status in ("reserved", "shipped") and _quantities(order) != _quantities(reservation):
        detail = f"the order is for {_quantities(order)} but its reservation holds {_quantities(reservation)}"
        yield Difference("lines-mismatch", subject, None, detail, "cancel the order and place it again")


def _is_written_off(reservation: Record, in_orders: Entry) -> bool:
    """It holds no stock, and an operator has discarded each event about the order that is gone."""
    return (
        reservation.status != "reserved"
        and in_orders.position >= reservation.event_count
        and all(row.state == "discarded" for row in in_orders.received)
    )


def _quantities(record: Record) -> dict[str, int]:
    return sum_by_sku((line["sku"], line["quantity"]) for line in record.lines)
