import json

from orderflow.drills.scene import WAREHOUSE
from shared.ids import new_id
from shared.testing.harness import cloud_event
from shared.testing.waiting import until
from tests.support import order_created


def message(**attributes):
    order_id = new_id()
    return cloud_event(order_created(order_id), order_id, 1, **attributes)


def with_data(field, text):
    return message().replace(
        json.dumps({field: {"quantity": 1, "customer_id": "c-1"}[field]})[1:-1].encode(), f'"{field}": {text}'.encode()
    )


def test_each_bad_message_is_kept_and_those_behind_it_flow(scene):
    failing = [
        *(
            with_data("quantity", text)
            for text in ("2147483648", 10**30, "-1", "0", "1.5", "true", "null", "NaN", "1e999")
        ),
        with_data("customer_id", '"\\u0000"'),
        message(data=None),
        message(data="text"),
    ]
    unstorable = [
        *(message(**{name: text}) for name in ("id", "subject", "source", "type") for text in ("\x00", "\ud800", "")),
        *(message(aggregateseq=number) for number in (0, 2**63, 1.5, "1")),
        with_data("customer_id", '"\\ud800"'),
        with_data("customer_id", "[" * 1000 + "]" * 1000),
        message(subject=None),
        message(padding="x" * 2**21),
        message()[:50],
        b"[" * 100_000,
        b"\xff\xfe",
        b"null",
        b"",
    ]
    unusual = [
        b"\xef\xbb\xbf" + message().replace(b", ", b",\r\n"),
        message(id="x" * 10_000),
        message(time="yesterday", traceparent=7),
        message(note="\x00"),
    ]
    scene.stock(MUG=100)
    [warehouse] = scene.start("warehouse")
    scene.await_consumers("warehouse")
    broker = scene.servers.broker
    broker.publish("order.created.v1", [*failing, *unstorable, *unusual, message()])

    until(
        "every message to be dealt with",
        lambda: (
            scene.count("warehouse", "inbox_messages") + broker.depth(WAREHOUSE.dead_letter_queue)
            == len(failing + unstorable + unusual) + 1
        ),
    )
    assert scene.count("warehouse", "reservations WHERE status = 'reserved'") == len(unusual) + 1
    assert len(warehouse.get("/ops/inbox", state="failed")["items"]) == len(failing)
    assert len(warehouse.get("/ops/dead-letters")["items"]) == len(unstorable)
    assert not warehouse.logged("interrupted")
