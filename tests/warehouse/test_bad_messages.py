import re

from shared.ids import new_id
from shared.testing.harness import cloud_event
from tests.system.shop import order_created


def message(**attributes):
    order_id = new_id()
    return cloud_event(order_created(order_id), order_id, 1, **attributes)


def with_data(field, text):
    return re.sub(f'"{field}":[^,]*'.encode(), lambda _: f'"{field}":{text}'.encode(), message())


def test_each_order_that_breaks_its_contract_is_kept_and_those_behind_it_flow(scene):
    failing = [
        *(
            with_data("quantity", text)
            for text in ("2147483648", 10**30, "-1", "0", "1.5", "true", "null", "NaN", "1e999")
        ),
        with_data("customer_id", '"\\u0000"'),
        message(data=None),
        message(data="text"),
    ]
    scene.stock(MUG=100)
    [warehouse] = scene.start("warehouse")
    scene.await_consumers("warehouse")
    scene.servers.broker.publish("order.created.v1", [*failing, message()])

    scene.await_rows("warehouse", "inbox_messages WHERE state IN ('failed', 'processed')", len(failing) + 1)
    assert scene.count("warehouse", "reservations WHERE status = 'reserved'") == 1
    assert len(warehouse.get("/ops/inbox", state="failed")["items"]) == len(failing)
    assert not warehouse.logged("interrupted")
