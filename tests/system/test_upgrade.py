"""The code of earlier releases, taken from the history: what it stored opens, and the last one runs beside today's."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from orderflow.shop.drills.scene import PLENTY, order_body
from orderflow.shop.drills.shop import Shop
from shared.contracts.orders import OrderCancelRequested
from shared.contracts.services import SERVICES
from shared.migrations import schema
from shared.migrations.traffic import Stopped
from shared.testing.harness import cloud_event
from shared.testing.postgres import query
from shared.testing.waiting import until
from tests.shared.migrations.support import layout, migrate_with_a_cut_after_each_step
from tests.support import ROOT, orderflow, run

# One commit for each format of stored data.
FORMATS = {
    1: "d65473100bf637ee98ed7ba94a9463da98215a84",
    2: "e11ceb4789898e09eb9b0f1a3552aef892622f21",
    3: "4f9d392e949a5187278d95fba33cadd934678007",
}
LAST_RELEASE = FORMATS[3]
NAMES = ("orders", "warehouse")


def checked_out(commit, folder):
    folder.mkdir()
    if run("git", "archive", f"--output={folder}/code.tar", commit, cwd=ROOT, check=False).returncode:
        pytest.fail(f"This clone lacks an earlier release. Run: git fetch origin {commit}", pytrace=False)
    run("tar", "-xf", "code.tar", cwd=folder)
    with (folder / "shared/__init__.py").open("a") as code:
        code.write("""\nprint('{"event": "an earlier release"}', flush=True)\n""")
    return folder


@contextmanager
def code_in(folder, deployment):
    before = deployment.environment
    deployment.environment = before | {"PYTHONPATH": str(folder)}
    yield
    deployment.environment = before


def migrate(deployment, folder, *, from_nothing=False):
    for name in NAMES:
        if from_nothing:
            deployment.servers.postgres.drop_database(name)
            deployment.servers.postgres.ensure_database(name, owner=name)
        done = orderflow("migrate", name, cwd=folder, env=deployment.variables(name))
        assert done.returncode == 0, done.stderr
    if from_nothing:
        deployment.sql("warehouse", "INSERT INTO stock VALUES ('MUG', 100, 0)")


def place(orders, *, cancel=False):
    order_id = orders.post("/orders", order_body())["id"]
    if cancel:
        orders.post(f"/orders/{order_id}/cancel")


def settle(deployment, **statuses):
    def counts():
        return dict(deployment.sql("orders", "SELECT status, count(*) FROM orders GROUP BY status"))

    until(f"the orders to be {statuses}", lambda: counts() == statuses, seconds=90)
    assert deployment.sql("warehouse", "SELECT reserved FROM stock") == [(statuses["reserved"],)]
    for name in NAMES:
        assert deployment.count(name, "inbox_messages WHERE state <> 'processed'") == 0


def audit(deployment):
    done = orderflow("audit", cwd=ROOT, env=deployment.variables("orders") | deployment.variables("warehouse"))
    assert done.returncode == 0, done.stdout + done.stderr


def version_of(replica):
    """Told by the code that runs, as the installed metadata is today's for all."""
    return "earlier" if replica.logged("an earlier release") else "today"


@pytest.mark.slow
@pytest.mark.parametrize("commit", FORMATS.values(), ids=[f"format {number}" for number in FORMATS])
def test_what_a_release_stored_and_queued_settles_after_an_upgrade(deployment, tmp_path, commit):
    released = checked_out(commit, tmp_path / "released")
    # From format 2 on there is a timer for each reservation.
    deployment.defaults["reservation_seconds"] = 3600
    migrate(deployment, released, from_nothing=True)
    with code_in(released, deployment):
        orders, warehouse = deployment.start(*NAMES)
        unrelayed = deployment.spawn("orders", relay_mode="off").ready()
    assert version_of(orders) == "earlier"
    place(orders)
    settle(deployment, reserved=1)
    [(first,)] = deployment.sql("orders", "SELECT id FROM orders")
    as_it_was = orders.get(f"/orders/{first}")

    # An event that waits in the inbox for its predecessor, which is still in the outbox.
    orders.stop()
    place(unrelayed, cancel=True)
    [(event_id, order_id)] = deployment.sql("orders", "SELECT id, subject FROM outbox_messages WHERE sequence = 2")
    early = cloud_event(OrderCancelRequested(order_id=order_id), order_id, 2, id=str(event_id))
    deployment.servers.broker.publish(OrderCancelRequested.type, [early])
    until("it to wait", lambda: deployment.count("warehouse", "inbox_messages WHERE state = 'waiting'"))
    warehouse.stop()

    # Events in the queue, with a copy of one that has had its effect, and then more in the outbox.
    held = "UPDATE outbox_messages SET available_at = now() + %s::interval WHERE subject = %s"
    deployment.sql("orders", held, "1 day", order_id)
    orders.start()
    orders.post("/ops/outbox/replay", {"since": "2000-01-01T00:00:00Z"})
    place(orders)
    place(orders, cancel=True)
    until("four in the queue", lambda: deployment.servers.broker.depth("warehouse.events") == 4)
    orders.stop()
    deployment.sql("orders", held, "0", order_id)
    place(unrelayed)
    unrelayed.stop()

    migrate(deployment, ROOT)
    orders, _ = deployment.start(*NAMES)
    assert orders.get(f"/orders/{first}") == as_it_was
    if commit == FORMATS[1]:
        orders.post(f"/orders/{first}/cancel")
    else:
        assert deployment.sql(
            "warehouse", "UPDATE worker_jobs SET run_at = now() WHERE key = %s RETURNING 1", f"expire-{first}"
        )
    settle(deployment, reserved=2, cancelled=3)
    audit(deployment)


@pytest.mark.slow
def test_last_release_keeps_running_on_the_new_schema_and_shares_the_work_with_todays(scene, tmp_path):
    released = checked_out(LAST_RELEASE, tmp_path / "released")
    migrate(scene, released, from_nothing=True)
    scene.sql("warehouse", "DELETE FROM stock")
    scene.stock(MUG=PLENTY)
    shop = scene.cleanup.enter_context(Shop())
    scene.defaults |= shop.settings
    with code_in(released, scene):
        old = scene.start(*NAMES)
    scene.await_status("reserved", scene.place(old[0]))
    migrate(scene, ROOT)
    migrate(scene, released)
    new = scene.start(*NAMES)
    for name in NAMES:
        scene.await_consumers(name, 2)
    assert [version_of(each) for each in old + new] == ["earlier"] * 2 + ["today"] * 2

    # An order's two events are close together, and each goes to either release.
    for number in range(60):
        orders = (old, new)[number % 2][0]
        [order_id] = scene.place(orders)
        orders.post(f"/orders/{order_id}/cancel")
    scene.await_status("cancelled", scene.accepted[1:])
    scene.await_jobs()
    scene.settle()
    scene.expect_no_attempt_used()
    assert all(replica.logged("event processed") and replica.answers("/readyz") for replica in old + new)
    assert all(replica.logged("job done") for replica in (old[0], new[0]))
    assert len(shop.calls) == scene.count("orders", "worker_jobs")
    assert scene.sql("warehouse", "SELECT reserved FROM stock") == [(1,)]


@pytest.mark.slow
def test_todays_revisions_make_what_the_released_ones_did_even_after_a_kill_at_any_step(
    database_server, tmp_path, monkeypatch
):
    released, orders = checked_out(LAST_RELEASE, tmp_path / "released"), SERVICES["orders"]
    url = empty_database(database_server)
    assert orderflow("migrate", "orders", cwd=released, env=old_code(released, url)).returncode == 0
    schema.migrate(orders, url)
    expected = layout(url)
    migrate_with_a_cut_after_each_step(orders, empty_database(database_server), monkeypatch)
    assert layout(url) == expected


def test_database_that_the_last_release_left_half_migrated_has_a_way_on(database_server, tmp_path):
    released, orders = checked_out(LAST_RELEASE, tmp_path / "released"), SERVICES["orders"]
    url = empty_database(database_server)
    own = released / "migrations/orders"

    def fail_in_the_last_release():
        assert orderflow("migrate", "orders", cwd=released, env=old_code(released, url)).returncode == 1

    # One of the project's revisions, with a half-built index and two columns that were added before it.
    shared = released / "shared/migrations/versions/0007_what_the_console_reads.py"
    shared.write_text(shared.read_text() + "\n        op.execute('SELECT 1 / 0')")
    fail_in_the_last_release()
    as_postgres = database_server.postgres.url("orders")
    query(as_postgres, "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'outbox_discarded'::regclass")
    query(url, "UPDATE shared_version_progress SET row_count = NULL WHERE invalid_before IS NOT NULL")
    schema.migrate(orders, url)
    assert query(url, "SELECT 1 FROM pg_index WHERE NOT indisvalid") == []

    # One of a fork's own, with a write of which that release kept no note.
    query(url, "INSERT INTO prices VALUES ('USD', 'MUG', 5)")
    write = "    op.execute('UPDATE prices SET unit_price_minor = unit_price_minor * 100 RETURNING sku')\n"
    head = "from alembic import op\nrevision, down_revision = 'cents', '0004'\ndef upgrade():\n"
    block = "    with op.get_context().autocommit_block():\n        op.execute('ALTER TABLE gate ADD a text')\n"
    (own / "cents.py").write_text(head + write + block)
    fail_in_the_last_release()
    query(url, "CREATE TABLE gate ()")
    with pytest.raises(Stopped, match=r"Revision cents may be half done.*take them out.*--again"):
        schema.migrate(replace(orders, migrations=own), url)
    (own / "cents.py").write_text(head + block)
    assert schema.migrate(replace(orders, migrations=own), url, again=True) == "cents"
    assert query(url, "SELECT unit_price_minor FROM prices") == [(500,)]
    assert query(url, "SELECT 1 FROM pg_tables WHERE tablename ~ '_version_'") == []


def empty_database(servers):
    servers.postgres.drop_database("orders")
    servers.postgres.ensure_database("orders", owner="orders")
    return servers.database_url(SERVICES["orders"])


def old_code(folder, url):
    return {"PYTHONPATH": str(folder), "ORDERS_DATABASE_URL": url}
