import asyncio

import pytest

from shared import connection
from shared import inbox as inbox_module
from shared.contracts.orders import OrderCancelRequested, OrderCreated
from shared.contracts.reservations import ReservationConfirmed
from shared.database import execute
from shared.ids import new_id
from shared.inbox import Inbox, handlers, repairs
from shared.retention import purge_batch
from shared.testing.harness import cloud_event
from tests.support import order_created

ORDER = new_id()
CREATED = cloud_event(order_created(ORDER), ORDER, 1)
CANCEL = cloud_event(OrderCancelRequested(order_id=ORDER), ORDER, 2)


@pytest.fixture
def warehouse(harness):
    service = harness("warehouse")
    service.sql("INSERT INTO stock VALUES ('MUG', 10, 0)")
    return service


@pytest.fixture
def tally(harness):
    """A handler with no defence of its own: each call that commits adds a row."""
    inbox = Inbox()

    @inbox.on(OrderCreated)
    async def record(session, event):
        await execute(session, "INSERT INTO tally VALUES (%(id)s)", id=inbox_module.envelope(session).id)
        if event.lines[0].sku == "RAISE":
            raise ValueError("no good")
        if event.lines[0].sku == "COMMIT":
            await session.commit()
        if event.lines[0].sku == "HANG":
            await asyncio.Future()
        if event.lines[0].sku == "HANG-UP":
            await execute(session, "SELECT pg_terminate_backend(pg_backend_pid())")
        if event.lines[0].sku == "SILENT":
            await execute(session, "SELECT pg_sleep(4)")

    service = harness("warehouse", inbox)
    service.sql("CREATE TABLE tally (event_id text)")
    return service


def replies(service):
    return [event.type for event in service.outbox()]


def test_early_event_waits_for_its_predecessor(warehouse):
    warehouse.deliver(CANCEL)
    assert (warehouse.inbox_states(), replies(warehouse)) == (["waiting"], [])
    warehouse.deliver(CREATED)
    assert replies(warehouse) == ["reservation.confirmed.v1", "reservation.released.v1"]
    assert warehouse.sql("SELECT reserved FROM stock") == [(0,)]


@pytest.mark.parametrize("sequence", [1, None])
def test_duplicate_has_no_second_effect_even_after_its_row_is_purged(tally, sequence):
    message = cloud_event(order_created(ORDER), ORDER, sequence, id="any string will do")
    tally.deliver(message, message)
    tally.deliver(message)
    tally.call(lambda _: purge_batch(tally.database, 0))
    assert tally.inbox_states() == []
    tally.deliver(message)
    assert tally.sql("SELECT * FROM tally") == [("any string will do",)]


def test_one_id_from_two_sources_is_two_events(tally):
    tally.deliver(*(cloud_event(order_created(ORDER), ORDER, None, id="1", source=name) for name in ("/a", "/b")))
    assert tally.inbox_states() == ["processed", "processed"]


@pytest.mark.parametrize(
    ("sku", "state", "error"),
    [
        ("RAISE", "retrying", "no good"),
        ("COMMIT", "failed", "must not commit"),
        ("HANG", "retrying", "longer than"),
        ("HANG-UP", "retrying", "terminating connection"),
    ],
)
def test_bad_handler_leaves_no_effect_and_holds_up_only_its_aggregate(tally, monkeypatch, sku, state, error):
    if sku == "HANG":
        monkeypatch.setattr(handlers, "HANDLER_SECONDS", 1.5)
    bad = cloud_event(order_created(ORDER, **{sku: 1}), "bad", 1)
    follower = cloud_event(order_created(ORDER), "bad", 2)
    tally.deliver(bad, follower, cloud_event(order_created(ORDER), "good", 1, id="good"))
    assert tally.sql("SELECT * FROM tally") == [("good",)]
    [(first, cause), (second, _)] = tally.sql(
        "SELECT state, last_error FROM inbox_messages WHERE subject = 'bad' ORDER BY sequence"
    )
    assert (first, second) == (state, "waiting")
    assert error in cause


def test_handler_that_outlasts_the_connections_patience_is_parked(tally, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 1.2)
    tally.deliver(cloud_event(order_created(ORDER, SILENT=1), ORDER, 1))
    assert tally.sql("SELECT state, attempts FROM inbox_messages") == [("retrying", 0)]


def test_type_with_no_handler_is_ignored_and_advances_the_position(warehouse):
    warehouse.deliver(CREATED, cloud_event(order_created(ORDER), ORDER, 2, type="order.noted.v1"))
    warehouse.deliver(cloud_event(OrderCancelRequested(order_id=ORDER), ORDER, 3))
    assert sorted(warehouse.inbox_states()) == ["ignored", "processed", "processed"]


def test_unknown_version_fails_but_unknown_fields_do_not(warehouse):
    data = order_created(ORDER).model_dump(mode="json") | {"gift": True}
    warehouse.deliver(cloud_event(order_created(ORDER), ORDER, 1, data=data, colour="red"))
    warehouse.deliver(cloud_event(order_created(new_id()), "other", 1, type="order.created.v2"))
    assert warehouse.inbox_states() == ["processed", "failed"]


def test_other_id_at_a_used_sequence_is_kept_for_an_operator(tally):
    for event_id in ("before", "after a restore"):
        tally.deliver(cloud_event(order_created(ORDER), ORDER, 1, id=event_id))
    assert tally.inbox_states() == ["processed", "failed"]
    tally.call(lambda _: repairs.retry_failed(tally.database, None, None))
    tally.deliver()
    assert tally.sql("SELECT * FROM tally") == [("before",), ("after a restore",)]


def test_long_run_of_waiting_events_is_applied_in_order(tally):
    messages = [cloud_event(order_created(ORDER), ORDER, number, id=str(number)) for number in range(1, 251)]
    tally.deliver(*reversed(messages[1:]))
    tally.deliver(messages[0])
    assert tally.sql("SELECT event_id::int FROM tally") == [(number,) for number in range(1, 251)]


def test_stray_sequence_is_discarded_without_giving_up_the_real_events(tally):
    tally.deliver(cloud_event(order_created(ORDER), ORDER, 2, id="stray"))
    [(row_id,)] = tally.sql("SELECT id FROM inbox_messages")
    tally.call(lambda session: repairs.discard(session, row_id, "operator", stray=True))
    tally.deliver(*(cloud_event(order_created(ORDER), ORDER, number, id=str(number)) for number in (1, 2)))
    assert tally.sql("SELECT * FROM tally") == [("1",), ("2",)]


def test_cancel_for_an_unknown_order_stops_a_late_creation(warehouse):
    warehouse.deliver(cloud_event(OrderCancelRequested(order_id=ORDER), ORDER, None), CREATED)
    assert replies(warehouse) == ["reservation.released.v1"]
    assert warehouse.sql("SELECT reserved FROM stock") == [(0,)]


def test_answer_for_an_unknown_order_is_kept_as_failed(harness):
    orders = harness("orders")
    orders.deliver(cloud_event(ReservationConfirmed(order_id=ORDER), ORDER))
    assert orders.sql("SELECT state, last_error ~ 'no order' FROM inbox_messages") == [("failed", True)]
