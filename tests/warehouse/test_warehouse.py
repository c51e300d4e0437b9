from datetime import timedelta

import pytest

from shared import outbox
from shared.contracts.orders import OrderCancelRequested
from shared.contracts.reservations import ReservationConfirmed
from shared.ids import new_id
from shared.refusals import Conflict
from shared.testing.harness import cloud_event
from tests.system.shop import order_created
from warehouse_service import locks, service
from warehouse_service.models import Reservation, Stock


def reserve(warehouse, count=1):
    warehouse.call(lambda session: service.set_stock(session, "MUG", 10))
    ids = [new_id() for _ in range(count)]
    warehouse.deliver(*(cloud_event(order_created(each, MUG=3), each) for each in ids))
    return ids


def replies(warehouse, order_id):
    events = (each for each in warehouse.outbox() if each.subject == str(order_id))
    return [(each.type.split(".")[1], each.data.get("reason")) for each in events]


def test_reservation_expires_at_its_time_and_only_if_it_is_still_open(harness):
    warehouse = harness("warehouse", reservation_seconds=900)
    left, shipped, cancelled, rejected = reserve(warehouse, 4)
    warehouse.call(lambda session: service.close_reservation(session, shipped, "shipped"))
    warehouse.deliver(cloud_event(OrderCancelRequested(order_id=cancelled), cancelled, 2))
    assert warehouse.sql("SELECT key FROM worker_jobs WHERE finished_at IS NULL") == [(f"expire-{left}",)]

    warehouse.advance(timedelta(minutes=14))
    assert warehouse.sql("SELECT on_hand, reserved FROM stock") == [(7, 3)]
    warehouse.advance(timedelta(minutes=1))
    assert warehouse.sql("SELECT on_hand, reserved FROM stock") == [(7, 0)]
    assert warehouse.sql("SELECT status, reason FROM reservations WHERE order_id = %s", left) == [
        ("released", "expired")
    ]

    with pytest.raises(Conflict):
        warehouse.call(lambda session: service.close_reservation(session, left, "shipped"))
    warehouse.deliver(cloud_event(OrderCancelRequested(order_id=left), left, 2))
    assert replies(warehouse, left) == [("confirmed", None), ("released", "expired")]
    assert replies(warehouse, shipped) == [("confirmed", None), ("shipped", None)]
    assert [each.data for each in warehouse.outbox() if each.subject == str(cancelled)][1] == {
        "order_id": str(cancelled)
    }
    assert replies(warehouse, rejected) == [("rejected", "MUG is short (1 of 3)")]
    assert [each.data["customer_reason"] for each in warehouse.outbox() if "rejected" in each.type] == ["MUG is short"]


def test_timer_that_was_not_stopped_leaves_a_shipped_reservation_alone(harness):
    warehouse = harness("warehouse", reservation_seconds=900)
    [order_id] = reserve(warehouse)
    warehouse.sql("UPDATE worker_jobs SET key = NULL")
    warehouse.call(lambda session: service.close_reservation(session, order_id, "shipped"))
    warehouse.advance(timedelta(hours=1))
    assert warehouse.sql("SELECT state FROM worker_jobs") == [("done",)]
    assert replies(warehouse, order_id) == [("confirmed", None), ("shipped", None)]


def test_without_the_setting_there_is_no_timer(harness):
    warehouse = harness("warehouse")
    reserve(warehouse)
    assert warehouse.sql("SELECT FROM worker_jobs") == []


def test_event_that_changes_no_status_still_takes_its_number(harness):
    warehouse = harness("warehouse")
    [order_id] = reserve(warehouse)

    async def confirm_again(session):
        async with session.begin():
            outbox.add(
                session, await locks.lock_reservation(session, order_id), ReservationConfirmed(order_id=order_id)
            )

    warehouse.call(confirm_again)
    warehouse.call(lambda session: service.close_reservation(session, order_id, "shipped"))
    assert [each.sequence for each in warehouse.outbox()] == [1, 2, 3]


def test_event_may_write_its_integers_with_a_zero_fraction(harness):
    warehouse = harness("warehouse")
    warehouse.call(lambda session: service.set_stock(session, "MUG", 10))
    for quantity in (2.0, 1.5):
        event = order_created(new_id())
        data = event.model_dump(mode="json") | {"lines": [{"sku": "MUG", "quantity": quantity, "unit_price_minor": 0}]}
        warehouse.deliver(cloud_event(event, event.order_id, data=data))
    assert warehouse.inbox_states() == ["processed", "failed"]
    assert warehouse.sql("SELECT reserved FROM stock") == [(2,)]


def test_column_added_under_a_running_service_gets_its_default(harness):
    warehouse, unknown = harness("warehouse"), new_id()
    reserve(warehouse)
    warehouse.sql("ALTER TABLE reservations ADD site text NOT NULL DEFAULT 'main'")
    reserve(warehouse)
    warehouse.deliver(cloud_event(OrderCancelRequested(order_id=unknown), unknown))
    assert warehouse.sql("SELECT site FROM reservations") == [("main",)] * 3


@pytest.mark.parametrize("lock_stock", [locks.lock_stock, locks.lock_or_add_stock])
def test_locks_give_the_rows_as_they_are_now(harness, lock_stock):
    warehouse = harness("warehouse")
    [order_id] = reserve(warehouse)

    async def read_and_then_lock(session):
        _read = await session.get(Reservation, order_id), await session.get(Stock, "MUG")
        warehouse.sql("UPDATE reservations SET status = 'released'; UPDATE stock SET reserved = 0")
        reservation, levels = await locks.lock_reservation(session, order_id), await lock_stock(session, ["MUG"])
        return reservation.status, levels["MUG"].reserved

    assert warehouse.call(read_and_then_lock) == ("released", 0)
