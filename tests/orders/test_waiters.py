"""The waiters on a real database."""

import asyncio
from types import SimpleNamespace

import pytest

from order_service import service, waiting
from order_service.schemas import OrderView
from tests.orders.placing import place_order


@pytest.fixture
def orders(harness, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 3600)
    return harness("orders")


async def place(session):
    order = await place_order(session)
    return OrderView.model_validate(order)


async def start_waiting(waiters, order):
    visit = SimpleNamespace(wait=lambda outcome, seconds: asyncio.wait([outcome], timeout=seconds))
    task = asyncio.create_task(waiters.until_decided(visit, order, 10))
    await asyncio.sleep(0)
    return task


def after_each_reading(database, pause):
    async def query(statement, **parameters):
        rows = await database.query(statement, **parameters)
        await pause()
        return rows

    return SimpleNamespace(query=query)


def test_local_inbox_wakes_a_waiter_and_an_older_reading_never_answers_a_later_one(orders):
    async def story(session):
        order, read, go_on = await place(session), asyncio.Event(), asyncio.Event()
        waiters = waiting.Waiters(after_each_reading(orders.database, lambda: read.set() or go_on.wait()))

        def apply(status):
            orders.sql("UPDATE orders SET status = %s", status)
            waiters.look_at(["another subject", str(order.id)])

        with waiters.polling():
            first = await start_waiting(waiters, order)
            apply("reserved")
            await asyncio.wait_for(read.wait(), 10)
            cancelling = OrderView.model_validate(await service.cancel_order(session, order.id, None))
            second = await start_waiting(waiters, cancelling)
            go_on.set()
            assert (await first).status == "reserved"
            apply("cancelled")
            assert (await second).status == "cancelled"

    orders.call(story)


def test_one_poll_answers_all_the_waiters(orders, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0.01)

    async def story(session):
        # The first reading is let through, and a second would never end.
        readings = asyncio.Semaphore(1)
        waiters = waiting.Waiters(after_each_reading(orders.database, readings.acquire))
        tasks = [await start_waiting(waiters, await place(session)) for _ in range(5)]
        orders.sql("UPDATE orders SET status = 'reserved'")
        with waiters.polling():
            return [order.status for order in await asyncio.gather(*tasks)]

    assert orders.call(story) == ["reserved"] * 5


def test_past_the_limit_on_lines_a_request_is_answered_at_once(orders, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_WAITING_LINES", 1)

    async def story(session):
        order, waiters = await place(session), waiting.Waiters(orders.database)
        first, second = [await start_waiting(waiters, order) for _ in range(2)]
        assert (first.done(), second.done()) == (False, True)
        first.cancel()
        await asyncio.wait([first])
        assert not (await start_waiting(waiters, order)).done()

    orders.call(story)
