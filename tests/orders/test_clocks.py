from order_service import service
from shared.contracts.reservations import ReservationConfirmed, ReservationReleased
from shared.testing.harness import cloud_event
from tests.clocks import set_clock_off
from tests.orders.placing import place_order


def test_orders_times_only_advance_though_each_replicas_clock_is_further_behind(harness, monkeypatch):
    orders = harness("orders")
    set_clock_off(monkeypatch, 10)
    order = orders.call(place_order)
    changes = {
        "reserved": lambda: orders.deliver(cloud_event(ReservationConfirmed(order_id=order.id), order.id, 1)),
        "cancelling": lambda: orders.call(lambda session: service.cancel_order(session, order.id, None)),
        "cancelled": lambda: orders.deliver(cloud_event(ReservationReleased(order_id=order.id), order.id, 2)),
    }
    before = order.created_at
    for step, (expected, change) in enumerate(changes.items()):
        set_clock_off(monkeypatch, -10 * step)
        change()
        [(status, updated_at)] = orders.sql("SELECT status, updated_at FROM orders")
        assert (status, updated_at > before) == (expected, True)
        before = updated_at
