"""Two histories in one database: that of `shared`, then the service's."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import psycopg
import pytest

from shared.migrations import schema
from shared.testing.postgres import query
from shared.testing.waiting import until
from tests.shared.lab import SENDER
from tests.shared.migrations.support import layout, migrate_with_a_cut_after_each_step
from tests.support import insert_event, orderflow, run

NEWEST = [(schema.SHARED.read().get_current_head(),)]
CONNECTED = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'sender'"
WAITING = "SELECT waitstart FROM pg_locks WHERE waitstart IS NOT NULL AND locktype = %s"


@pytest.fixture
def url(empty_url):
    return empty_url


def as_first_released(url):
    query(url, import_module("shared.migrations.versions.0001_outbox_and_inbox")._TABLES)
    query(url, "CREATE TABLE alembic_version (version_num varchar(32) PRIMARY KEY)")
    query(url, "INSERT INTO alembic_version VALUES ('0001')")
    query(
        url, "INSERT INTO outbox_messages (id, type, subject, payload) VALUES (gen_random_uuid(), 'a.b', 'kept', '{}')"
    )


def test_database_of_the_first_release_keeps_its_rows(url):
    as_first_released(url)
    assert schema.migrate(SENDER, url) == "0001"
    assert query(url, "SELECT * FROM shared_version") == NEWEST
    assert query(url, "SELECT subject, replay_to FROM outbox_messages") == [("kept", None)]


def test_shared_needs_nothing_from_the_projects_migrations(url, tmp_path):
    script = "import sys; sys.modules['migrations'] = None; from orderflow.cli import app; app(['migrate', 'sender'])"
    run(sys.executable, "-c", script, cwd=tmp_path, env={"SENDER_DATABASE_URL": url})
    assert query(url, "SELECT * FROM shared_version") == NEWEST


def test_racing_migrations_all_succeed(url, tmp_path):
    query(url, "ALTER DATABASE sender SET default_transaction_isolation = 'repeatable read'")
    env = {"SENDER_DATABASE_URL": url}
    with ThreadPoolExecutor() as pool:
        with psycopg.connect(url) as other:
            other.execute("SELECT pg_advisory_xact_lock(%s)", [schema._MIGRATION_LOCK])
            racers = [pool.submit(orderflow, "migrate", "sender", cwd=tmp_path, env=env) for _ in range(2)]
            until("both to be at the start", lambda: query(url, CONNECTED) == [(4,)])
        assert [(each.result().returncode, each.result().stderr) for each in racers] == [(0, "")] * 2
    assert query(url, "SELECT * FROM shared_version") == NEWEST


def test_migration_gives_way_to_a_handler_and_tries_again(url):
    as_first_released(url)
    with ThreadPoolExecutor() as pool:
        with psycopg.connect(url) as handler:
            handler.execute("LOCK inbox_messages IN ROW EXCLUSIVE MODE")
            migration = pool.submit(schema.migrate, SENDER, url)
            first = until("it to wait", lambda: query(url, WAITING, "relation"))
            handler.execute("UPDATE outbox_messages SET attempts = 1")
            until("another try", lambda: query(url, WAITING, "relation") not in ([], first), seconds=15)
        assert migration.result() == "0001"


def test_shared_revisions_finish_by_themselves_after_a_kill_at_any_step(database_server, url, monkeypatch):
    assert migrate_with_a_cut_after_each_step(SENDER, url, monkeypatch) > 15
    after_cuts = layout(url)
    database_server.reset_database(SENDER)
    assert after_cuts == layout(url)


def test_service_is_ready_when_both_histories_are_its_own_or_newer(deployment, url):
    [sender] = deployment.start("sender")
    assert sender.http.get("/readyz").status_code == 503
    assert sender.http.post("/notebooks/one", json={"name": "early"}).status_code == 503

    schema.migrate(SENDER, url)
    until("it to be ready", lambda: sender.answers("/readyz"))
    for table in ("shared_version", "alembic_version"):
        query(url, f"DELETE FROM {table}")
        until(
            f"{table} to be missed", lambda: sender.http.get("/readyz").json().get("type") == "/problems/not-migrated"
        )
        query(url, f"INSERT INTO {table} VALUES ('0000aa')")
        until("it to be ready", lambda: sender.answers("/readyz"))
    assert schema.migrate(SENDER, url) == "0000aa"


def test_another_services_database_is_refused(deployment):
    url = deployment.servers.database_url(SENDER)
    done = orderflow("migrate", "receiver", cwd=deployment.logs, env={"RECEIVER_DATABASE_URL": url})
    assert done.returncode == 1
    assert "names the database of sender" in done.stderr

    insert_event(deployment, "1", 1, kind="note.written.v1", service="sender")
    [receiver] = deployment.start("receiver", database_url=url)
    assert receiver.http.get("/readyz").json()["type"] == "/problems/wrong-database"
    receiver.wait_until("the relay", lambda: any(each["task"] == "relay" for each in receiver.logged("interrupted")))
    assert query(url, "SELECT state FROM outbox_messages") == [("pending",)]
