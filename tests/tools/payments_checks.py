"""The payments service of the last release's guide, with a stand-in provider. test_forking.py runs this in its copy."""

import hmac
import json
import threading
from datetime import timedelta
from itertools import permutations
from uuid import uuid4

import pytest

from orderflow.shop.drills.scene import order_body
from shared.contracts.reservations import ReservationConfirmed, ReservationReleased
from shared.testing.harness import cloud_event
from shared.testing.waiting import until
from tests.support import web_server
from tests.system.shop import order_created

KEY = "provider-key"


class Provider:
    """Acts once for each key. While `answering` is clear, it acts and keeps the caller waiting."""

    def __init__(self):
        self.calls, self.acts, self.answering = 0, {}, threading.Event()
        self.answering.set()

    def __call__(self, headers, body):
        self.acts.setdefault(headers["Idempotency-Key"], (headers["request-path"], json.loads(body)["id"]))
        self.calls += 1
        self.answering.wait(60)
        return 200, b""


@pytest.fixture
def provider():
    stand_in = Provider()
    with web_server(stand_in) as url:
        stand_in.settings = {"provider_url": url, "provider_key": KEY}
        yield stand_in
        stand_in.answering.set()


def report_charge(payments, order_id, key=KEY):
    body = json.dumps({"id": order_id}).encode()
    headers = {"X-Signature": hmac.new(key.encode(), body, "sha256").hexdigest(), "Authorization": ""}
    headers["Content-Type"] = "application/json"
    return payments.http.post("/webhooks/charged", content=body, headers=headers).status_code


def test_customer_is_charged_once_across_a_kill_and_refunded_once(deployment, provider):
    payments = deployment.spawn("payments", **provider.settings)
    orders, _ = deployment.start("orders", "warehouse")
    until("it to have joined", lambda: deployment.count("payments", "inbox_starts"))
    deployment.sql("warehouse", "INSERT INTO stock VALUES ('MUG', 10, 0)")

    def endings():
        rows = deployment.sql("payments", "SELECT payload->>'status' FROM outbox_messages ORDER BY created_at")
        return [status for (status,) in rows]

    def calls_are_done():
        return not deployment.count("payments", "worker_jobs WHERE type LIKE 'call%' AND finished_at IS NULL")

    provider.answering.clear()
    order_id = orders.post("/orders", order_body())["id"]
    until("the charge", lambda: provider.calls)
    payments.kill()
    provider.answering.set()
    deployment.sql("payments", "UPDATE worker_jobs SET leased_until = now() WHERE state = 'running'")  # Time passes.
    payments.start()
    until("the charge to be repeated", calls_are_done)
    assert (provider.calls, list(provider.acts.values())) == (2, [("/charges", order_id)])

    assert (report_charge(payments, order_id, key="another key"), endings()) == (403, [])
    assert report_charge(payments, "no id") == 422
    assert [report_charge(payments, order_id) for _ in range(2)] == [204, 204]
    assert endings() == ["paid"]

    orders.post(f"/orders/{order_id}/cancel")
    until("the refund", lambda: endings() == ["paid", "cancelled"] and calls_are_done())
    late = str(uuid4())
    deployment.sql(
        "payments", "INSERT INTO payment (id, event_count, status, charged) VALUES (%s, 0, 'expired', false)", late
    )
    assert [report_charge(payments, each) for each in (order_id, late, late)] == [204] * 3
    until("the late charge to go back", calls_are_done)
    assert list(provider.acts.values())[1:] == [("/refunds", order_id), ("/refunds", late)]


def test_one_charge_whichever_producer_is_heard_first_and_none_after_a_cancel(harness, provider):
    payments, charged = harness("payments", **provider.settings), []
    for turns in permutations(range(2)):
        for cancelled in (False, True):
            order_id = uuid4()
            messages = [
                cloud_event(each, order_id)
                for each in (order_created(order_id), ReservationConfirmed(order_id=order_id))
            ]
            for turn in turns:
                payments.deliver(messages[turn])
            if cancelled:
                payments.deliver(cloud_event(ReservationReleased(order_id=order_id), order_id, 2))
            else:
                charged.append(("/charges", str(order_id)))
    payments.advance(timedelta(seconds=1))
    assert sorted(provider.acts.values()) == sorted(charged)
    payments.advance(timedelta(minutes=15))
    assert [event.data["status"] for event in payments.outbox()] == ["cancelled"] * 2 + ["expired"] * 2
