"""A customer never sees the warehouse's counts, whichever release wrote the event or the order."""

import pytest

from shared.contracts.reservations import ReservationRejected
from shared.contracts.services import SERVICES
from shared.testing.harness import cloud_event
from tests.orders.placing import place_order

WITH_COUNTS = "MUG is short (98 of 2000); HAT is unknown; TEE is short (0 of 1)"
WITHOUT = "MUG is short; HAT is unknown; TEE is short"
BACK_TO_THE_FIRST_SCHEMA = """
DROP FUNCTION orders_remove_counts CASCADE;
DROP TABLE prices;
DROP INDEX orders_by_customer_and_status;
UPDATE alembic_version SET version_num = '0001'
"""


def place(orders):
    return orders.call(place_order).id


@pytest.mark.parametrize(
    "fields", [{"reason": WITH_COUNTS}, {"reason": "Only 98 left, in other words", "customer_reason": WITHOUT}]
)
def test_order_takes_the_reason_that_is_meant_for_its_customer(harness, fields):
    orders = harness("orders")
    orders.sql("DROP FUNCTION orders_remove_counts CASCADE")
    event = ReservationRejected(order_id=place(orders), reason="replaced below")
    orders.deliver(cloud_event(event, event.order_id, data={"order_id": event.order_id, **fields}))
    assert orders.sql("SELECT status, reason FROM orders") == [("rejected", WITHOUT)]


def test_migration_removes_stored_counts_and_those_that_an_old_replica_writes_later(harness, database_server):
    orders = harness("orders")
    before, after = place(orders), place(orders)
    reject = "UPDATE orders SET status = 'rejected', reason = %s WHERE id = %s"
    times = orders.sql("SELECT updated_at FROM orders ORDER BY id")
    orders.sql(BACK_TO_THE_FIRST_SCHEMA)
    orders.sql(reject, WITH_COUNTS, before)
    database_server.migrate(SERVICES["orders"], "orders")
    orders.sql(reject, WITH_COUNTS, after)
    assert orders.sql("SELECT reason FROM orders") == [(WITHOUT,)] * 2
    assert orders.sql("SELECT updated_at FROM orders ORDER BY id") == times
