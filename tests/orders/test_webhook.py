import json
import os
import re
import threading
from base64 import b64encode
from datetime import timedelta
from email.utils import format_datetime

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from order_service import service
from order_service.schemas import OrderView
from order_service.settings import OrderSettings
from order_service.webhook import retry_after
from orderflow.shop.drills.scene import order_body
from orderflow.shop.drills.shop import Shop, status
from shared.contracts import reservations
from shared.contracts.services import SERVICES
from shared.settings import SettingsError
from shared.testing.harness import cloud_event
from shared.testing.waiting import until
from shared.values import now
from tests.orders.placing import place_order
from tests.support import web_server
from tests.tracker import LINES, Tracked

NOW = timedelta(0)


@pytest.fixture
def shop():
    with Shop() as started:
        yield started


@pytest.fixture
def orders(harness, shop):
    return harness("orders", **shop.settings)


def place(orders):
    return orders.call(lambda session: place_order(session, "顧客")).id


def reply(kind, order_id, sequence=1, **fields):
    return cloud_event(getattr(reservations, f"Reservation{kind}")(order_id=order_id, **fields), order_id, sequence)


def test_each_change_of_status_is_one_signed_message_with_the_order_as_it_was(orders, shop):
    expired, cancelled, rejected, shipped = ids = [place(orders) for _ in range(4)]
    for _ in range(2):
        orders.call(lambda session: service.cancel_order(session, cancelled, None))
    replies = [
        *(reply("Confirmed", each) for each in (expired, cancelled, shipped)),
        reply("Rejected", rejected, reason="MUG is short (98 of 2000)"),
        reply("Released", expired, 2, reason="expired"),
        reply("Released", cancelled, 2),
        reply("Shipped", shipped, 2),
    ]
    orders.deliver(*replies)
    orders.deliver(*replies)
    assert shop.calls == []
    orders.advance(NOW)

    messages = [Webhook(shop.settings["webhook_secret"]).verify(call.body, call.headers) for call in shop.calls]
    messages.sort(key=lambda each: each["timestamp"])
    assert {(each["type"], each["timestamp"] == each["data"]["updated_at"]) for each in messages} == {
        ("order.updated", True)
    }
    told = [[each["data"] for each in messages if each["data"]["id"] == str(order_id)] for order_id in ids]
    assert [[(each["status"], each["reason"]) for each in history] for history in told] == [
        [("reserved", None), ("cancelled", "expired")],
        [("cancelling", None), ("cancelled", None)],
        [("rejected", "MUG is short")],
        [("reserved", None), ("shipped", None)],
    ]
    stored = orders.call(lambda session: service.find_order(session, shipped, None))
    assert told[-1][-1] == json.loads(OrderView.model_validate(stored).model_dump_json())
    assert len({call.id for call in shop.calls}) == 7
    with pytest.raises(WebhookVerificationError):
        Webhook(shop.settings["webhook_secret"]).verify(shop.calls[0].body + b" ", shop.calls[0].headers)


def test_shop_that_fails_for_a_day_gets_the_same_message_afterwards(orders, shop):
    shop.answer = lambda request: None
    orders.deliver(reply("Confirmed", place(orders)))
    orders.advance(timedelta(hours=1))
    shop.answer = status(500)
    orders.advance(timedelta(days=1))
    assert orders.sql("SELECT state, last_error FROM worker_jobs") == [
        ("retrying", "WebhookError: the receiver answered 500")
    ]
    shop.answer = status(200)
    orders.advance(timedelta(days=1))
    assert orders.sql("SELECT state FROM worker_jobs") == [("done",)]
    assert len({(call.id, call.body) for call in shop.calls}) == 1


def test_each_of_several_secrets_signs(harness, shop):
    secrets = [f"whsec_{letter * 32}" for letter in "ABC"]
    orders = harness("orders", **shop.settings | {"webhook_secret": ", ".join(secrets[:2])})
    orders.deliver(reply("Confirmed", place(orders)))
    orders.advance(NOW)
    [call] = shop.calls
    assert [Webhook(each).verify(call.body, call.headers)["type"] for each in secrets[:2]] == ["order.updated"] * 2
    with pytest.raises(WebhookVerificationError):
        Webhook(secrets[2]).verify(call.body, call.headers)


def test_410_ends_the_tries_and_keeps_later_messages_until_an_operator_resumes(orders, shop):
    shop.answer = status(410)
    for _ in range(2):
        orders.deliver(reply("Confirmed", place(orders)))
        orders.advance(timedelta(days=1))
    assert (len(shop.calls), orders.job_states()) == (1, ["failed", "scheduled"])
    assert orders.sql("SELECT type FROM work_types WHERE paused_by ~ '410'") == [("tell_shop.v1",)]


@pytest.mark.parametrize("code", [429, 503])
def test_retry_after_is_obeyed_and_uses_no_attempt(orders, shop, code):
    def busy(request):
        request.send_response(code)
        request.send_header("Retry-After", "600")
        request.end_headers()

    shop.answer = busy
    for minutes in (4, 5):
        orders.deliver(reply("Confirmed", place(orders)))
        orders.advance(timedelta(minutes=minutes))
    assert (len(shop.calls), orders.sql("SELECT attempts FROM worker_jobs")) == (1, [(0,), (0,)])
    shop.answer = status(204)
    orders.advance(timedelta(minutes=2))
    assert (len(shop.calls), orders.job_states()) == (3, ["done", "done"])


def test_retry_after_is_seconds_or_a_date_within_bounds():
    second, day = timedelta(seconds=1), timedelta(days=1)
    assert [retry_after(each) for each in ("120", "0", "9" * 5000)] == [120 * second, second, day]
    dates = ("Sun, 06 Nov 1994 08:49:37 GMT", "Sun Nov  6 08:49:37 1994", "Fri, 31 Dec 9999 23:59:59 GMT")
    assert [retry_after(each) for each in dates] == [second, second, day]
    assert day / 4 < retry_after(format_datetime(now() + day / 2, usegmt=True)) <= day / 2
    unclear = ("", "soon", "-1", "1.5", "²", "nan", "Sun, 32 Nov 1994 08:49:37 GMT", f"6 Nov {'9' * 30} 08:49:37 GMT")
    assert {retry_after(each) for each in unclear} == {None}


@pytest.mark.parametrize(
    ("variables", "through_proxy"),
    [
        ({"ALL_PROXY": "socks4://{proxy}", "HTTPS_PROXY": "http://127.0.0.1:port", "NO_PROXY": "[::1"}, False),
        ({"HTTP_PROXY": "socks4://{proxy}"}, False),
        ({"HTTP_PROXY": "http://{proxy}", "ALL_PROXY": "socks4://{proxy}"}, True),
        ({"HTTP_PROXY": "http://{proxy}", "NO_PROXY": "127.0.0.1"}, False),
    ],
)
def test_only_a_proxy_that_can_be_used_is_used(harness, shop, monkeypatch, variables, through_proxy):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Shop() as proxy:
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(proxy=proxy.settings["webhook_url"].split("/")[2]))
        orders = harness("orders", **shop.settings)
        orders.deliver(reply("Confirmed", place(orders)))
        orders.advance(NOW)
    assert (len(proxy.calls), len(shop.calls)) == ((1, 0) if through_proxy else (0, 1))


def test_redirect_is_not_followed(orders, shop):
    with Shop() as elsewhere:

        def redirect(request):
            request.send_response(307)
            request.send_header("Location", elsewhere.settings["webhook_url"])
            request.end_headers()

        shop.answer = redirect
        orders.deliver(reply("Confirmed", place(orders)))
        orders.advance(NOW)
    assert elsewhere.calls == []
    assert orders.sql("SELECT state FROM worker_jobs") == [("retrying",)]


def test_2xx_with_a_body_that_never_ends_is_a_delivery(orders, shop):
    def babble(request):
        status(200)(request)
        while True:
            request.wfile.write(b"x" * 65536)

    shop.answer = babble
    orders.deliver(reply("Confirmed", place(orders)))
    orders.advance(NOW)
    assert orders.sql("SELECT state FROM worker_jobs") == [("done",)]


@pytest.mark.slow
def test_shop_that_hangs_holds_up_no_order_and_loses_nothing(scene, shop):
    scene.stock(MUG=100)
    over = threading.Event()
    shop.answer = lambda request: over.wait(60)
    url = shop.settings["webhook_url"].replace("//", "//shop:hunter2@") + "?token=hunter2"
    orders, _ = scene.start("orders", "warehouse", database_pool_size=2, **shop.settings | {"webhook_url": url})
    scene.place(orders, times=10)
    until("every worker to hang", lambda: len(shop.calls) >= 10)
    scene.await_status("reserved", scene.place(orders, times=10))
    assert not scene.count("orders", "worker_jobs WHERE state = 'done'")

    shop.answer = status(204)
    over.set()
    scene.await_jobs()
    assert shop.messages() == sorted((order_id, "reserved") for order_id in scene.accepted)
    assert "hunter2" not in orders.log.read_text() + str(scene.sql("orders", "SELECT * FROM worker_jobs"))


@pytest.mark.parametrize("sentry", LINES)
def test_failure_reaches_the_tracker_without_the_url_or_the_order(deployment, shop, sentry):
    calls = []

    def refuse(headers, _):
        calls.append((headers["request-path"], headers["authorization"]))
        return 500, b""

    with web_server(refuse) as url:
        secret_url = url.replace("://", "://shop:hush-1@") + "/hush-2?key=hush-3"
        tracked = Tracked(deployment, "orders", sentry, **shop.settings | {"webhook_url": secret_url})
        order = tracked.replica.post("/orders", order_body("HUSH-4"))
        tracked.replica.post(f"/orders/{order['id']}/cancel")
        until("the failure", lambda: tracked.replica.logged("job retrying"))
        events, everything = tracked.finish()
    assert calls[0] == ("/hush-2?key=hush-3", f"Basic {b64encode(b'shop:hush-1').decode()}")
    assert events[0]["exception"]["values"][-1]["value"] == "the receiver answered 500"
    assert re.findall(r"hush-\d", everything.lower()) == []


def test_without_the_setting_there_is_no_job(harness):
    orders = harness("orders")
    order_id = place(orders)
    orders.deliver(reply("Confirmed", order_id), reply("Shipped", order_id, 2))
    assert orders.sql("SELECT FROM worker_jobs") == []


@pytest.mark.parametrize(
    ("url", "secret", "cause"),
    [
        ("https://shop.example/hunter2", "", "ORDERS_WEBHOOK_SECRET: required"),
        ("https://shop.example", "whsec_hunter2", "ORDERS_WEBHOOK_SECRET: must be whsec_"),
        ("https://shop.example", "hunter2 is not base64, however long it goes on", "ORDERS_WEBHOOK_SECRET: must be"),
        ("https://shop.example", f"whsec_{'A' * 32},whsec_hunter2", "ORDERS_WEBHOOK_SECRET: must be"),
        ("https://shop.example", ",", "ORDERS_WEBHOOK_SECRET: must be"),
        ("shop.example/hunter2", "whsec_" + "A" * 32, "ORDERS_WEBHOOK_URL"),
    ],
)
def test_bad_setting_is_named_and_not_quoted(monkeypatch, tmp_path, url, secret, cause):
    monkeypatch.chdir(tmp_path)
    needed = {"DATABASE_URL": "postgres:///x", "BROKER_URL": "amqp://x", "JWT_SECRET": "s" * 32}
    for name, value in (needed | {"WEBHOOK_URL": url, "WEBHOOK_SECRET": secret}).items():
        monkeypatch.setenv(f"ORDERS_{name}", value)
    with pytest.raises(SettingsError, match=cause) as refusal:
        OrderSettings.load(SERVICES["orders"])
    assert "hunter2" not in str(refusal.value)
