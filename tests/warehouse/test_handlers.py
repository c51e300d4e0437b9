"""What the example's handlers make of events that are early, unknown or about nothing."""

import pytest

from shared.contracts.orders import OrderCancelRequested
from shared.contracts.reservations import ReservationConfirmed
from shared.ids import new_id
from shared.testing.harness import cloud_event
from tests.system.shop import order_created

ORDER = new_id()
CREATED = cloud_event(order_created(ORDER), ORDER, 1)
CANCEL = cloud_event(OrderCancelRequested(order_id=ORDER), ORDER, 2)


@pytest.fixture
def warehouse(harness):
    service = harness("warehouse")
    service.sql("INSERT INTO stock VALUES ('MUG', 10, 0)")
    return service


def replies(service):
    return [event.type for event in service.outbox()]


def test_early_event_waits_for_its_predecessor(warehouse):
    warehouse.deliver(CANCEL)
    assert (warehouse.inbox_states(), replies(warehouse)) == (["waiting"], [])
    warehouse.deliver(CREATED)
    assert replies(warehouse) == ["reservation.confirmed.v1", "reservation.released.v1"]
    assert warehouse.sql("SELECT reserved FROM stock") == [(0,)]


def test_cancel_for_an_unknown_order_stops_a_late_creation(warehouse):
    warehouse.deliver(cloud_event(OrderCancelRequested(order_id=ORDER), ORDER, None), CREATED)
    assert replies(warehouse) == ["reservation.released.v1"]
    assert warehouse.sql("SELECT reserved FROM stock") == [(0,)]


def test_answer_for_an_unknown_order_is_kept_as_failed(harness):
    orders = harness("orders")
    orders.deliver(cloud_event(ReservationConfirmed(order_id=ORDER), ORDER))
    assert orders.sql("SELECT state, last_error ~ 'no order' FROM inbox_messages") == [("failed", True)]
