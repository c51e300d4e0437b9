import json
import tempfile
import time
import tracemalloc
from datetime import datetime
from types import SimpleNamespace

import pytest

from orderflow.shop.audit import reconcile
from orderflow.shop.audit.reconcile import Audit
from orderflow.shop.drills.crashes import PUBLISHED
from orderflow.shop.drills.load import Load
from orderflow.shop.drills.scene import WAREHOUSE
from shared.testing.ports import free_port
from tests.support import insert_event, orderflow


def audit(scene, *options, **overrides):
    urls = {
        name: url
        for each in ("orders", "warehouse")
        for name, url in scene.variables(each).items()
        if "DATABASE" in name
    }
    return orderflow("audit", *options, cwd=scene.logs, env=urls | overrides)


@pytest.mark.slow
def test_purged_queue_is_found_and_the_printed_repair_mends_it(scene):
    scene.stock(MUG=10)
    [orders] = scene.start("orders")
    scene.place(orders, times=3)
    scene.await_rows("orders", PUBLISHED, 3)
    scene.servers.broker.purge(WAREHOUSE.queue)
    scene.start("warehouse")

    done = audit(scene, "--json", "--grace=1")
    missing = [each for each in json.loads(done.stdout)["differences"] if each["kind"] == "event-missing"]
    assert done.returncode == 1
    assert {(each["event_id"],) for each in missing} == set(scene.sql("orders", "SELECT id::text FROM outbox_messages"))

    path, body = missing[0]["repair"].partition("POST ")[2].split(" ", 1)
    orders.post(path, json.loads(body))
    done = audit(scene)
    assert (done.returncode, done.stdout) == (0, "Checked 3 orders: the databases agree.\n")


def test_difference_that_changes_its_kind_during_the_grace_period_is_still_reported(scene, monkeypatch):
    event_id = insert_event(scene, "1", 1)
    # Between two looks, the event is marked as published though nobody has it.
    clock = SimpleNamespace(
        monotonic=time.monotonic, sleep=lambda _: scene.sql("orders", "UPDATE outbox_messages SET published_at = now()")
    )
    monkeypatch.setattr(reconcile, "time", clock)
    assert [(each.kind, each.event_id) for each in scene.audit(grace=0.2)] == [("event-missing", event_id)]


def add_pending_events(scene, first, last):
    scene.sql(
        "orders",
        "INSERT INTO outbox_messages (id, type, subject, payload)"
        " SELECT gen_random_uuid(), 'order.noted.v1', lpad(n::text, 6, '0'), '{}'"
        " FROM generate_series(%s::int, %s) AS n",
        first,
        last,
    )


@pytest.mark.slow
def test_many_differences_need_no_temporary_folder_and_no_more_memory_than_a_few(scene, monkeypatch, tmp_path):
    def count_and_peak():
        urls = (scene.variables(name)[f"{name.upper()}_DATABASE_URL"] for name in ("orders", "warehouse"))
        tracemalloc.start()
        try:
            return sum(1 for _ in Audit(*urls).differences(0.1)), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr(reconcile, "WATCHED_SUBJECTS", 500)
    add_pending_events(scene, 1, 4000)
    few, memory_for_few = count_and_peak()
    add_pending_events(scene, 4001, 20000)
    many, memory_for_many = count_and_peak()
    assert (few, many) == (4000, 20000)
    assert memory_for_many < 1.5 * memory_for_few


def test_differences_beyond_those_that_are_watched_have_their_grace_period_too(scene, monkeypatch):
    add_pending_events(scene, 1, 7)
    settle = "DELETE FROM outbox_messages WHERE subject IN ('000002', '000005', '000006')"
    monkeypatch.setattr(reconcile, "WATCHED_SUBJECTS", 2)
    monkeypatch.setattr(
        reconcile, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: scene.sql("orders", settle))
    )
    assert [int(each.subject) for each in scene.audit(grace=0.2)] == [1, 3, 4, 7]


def test_repair_for_an_event_that_was_replayed_before_names_its_first_publishing(scene):
    insert_event(scene, "1", 1)
    [(first,)] = scene.sql(
        "orders",
        "UPDATE outbox_messages SET first_published_at = now() - interval '1 hour', published_at = now()"
        " RETURNING first_published_at",
    )
    [missing] = scene.audit(grace=0)
    assert datetime.fromisoformat(json.loads(missing.repair.partition("/replay ")[2])["since"]) == first


@pytest.mark.slow
def test_healthy_system_under_load_raises_no_alarm(scene):
    orders, warehouse = scene.start("orders", "warehouse")
    with Load(scene, [orders], [warehouse]) as load:
        for _ in range(3):
            load.await_more(50)
            assert scene.audit(grace=5) == []


def test_tampered_stock_status_and_lines_are_each_named(scene):
    scene.stock(MUG=10)
    first, second = scene.place(scene.start("orders", "warehouse")[0], times=2)
    scene.settle()
    scene.sql("warehouse", "UPDATE stock SET reserved = 5")
    scene.sql("orders", "UPDATE orders SET status = 'shipped' WHERE id = %s", first)
    scene.sql("orders", "UPDATE orders SET lines = jsonb_set(lines, '{0,quantity}', '9') WHERE id = %s", second)
    found = {(each.kind, each.subject) for each in scene.audit()}
    assert found == {("stock-mismatch", "MUG"), ("status-mismatch", first), ("lines-mismatch", second)}


def test_unreachable_database_is_exit_2_and_shows_no_password(scene):
    done = audit(scene, ORDERS_DATABASE_URL=f"postgres://u:hunter2@127.0.0.1:{free_port()}/x")
    assert done.returncode == 2
    assert "could not be checked" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize(("name", "table"), [("warehouse", "shared_version"), ("orders", "alembic_version")])
def test_database_that_is_behind_in_either_history_is_exit_2(scene, name, table):
    scene.sql(name, f"UPDATE {table} SET version_num = '0001'")
    done = audit(scene)
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert f"orderflow migrate {name}" in line
