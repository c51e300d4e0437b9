import pytest
from sqlalchemy.exc import DBAPIError

from order_service import service
from order_service.models import Order
from order_service.schemas import NewOrder
from shared import outbox
from shared.contracts.orders import OrderCancelRequested
from shared.database import execute
from shared.ids import new_id
from shared.outbox import claims, repairs

REQUEST = NewOrder(currency="USD", lines=[{"sku": "MUG", "quantity": 1, "unit_price_minor": 1}])


@pytest.fixture
def orders(harness):
    return harness("orders")


def place(orders):
    return orders.call(lambda session: service.place_order(session, "c-1", REQUEST, None))[0]


def claim(orders, order, lease=30):
    token = new_id()
    return token, orders.call(lambda _: claims.claim(orders.database, [order.subject], token, lease))


def mark(orders, rows):
    return orders.call(lambda _: claims.mark_published(orders.database, rows))


@pytest.mark.parametrize("table", ["orders", "outbox_messages"])
def test_order_and_event_commit_together_or_not_at_all(orders, table):
    orders.sql(f"ALTER TABLE {table} ADD CONSTRAINT broken CHECK (false)")
    with pytest.raises(DBAPIError, match="broken"):
        place(orders)
    assert (orders.sql("SELECT id FROM orders"), orders.outbox()) == ([], [])

    orders.sql(f"ALTER TABLE {table} DROP CONSTRAINT broken")
    order = place(orders)
    assert [(event.subject, event.sequence) for event in orders.outbox()] == [(order.subject, 1)]
    assert len(orders.sql("SELECT xmin::text FROM orders UNION SELECT xmin::text FROM outbox_messages")) == 1


def test_event_of_a_rolled_back_savepoint_is_dropped_and_leaves_no_gap(orders):
    order_id = place(orders).id

    async def change_mind(session):
        async with session.begin():
            order = await session.get(Order, order_id, with_for_update=True)
            savepoint = await session.begin_nested()
            outbox.add(session, order, OrderCancelRequested(order_id=new_id()))
            await savepoint.rollback()
            await session.refresh(order)
            outbox.add(session, order, OrderCancelRequested(order_id=order_id))

    orders.call(change_mind)
    assert [(event.sequence, event.data["order_id"]) for event in orders.outbox()] == [
        (n, str(order_id)) for n in (1, 2)
    ]


@pytest.mark.parametrize("way", ["execute", "executemany", "copy", "stream"])
def test_first_statement_is_inside_the_transaction_however_it_is_sent(orders, way):
    orders.sql("CREATE TABLE notes (n int)")

    async def write_and_roll_back(session):
        driver = (await (await session.connection()).get_raw_connection()).driver_connection
        async with driver.cursor() as cursor:
            if way == "copy":
                async with cursor.copy("COPY notes FROM STDIN") as copy:
                    await copy.write_row([1])
            elif way == "stream":
                assert [row async for row in cursor.stream("INSERT INTO notes VALUES (1) RETURNING n")] == [(1,)]
            else:
                await getattr(cursor, way)("INSERT INTO notes VALUES (%s)", [1] if way == "execute" else [[1]])
        assert await execute(session, "SELECT n FROM notes") == [(1,)]
        await session.rollback()

    orders.call(write_and_roll_back)
    assert orders.sql("SELECT n FROM notes") == []


def test_session_of_a_get_route_refuses_to_write(orders):
    async def write(_):
        async with orders.database.session(for_reading=True) as session:
            await service.place_order(session, "c-1", REQUEST, None)

    with pytest.raises(RuntimeError, match="only reads"):
        orders.call(write)
    assert orders.sql("SELECT id FROM orders") == []


def test_second_event_cannot_be_claimed_until_the_first_is_marked(orders):
    order = place(orders)
    orders.call(lambda session: service.cancel_order(session, order.id, None))
    _, first = claim(orders, order)
    assert [row.sequence for row in first] == [1]
    assert claim(orders, order)[1] == []
    assert mark(orders, first) == [order.subject]
    assert [row.sequence for row in claim(orders, order)[1]] == [2]


def test_relay_that_lost_its_lease_may_mark_but_not_fail_or_reschedule(orders):
    order = place(orders)
    lost, rows = claim(orders, order, lease=0)
    current, [taken] = claim(orders, order)
    assert taken.taken_over
    orders.call(lambda _: claims.fail(orders.database, lost, {taken.id: "late"}))
    orders.call(lambda _: claims.give_back(orders.database, lost, {taken.id: "late"}, refused=True))
    assert orders.sql("SELECT state, lease_token, attempts FROM outbox_messages") == [("pending", current, 0)]
    mark(orders, rows)
    assert orders.sql("SELECT state FROM outbox_messages") == [("published",)]


def test_confirm_from_before_a_replay_does_not_mark_the_row(orders):
    order = place(orders)
    _, rows = claim(orders, order)
    mark(orders, rows)
    assert orders.call(lambda _: repairs.replay(orders.database, order.created_at)) == 1
    mark(orders, rows)
    assert orders.sql("SELECT state FROM outbox_messages") == [("pending",)]
