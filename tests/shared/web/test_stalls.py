import time
from contextlib import suppress

import psutil
import pytest

from shared.testing.waiting import until
from tests.shared.web.conftest import answer


@pytest.mark.slow
def test_stalled_clients_hold_little_memory_delay_nobody_and_are_hung_up_on(system, kiosk, connect):
    system.sql("kiosk", "INSERT INTO effects (name) VALUES ('unread' || repeat('x', 20000000))")
    silent, half_a_head, blank_after_one, patient = connect(), connect(), connect("GET /healthz"), connect()
    half_a_head.sendall(b"GET /healthz HTTP/1.1\r\nHost: ki")
    blank_after_one.recv(1000)
    blank_after_one.sendall(b"\r\n")
    unread = connect("GET /effects?starting=unread")
    unread.recv(1)
    patient.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")

    process, started = psutil.Process(kiosk.pid), time.monotonic()
    before = process.memory_info().rss
    uploads = [
        connect("POST /effects", "Content-Type: application/json", "Content-Length: 1000001") for _ in range(400)
    ]
    for upload in uploads:
        upload.sendall(b" " * 1_000_000)
    until("a large body to get through", lambda: kiosk.http.post("/public/hook", content=b"x" * 2**20).is_success, 10)
    assert kiosk.http.post("/effects", json={"name": "small"}).status_code == 201
    grown = max(process.memory_info().rss for _ in range(100) if not time.sleep(0.02)) - before
    assert grown < 100 * 2**20

    # The first has lost its place in memory by now, so it must be told to send again.
    uploads[0].sendall(b" ")
    assert uploads[0].recv(100).startswith(b"HTTP/1.1 503")
    assert answer(uploads[1]).startswith(b"HTTP/1.1 408")
    assert time.monotonic() - started < 30
    assert all(answer(upload).startswith(b"HTTP/1.1 408") for upload in uploads[2:])

    def is_open(stream):
        return any(each.raddr == stream.getsockname() for each in process.net_connections())

    until("the hang-ups", lambda: not any(map(is_open, (silent, half_a_head, blank_after_one, unread))), 20)
    assert is_open(patient)
    assert kiosk.http.post("/public/hook", content=b"x" * 2**20).is_success


def test_room_for_bodies_comes_back(kiosk):
    for _ in range(30):
        assert kiosk.http.post("/public/hook", content=b"x" * 2**20).is_success


def test_head_without_end_is_refused(connect):
    stream = connect()
    with suppress(ConnectionError):
        stream.sendall(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 70_000)
    assert stream.recv(100).startswith(b"HTTP/1.1 431")


def test_only_so_many_large_answers_wait_for_their_clients(system, kiosk, connect):
    system.sql("kiosk", "INSERT INTO effects (name) VALUES ('large' || repeat('x', 8000000))")
    readers = []
    for _ in range(34):
        readers.append(connect("GET /effects?starting=large&limit=1", "Connection: close"))
        readers[-1].recv(1)
    assert len(answer(readers[-1])) > 8_000_000
    with suppress(ConnectionError):
        assert len(answer(readers[0])) < 8_000_000


def test_crowd_of_new_connections_is_accepted_in_few_turns_of_the_loop(kiosk, connect):
    """Under a load each turn is long, so this is what a probe waits for behind them."""
    counting = connect("GET /public/freeze?accepted=280", "Connection: close")
    try:
        until("the kiosk to freeze", lambda: psutil.Process(kiosk.pid).status() == psutil.STATUS_STOPPED)
        for _ in range(320):
            connect()
    finally:
        kiosk.resume()
    assert 0 < int(answer(counting).rpartition(b"\n")[2]) < 40
