import re

import httpx
import pytest
import yaml

from shared.testing.binaries import system_program
from shared.testing.ports import free_port, is_listening
from shared.testing.processes import Process
from shared.testing.waiting import until
from tests.support import ROOT, run

RULES = ROOT / "deploy/prometheus"


def test_age_comes_from_the_table_and_callers_cannot_invent_labels(scene):
    [orders] = scene.start("orders", relay_mode="off")
    assert orders.metric("outbox_oldest_unpublished_age_seconds") == 0
    [order_id] = scene.place(orders)
    scene.sql("orders", "UPDATE outbox_messages SET created_at = now() - interval '1 hour'")
    orders.get(f"/orders/{order_id}")
    orders.http.request("PURGE", "/invented")
    assert orders.metric("outbox_oldest_unpublished_age_seconds") >= 3600
    assert orders.metric("outbox_pending_messages") == 1
    page = orders.http.get("/metrics", headers={"Authorization": ""}).text
    assert 'route="/orders/{id}"' in page
    assert not re.search(f"{order_id}|invented|PURGE", page)


def test_rules_pass_their_own_tests():
    promtool, environment = system_program("promtool", "prometheus")
    assert "SUCCESS" in run(promtool, "test", "rules", "alerts.test.yml", cwd=RULES, env=environment).stdout
    run(promtool, "check", "config", "prometheus.yml", cwd=RULES, env=environment)


def test_each_rule_reads_real_metrics_and_points_into_the_runbook(scene):
    [orders] = scene.start("orders")
    headings = re.findall(r"^#+ (.+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    anchors = {"docs/runbook.md#" + heading.lower().replace(" ", "-") for heading in headings}
    for rule in yaml.safe_load((RULES / "alerts.yml").read_text())["groups"][0]["rules"]:
        assert rule["annotations"]["runbook"] in anchors
        for name in re.findall(r"(?:outbox|inbox|broker)_\w+", rule["expr"]):
            # A scrape leaves out what the broker does not answer at once.
            until(f"a scrape with {name}", lambda name=name: orders.metric(name) is not None)


@pytest.fixture
def prometheus(tmp_path):
    def start(replica):
        config = yaml.safe_load((RULES / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(RULES / "alerts.yml")]
        del config["scrape_configs"][0]["static_configs"][1:]
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{replica.port}"]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        server.spawn()
        server.wait_until("Prometheus to listen", lambda: is_listening(port))
        return f"http://127.0.0.1:{port}"

    (program, environment), port = system_program("prometheus", "prometheus"), free_port()
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    server = Process([program, *options], tmp_path / "prometheus.log", environment)
    yield start
    server.kill()


def test_age_alert_fires_in_a_broker_outage_and_clears_after_it(scene, prometheus):
    network, broker_url = scene.broker_proxy()
    network.refusing = True
    [orders] = scene.start("orders", broker_url=broker_url)
    url = prometheus(orders)

    def firing():
        response = httpx.get(f"{url}/api/v1/alerts", trust_env=False)
        alerts = response.json()["data"]["alerts"] if response.is_success else []
        return [each["labels"]["alertname"] for each in alerts if each["state"] == "firing"]

    scene.place(orders)
    # Saves waiting out the rule's minute.
    scene.sql("orders", "UPDATE outbox_messages SET created_at = created_at - interval '55 s'")
    assert until("the alert", firing) == ["OutboxOldestUnpublished"]
    network.refusing = False
    until("the alert to clear", lambda: not firing())
