import signal

import pytest

from shared.testing.waiting import until
from tests.shared.web.conftest import answer, await_listeners, listens
from tests.support import problem

CLOSE = "Connection: close"


def await_gauge(kiosk, name, value):
    until(f"{value} requests {name}", lambda: kiosk.metric(f"http_requests_{name}") == value)


@pytest.fixture
def full_pool(kiosk, connect):
    """Both of the kiosk's connections are taken until its bell rings."""
    for _ in range(2):
        connect("GET /hold")
    await_listeners(kiosk, 2)
    yield
    kiosk.post("/public/bell")


def test_busy_replica_refuses_before_any_work_and_stays_ready(kiosk, full_pool):
    refused = kiosk.metric("http_requests_refused_total")
    response = kiosk.http.post("/effects", content="not even parsed", headers={"Content-Type": "application/json"})
    assert problem(response, 503)["type"] == "/problems/busy"
    assert response.headers["retry-after"]
    assert kiosk.metric("http_requests_refused_total") > refused
    assert kiosk.answers("/readyz")
    assert kiosk.metric("database_up") == 1
    assert kiosk.answers("/ops/status")


def test_queue_is_first_come_first_served(system, connect):
    [single] = system.start("kiosk", database_pool_size=1)
    system.sql("kiosk", "DELETE FROM effects")
    connect("GET /hold", port=single.port)
    await_listeners(single, 1)
    streams = []
    for number in range(5):
        body = f'{{"name": "{number}"}}'
        head = ("Content-Type: application/json", f"Content-Length: {len(body)}", CLOSE)
        streams.append(connect("POST /effects", *head, port=single.port))
        streams[-1].sendall(body.encode())
        await_gauge(single, "queued", number + 1)
    single.post("/public/bell")
    assert all(answer(stream).startswith(b"HTTP/1.1 201") for stream in streams)
    assert [name for (name,) in system.sql("kiosk", "SELECT name FROM effects ORDER BY turn")] == list("01234")
    single.kill()


def test_operator_goes_to_the_front_of_the_queue(kiosk, connect):
    for _ in range(2):
        connect("GET /hold")
    await_listeners(kiosk, 2)
    for _ in range(2):
        connect("GET /hold")
    await_gauge(kiosk, "queued", 2)
    operator = connect("GET /ops/outbox", CLOSE)
    # It waits at the pool itself, where no gauge counts it. It is there once a later request has its answer.
    kiosk.get("/ops/about")
    kiosk.post("/public/bell")
    await_listeners(kiosk, 2)
    answered = answer(operator)
    kiosk.post("/public/bell")
    assert answered.startswith(b"HTTP/1.1 200")


def test_routes_that_wait_on_something_else_keep_no_place(kiosk, connect):
    callers = [connect("GET /outside", CLOSE) for _ in range(6)]
    await_listeners(kiosk, 6)
    kiosk.post("/bell")
    assert all(answer(stream).startswith(b"HTTP/1.1 200") for stream in callers)


def test_waiters_hold_neither_a_place_nor_a_connection(kiosk, connect):
    waiters = [connect("GET /bell?seconds=30", CLOSE) for _ in range(50)]
    await_gauge(kiosk, "waiting", 50)
    kiosk.post("/bell")
    assert all(answer(stream).endswith(b"true") for stream in waiters)
    assert kiosk.get("/bell", seconds=0.01) is False


def test_waiter_that_leaves_is_forgotten(kiosk, connect):
    waiter = connect("GET /bell?seconds=3600")
    await_gauge(kiosk, "waiting", 1)
    waiter.close()
    await_gauge(kiosk, "waiting", 0)


@pytest.mark.parametrize("command", ["orderflow serve kiosk", "uvicorn tests.shared.web.kiosk.main:app"])
def test_sigterm_answers_the_waiters_and_then_leaves_the_lifespan(launch, connect, command):
    process, port = launch(*command.split())
    process.wait_until("the port", lambda: listens(port))
    waiter = connect("GET /bell?seconds=3600", port=port)
    until("the waiter", lambda: b"\nhttp_requests_waiting 1" in answer(connect("GET /metrics", CLOSE, port=port)))
    assert process.stop() in (0, -signal.SIGTERM)
    assert answer(waiter).endswith(b"false")
    log = process.log.read_text()
    assert log.index('"stopped"') < log.index("the bell is put away")
