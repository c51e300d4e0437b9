from functools import partial

import pytest

from orderflow.shop.drills.scene import order_body
from orderflow.shop.drills.shop import Shop, status
from shared.testing.waiting import until
from tests.prometheus import scraping


@pytest.mark.slow
def test_receiver_that_answers_500_for_fifty_orders_sets_off_an_alert_until_it_recovers(deployment, tmp_path):
    with Shop() as shop:
        shop.answer = status(500)
        [orders] = deployment.start("orders", **shop.settings)
        with scraping(tmp_path, orders) as prometheus:
            for _ in range(50):
                orders.post(f"/orders/{orders.post('/orders', order_body())['id']}/cancel")
            until(
                "each to have failed once", lambda: deployment.count("orders", "worker_jobs WHERE attempts > 0") == 50
            )
            assert prometheus.firing() == set()
            # Saves waiting out the rule's five minutes.
            deployment.sql("orders", "UPDATE worker_jobs SET retrying_since = retrying_since - interval '5 min'")
            assert until("the alert", prometheus.firing) == {("orders", "JobsKeepRetrying")}

            shop.answer = status(204)
            # The runbook's repair. It is repeated, since a call that was under way may yet fail.
            run_now = partial(orders.post, "/ops/jobs/retry", {"type": "tell_shop.v1", "state": "retrying"})
            until("the alert to clear", lambda: run_now() and not prometheus.firing())
            until("all to be done", lambda: deployment.count("orders", "worker_jobs WHERE state = 'done'") == 50)
