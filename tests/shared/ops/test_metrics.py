import asyncio
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import psycopg
import pytest
import yaml
from psycopg.types.json import Jsonb
from yarl import URL

from shared.ids import new_id
from shared.ops import reasons, scrape, status
from shared.ops.broker_status import of_broker
from shared.testing.binaries import system_program
from shared.testing.ports import LOOPBACK
from shared.testing.waiting import until
from tests.prometheus import RULES, scraping
from tests.shared.lab import RECEIVER, SENDER
from tests.support import ROOT, insert_event, problem, run

AGE = "outbox_oldest_unpublished_age_seconds"
_ADD_CHORE = "INSERT INTO worker_jobs (id, type, payload, run_at) VALUES (gen_random_uuid(), 'chore.v1', %s, now())"
SNAPSHOT = "database_oldest_snapshot_age_seconds"


def test_age_comes_from_the_table_and_a_replay_has_an_age_of_its_own(pair):
    receiver = pair.receiver
    pair.write("old")
    pair.await_rows("receiver", "outbox_messages WHERE state = 'published'")
    pair.sql("receiver", "UPDATE outbox_messages SET created_at = now() - interval '1 day'")
    pair.cut(pair.broker_link)
    assert receiver.post("/ops/outbox/replay", {"since": "2020-01-01T00:00:00Z"}) == {"count": 1}
    assert (receiver.metric(AGE), receiver.metric("outbox_replaying_messages")) == (0, 1)
    assert 0 < receiver.metric("outbox_oldest_replay_age_seconds") < 3600

    insert_event(pair, "new", 1, None, "receipt.other.v1", "receiver")
    pair.sql("receiver", "UPDATE outbox_messages SET created_at = now() - interval '1 hour' WHERE subject = 'new'")
    assert 3600 <= receiver.metric(AGE) < 7200
    assert (receiver.metric("outbox_pending_messages"), receiver.metric("broker_up")) == (2, 0)


def test_large_replay_is_not_taken_for_an_old_backlog(pair):
    pair.cut(pair.broker_link)
    pair.sql(
        "receiver",
        "INSERT INTO outbox_messages (id, type, subject, payload, created_at, published_at) SELECT gen_random_uuid(),"
        " 'receipt.other.v1', n, '{}', now() - interval '1 day', now() FROM generate_series(0, %s) AS n",
        status.LARGE_COUNT,
    )
    count = pair.receiver.post("/ops/outbox/replay", {"since": "2020-01-01T00:00:00Z"})["count"]
    assert (pair.receiver.metric(AGE), pair.receiver.metric("outbox_replaying_messages")) == (0, count)
    pair.sql("receiver", "DELETE FROM outbox_messages")


def test_callers_cannot_invent_labels(pair):
    pair.write("secret")
    pair.sender.http.request("PURGE", "/invented")
    page = pair.sender.http.get("/metrics", headers={"Authorization": ""}).text
    assert 'route="/notebooks/{subject}"' in page
    assert not re.search("secret|invented|PURGE", page)


def test_job_of_an_unknown_type_shows_as_due_and_later_jobs_are_not_read(pair):
    pair.sql(
        "receiver",
        "INSERT INTO worker_jobs (id, type, payload, run_at) SELECT gen_random_uuid(), 'later.v' || mod(n, 3), '{}',"
        " now() + interval '1 day' + n * interval '1 s' FROM generate_series(1, 30000) AS n; ANALYZE worker_jobs",
    )
    assert pair.receiver.metric("jobs_oldest_due_age_seconds") == 0
    due, _ = pair.add_job("scheduled", "-1 hour"), pair.add_job("failed", "-1 day")
    assert 3600 <= pair.receiver.metric("jobs_oldest_due_age_seconds") < 7200
    assert pair.receiver.metric("jobs_failed") == 1
    assert pair.receiver.get("/ops/status")["jobs"]["scheduled"] == 30002  # With the schedule's next tick.
    assert [job["id"] for job in pair.receiver.get("/ops/jobs", due="true")["items"]] == [due]
    statement = reasons.TALLIES["jobs"] % {"with_later": "false"}
    [([plan],)] = pair.sql("receiver", f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}")
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < 100


def test_job_has_been_retrying_since_its_first_failure_even_while_it_runs_again(pair):
    def jobs():
        return pair.receiver.get("/ops/status")["jobs"]

    pair.add_job("running")
    pair.sql("receiver", "UPDATE worker_jobs SET created_at = now() - interval '1 day' WHERE key IS NULL")
    assert (jobs()["running"], jobs()["retrying"], jobs()["oldest_retrying_age_seconds"]) == (1, 0, 0)
    failure = "attempts = 1, last_error = 'Down', retrying_since = now() - interval '1 hour'"
    pair.sql("receiver", f"UPDATE worker_jobs SET {failure} WHERE key IS NULL")
    assert 3600 <= pair.receiver.metric("jobs_oldest_retrying_age_seconds") < 7200
    pair.sql("receiver", "UPDATE worker_jobs SET state = 'retrying' WHERE key IS NULL")
    assert (pair.receiver.metric("jobs_running"), pair.receiver.metric("jobs_retrying")) == (0, 1)
    assert 3600 <= jobs()["oldest_retrying_age_seconds"] < 7200


@contextmanager
def paused_two_hours_ago(pair, **types):
    for kind, name in types.items():
        pair.sql(
            "receiver",
            "INSERT INTO work_types (kind, type, version, paused_at, paused_by)"
            " VALUES (%s, %s, '', now() - interval '2 hours', 'operator')",
            *(kind, name),
        )
    try:
        yield
    finally:
        pair.sql("receiver", "DELETE FROM work_types WHERE type = ANY (%s)", list(types.values()))


def test_paused_work_is_counted_by_its_reason_but_has_no_age(pair):
    pair.add_job("scheduled", "-9 hours", "paused.v1")
    with paused_two_hours_ago(pair, jobs="paused.v1"):
        now = pair.receiver.get("/ops/status")["jobs"]
        assert (now["paused"], now["pauses"][0]["paused_by"]) == (["paused.v1"], "operator")
        assert round(pair.receiver.metric('jobs_paused_seconds{type="paused.v1"}') / 3600) == 2
        assert pair.receiver.metric('jobs_unfinished{reason="paused"}') == 1
        assert pair.receiver.metric("jobs_oldest_due_age_seconds") == 0
    assert round(pair.receiver.metric("jobs_oldest_due_age_seconds") / 3600) == 9
    assert pair.receiver.metric('jobs_paused_seconds{type="paused.v1"}') is None


def test_busy_database_is_up_and_an_absent_one_is_down(pair):
    receiver = pair.receiver
    with psycopg.connect(pair.servers.database_url(RECEIVER)) as migration:
        migration.execute("LOCK outbox_messages")
        page = receiver.http.get("/metrics").text
    assert "\ndatabase_up 1.0" in page
    assert AGE not in page
    pair.cut(pair.database_link)
    assert (receiver.metric("database_up"), receiver.metric(AGE)) == (0, None)


def while_each_turn_takes(seconds, ask, broker):
    runtime = SimpleNamespace(
        service=RECEIVER, settings=SimpleNamespace(broker_url=True, broker_urls=[URL(broker.url())])
    )

    async def busy():
        asking = asyncio.create_task(ask(runtime))
        while not asking.done():
            time.sleep(seconds)  # noqa: ASYNC251
            await asyncio.sleep(0)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        return asking.result()

    return asyncio.run(busy())


def test_busy_process_does_not_call_the_broker_down(pair):
    status = while_each_turn_takes(0.04, of_broker, pair.servers.broker)
    assert (status.connected, status.unknown) == (True, False)


def test_process_too_busy_to_reach_the_broker_stops_asking_and_says_nothing_of_it(pair, monkeypatch):
    monkeypatch.setattr("shared.ops.broker_status.BUSY_BROKER_STATUS_SECONDS", 0.1)
    status = while_each_turn_takes(0.04, of_broker, pair.servers.broker)
    assert (status.connected, status.unknown, status.too_busy) == (False, True, True)
    assert while_each_turn_takes(0.04, scrape._read_broker, pair.servers.broker) == []


def test_silent_broker_is_unknown_and_one_that_refuses_is_down(pair):
    pair.broker_link.holding_requests = True
    try:
        silent, gauge = pair.receiver.get("/ops/status")["broker"], pair.receiver.metric("broker_up")
    finally:
        pair.broker_link.holding_requests = False
    assert (silent["connected"], silent["unknown"], silent["queued"], gauge) == (False, True, None, 0)
    pair.cut(pair.broker_link)
    refusing = pair.receiver.get("/ops/status")["broker"]
    assert (refusing["connected"], refusing["unknown"]) == (False, False)


@pytest.mark.parametrize(("path", "expected"), [("/readyz", b'"ok"'), ("/metrics", b"\noutbox_pending_messages 0")])
def test_one_reading_serves_a_crowd_with_no_token(pair, path, expected):
    async def ask():
        reader, writer = await asyncio.open_connection(LOOPBACK, pair.receiver.port)
        writer.write(f"GET {path} HTTP/1.1\r\nHost: receiver\r\nConnection: close\r\n\r\n".encode())
        with closing(writer):
            return await reader.read()

    async def crowd():
        return await asyncio.gather(*(ask() for _ in range(300)))

    # At this distance, a reading for each would leave most of them without a connection in time.
    pair.database_link.answer_delay = 0.02
    try:
        answers = asyncio.run(crowd())
    finally:
        pair.database_link.answer_delay = 0
    assert sum(answer.startswith(b"HTTP/1.1 200") and expected in answer for answer in answers) == 300


@pytest.mark.parametrize("role", ["receiver", "postgres"])
def test_long_snapshot_has_an_age_even_if_its_start_is_hidden_from_the_service(pair, role):
    with psycopg.connect(pair.servers.postgres.url("receiver", user=role)) as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        began = time.monotonic()
        report.execute("SELECT FROM effects")
        pair.sql("receiver", "INSERT INTO notebooks VALUES ('since', 0)")
        until("the age to grow", lambda: pair.receiver.metric(SNAPSHOT) > 0.5, 10)
        assert pair.receiver.metric(SNAPSHOT) < time.monotonic() - began + 1
        # It holds back nothing in another database.
        until("the sender to be clear", lambda: pair.sender.metric(SNAPSHOT) == 0, 10)
    until("the age to fall", lambda: pair.receiver.metric(SNAPSHOT) == 0, 10)


def test_status_and_metrics_answer_while_requests_hold_every_connection(pair):
    sender = pair.spawn("sender", database_pool_size=1, consumer_enabled=False).ready()
    with psycopg.connect(pair.servers.database_url(SENDER)) as holder, ThreadPoolExecutor(8) as threads:
        holder.execute("LOCK notebooks")
        writes = [threads.submit(sender.http.post, "/notebooks/held", json={"name": "n"}) for _ in range(8)]
        until("a request to hold the pool", lambda: pair.count("sender", "pg_locks WHERE NOT granted"))
        assert (sender.metric("database_up"), sender.get("/ops/status")["outbox"]["pending"]) == (1, 0)
        assert not all(write.done() for write in writes)
        holder.rollback()
    sender.kill()


def test_rules_pass_their_own_tests():
    promtool, environment = system_program("promtool", "prometheus")
    assert "SUCCESS" in run(promtool, "test", "rules", "alerts.test.yml", cwd=RULES, env=environment).stdout
    run(promtool, "check", "config", "prometheus.yml", cwd=RULES, env=environment)


def test_each_rule_reads_real_metrics_and_points_into_the_runbook(pair):
    headings = re.findall(r"^#+ (.+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    anchors = {"docs/runbook.md#" + heading.lower().replace(" ", "-") for heading in headings}
    for rule in yaml.safe_load((RULES / "alerts.yml").read_text())["groups"][0]["rules"]:
        assert rule["annotations"]["runbook"] in anchors
        for name in re.findall(r"(?:outbox|inbox|broker|database|jobs|http)_(?!paused)\w+", rule["expr"]):
            # A scrape leaves out what the broker does not answer at once.
            until(f"a scrape with {name}", lambda name=name: pair.sender.metric(name) is not None)


def test_age_alert_fires_in_a_broker_outage_and_clears_after_it(pair, tmp_path):
    pair.cut(pair.broker_link)
    insert_event(pair, "late", 1, None, "receipt.other.v1", "receiver")
    # Saves waiting out the rule's minute.
    pair.sql("receiver", "UPDATE outbox_messages SET created_at = created_at - interval '59 s'")
    with scraping(tmp_path, pair.receiver) as prometheus:
        assert until("the alert", prometheus.firing) == {("receiver", "OutboxOldestUnpublished")}
        pair.broker_link.refusing = False
        until("the alert to clear", lambda: not prometheus.firing())


@contextmanager
def full_disk(pair):
    """As the server reports one: by its code, and with the name of a file that differs from row to row."""
    pair.sql(
        "sender",
        """CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE disk_full USING MESSAGE = 'could not extend file ' || random() || ': No space left on device';
        END $$; CREATE TRIGGER no_space BEFORE INSERT ON outbox_messages EXECUTE FUNCTION no_space()""",
    )
    try:
        yield
    finally:
        pair.sql("sender", "DROP FUNCTION no_space CASCADE")


def test_full_disk_is_named_by_an_alert_and_logged_once(pair, tmp_path):
    with scraping(tmp_path, pair.sender) as prometheus, full_disk(pair):
        until("a scrape", lambda: prometheus.query("database_disk_full_errors_total"))
        for _ in range(20):
            problem(pair.sender.http.post("/notebooks/full", json={"name": "n"}), 503)
        assert until("the alert", prometheus.firing) == {("sender", "DatabaseDiskFull")}
    assert pair.sender.metric("database_disk_full_errors_total") == 20
    assert pair.sender.log.read_text().count("No space left on device") == 1
    pair.write("full")
    pair.await_rows("sender", "inbox_messages WHERE state = 'processed'")


def test_each_panel_of_the_dashboard_gets_figures_and_a_forgotten_pause_fires(pair, tmp_path):
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] if panel["type"] != "row" for target in panel["targets"]]
    empty = {target["expr"]: set(re.findall(r"{{(\w+)}}", target["legendFormat"])) for target in targets}
    assert len(empty) == len(targets) > 0

    def work_and_look():
        pair.write("seen", str(new_id()))
        pair.sql("receiver", _ADD_CHORE, Jsonb({"name": str(new_id())}))
        for expression, legend in list(empty.items()):
            query = expression.replace("$service", "(sender|receiver)").replace("$__rate_interval", "1m")
            if any(math.isfinite(value) and legend <= labels.keys() for labels, value in prometheus.query(query)):
                del empty[expression]
        return not empty

    with (
        paused_two_hours_ago(pair, inbox="note.paused.v1", jobs="paused.v1"),
        scraping(tmp_path, pair.sender, pair.receiver) as prometheus,
    ):
        with suppress(TimeoutError):
            until("every panel to have figures", work_and_look)
        assert list(empty) == []
        forgotten = prometheus.query('ALERTS{alertname="PauseForgotten", alertstate="firing", service="receiver"}')
    assert {labels["type"] for labels, _ in forgotten} == {"note.paused.v1", "paused.v1"}
