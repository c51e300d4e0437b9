"""`Prefer: wait=N`."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from order_service.prefer import preferred_seconds
from shared.ids import new_id
from shared.testing.waiting import until
from tests.support import problem
from tests.system.api.conftest import basket

WAIT = {"Prefer": "wait=30"}


@pytest.fixture(scope="module")
def front(system):
    """A replica that applies nothing itself, and has one connection for requests."""
    [replica] = system.start("orders", consumer_enabled=False, database_pool_size=1)
    yield replica
    replica.kill()


@pytest.fixture
def undecided(system):
    """An order of which the warehouse never hears."""
    order_id = new_id()
    system.sql(
        "orders",
        "INSERT INTO orders VALUES (%s, 'demo', NULL, 'created', NULL, 'USD', 0, '[]', 0, now(), now())",
        order_id,
    )
    yield order_id
    system.sql("orders", "DELETE FROM orders WHERE id = %s", order_id)


def await_waiters(replica, count):
    until(f"{count} waiters", lambda: replica.metric("http_requests_waiting") == count)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        (["wait=5"], 5),
        (["wait=0"], 0),
        (['respond-async, WAIT = "7"; x=y, wait=1'], 7),
        (["handling=lenient", "wait=3"], 3),
        (['note="a, wait=9", wait=2'], 2),
        (["wait=" + "9" * 5000], 30),
        *[([text], None) for text in ("", "wait", "wait=", "wait=-1", "wait=soon", "wait=²", "await=1", '"\\')],
    ],
)
def test_header_is_read_as_the_rfc_says(headers, seconds):
    assert preferred_seconds(headers) == seconds


def test_one_call_gives_the_outcome_whichever_replica_applies_it(orders, front, new_sku):
    for replica in (orders, front):
        sku, headers = new_sku(1), WAIT | {"Idempotency-Key": str(new_id())}
        placed = replica.http.post("/orders", json=basket((sku, 1)), headers=headers)
        assert (placed.status_code, placed.json()["status"]) == (201, "reserved")
        assert placed.headers["preference-applied"] == "wait=30"
        assert placed.json() == replica.get(placed.headers["location"])
        assert replica.http.post("/orders", json=basket((sku, 1)), headers=headers).json() == placed.json()

        refused = replica.http.post("/orders", json=basket((sku, 1)), headers=WAIT).json()
        assert (refused["status"], refused["reason"]) == ("rejected", f"{sku} is short")
        cancelled = replica.http.post(f"{placed.headers['location']}/cancel", headers=WAIT)
        assert (cancelled.status_code, cancelled.json()["status"]) == (202, "cancelled")


def test_time_runs_out_with_the_order_as_it_is(system, orders, undecided, new_customer):
    path = f"/orders/{undecided}"
    assert "preference-applied" not in orders.http.get(path, headers={"Prefer": "wait=soon"}).headers
    problem(orders.http.get(path, headers=WAIT | new_customer()), 404)
    with ThreadPoolExecutor() as pool:
        started, waiting = time.monotonic(), pool.submit(orders.http.get, path, headers={"Prefer": "wait=3"})
        await_waiters(orders, 1)
        system.sql("orders", "UPDATE orders SET status = 'cancelling' WHERE id = %s", undecided)
    assert (waiting.result().status_code, waiting.result().json()["status"]) == (200, "cancelling")
    assert time.monotonic() - started >= 3


def test_many_waiters_hold_up_nobody_and_are_forgotten_when_they_leave(system, front, undecided):
    request = f"GET /orders/{undecided} HTTP/1.1\r\nHost: x\r\nPrefer: wait=30\r\n"
    request += f"Authorization: {front.http.headers['authorization']}\r\n\r\n"
    with ExitStack() as cleanup:
        streams = [cleanup.enter_context(socket.create_connection(("127.0.0.1", front.port), 15)) for _ in range(200)]
        # A few at a time, or on a slow machine the last would be refused after their wait for a connection.
        for number, stream in enumerate(streams, 1):
            stream.sendall(request.encode())
            if number % 25 == 0:
                await_waiters(front, number)
        assert front.http.get(f"/orders/{undecided}").is_success

        for stream in streams[100:]:
            stream.close()
        await_waiters(front, 100)
        system.sql("orders", "UPDATE orders SET status = 'reserved' WHERE id = %s", undecided)
        for stream in streams[:100]:
            with HTTPResponse(stream) as answer:
                answer.begin()
                assert json.loads(answer.read())["status"] == "reserved"


def test_waiter_outlives_a_failing_query_and_sigterm_answers_it(system, front, undecided):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(front.http.get, f"/orders/{undecided}", headers=WAIT)
        await_waiters(front, 1)
        system.sql("orders", "ALTER TABLE orders RENAME reason TO hidden")
        try:
            until("the poll to fail", lambda: front.logged("cannot see their orders"))
        finally:
            system.sql("orders", "ALTER TABLE orders RENAME hidden TO reason")
        assert not waiting.done()
        front.stop()
    assert (waiting.result().status_code, waiting.result().json()["status"]) == (200, "created")
