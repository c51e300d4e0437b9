from datetime import UTC, datetime, timedelta
from functools import partial

from order_service.routes import list_orders
from shared.database import execute
from shared.ids import new_id
from shared.web.auth import Caller
from shared.web.paging import PageRequest, cursor_for

FILL = """
INSERT INTO orders SELECT gen_random_uuid(), 'c-1', NULL, 'shipped', NULL, 'USD', 0, '[]', 0,
    '2020-01-01Z'::timestamptz + n * interval '2 min', now() FROM generate_series(1, 40000) AS n;
ANALYZE orders
"""
BLOCKS_READ = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE starts_with(relname, 'orders')"


def day(month, number):
    return datetime(2020, month, number, tzinfo=UTC)


async def blocks_read(session, cursor, **filters):
    [(before,)] = await execute(session, BLOCKS_READ)
    page = await list_orders(session, Caller("back-end", frozenset(["orders:any"])), PageRequest(10, cursor), **filters)
    assert len(page.items) == 10
    [(after,)] = await execute(session, BLOCKS_READ)
    return after - before


def test_page_between_two_dates_reads_few_blocks_however_deep_it_lies(harness):
    orders = harness("orders")
    orders.sql(FILL)

    dates = {"created_after": day(1, 2), "created_before": day(2, 20)}
    for cursor in (None, cursor_for([day(1, 3), new_id()])):
        for filters in ({}, {"status": "shipped"}, {"customer_id": "c-1"}):
            assert 0 < orders.call(partial(blocks_read, cursor=cursor, **dates, **filters)) < 60


def test_rare_status_of_a_large_customer_reads_few_blocks(harness):
    """The status is common among other customers, so no index on one of the two columns would do."""
    orders = harness("orders")
    orders.sql(FILL)
    orders.sql(
        "UPDATE orders SET status = 'cancelled', customer_id = CASE WHEN created_at < %s THEN 'c-1' ELSE 'c-2' END"
        " WHERE extract(minute FROM created_at) < 30",
        day(1, 1) + timedelta(hours=1),
    )
    orders.sql("VACUUM ANALYZE orders")
    assert 0 < orders.call(partial(blocks_read, cursor=None, status="cancelled", customer_id="c-1")) < 60
