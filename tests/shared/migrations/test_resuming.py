"""A revision that meets a lock, or fails, after one of its commits."""

import pytest
from sqlalchemy.exc import DBAPIError

from shared.migrations import schema
from shared.migrations.traffic import Stopped
from shared.testing.postgres import query
from tests.shared.migrations.support import migrate_past_a_lock, sizes
from tests.support import orderflow

BLOCK = "\nwith op.get_context().autocommit_block():\n    "
ALTER = "op.execute('ALTER TABLE gate ADD IF NOT EXISTS a text')"
HUNDREDFOLD = "op.execute('UPDATE things SET size = size * 100')"
WRITES = {
    "returning": "op.execute('UPDATE things SET size = size * 100 RETURNING size')",
    "time": "op.get_bind().execute(sa.text('UPDATE things SET size = size * 100 WHERE :t > 0'), {'t': time.time()})",
    "select": "op.execute('WITH changed AS (UPDATE things SET size = size * 100) SELECT 1')",
}
# What the last release left behind when it stopped.
OLD_NOTES = """
    CREATE TABLE alembic_version_progress (id bigserial, digest text NOT NULL, row_count bigint, invalid_before oid[])
"""


def test_batches_are_each_written_once_though_a_lock_is_met_and_a_row_is_deleted(url, release):
    code = """
        with op.get_context().autocommit_block():
            last, bind = 0, op.get_bind()
            while ids := bind.scalars(sa.text(f"SELECT id FROM bills WHERE id > {last} ORDER BY id LIMIT 100")).all():
                bind.execute(sa.text("UPDATE bills SET amount = amount * 100 WHERE id = ANY(:ids)"), {"ids": ids})
                last = ids[-1]
    """
    query(url, "CREATE TABLE bills AS SELECT generate_series(1, 1000) AS id, 5 AS amount")
    lock, delete = "SELECT FROM bills WHERE id = 950 FOR UPDATE", "DELETE FROM bills WHERE id = 1"
    migrate_past_a_lock(release(("2", "0001", code)), url, lock, delete)
    assert query(url, "SELECT amount, count(*) FROM bills GROUP BY 1") == [(500, 999)]


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_write_before_a_block_that_meets_a_lock_happens_once(url, release, write):
    query(url, "CREATE TABLE gate ()")
    assert migrate_past_a_lock(release(("2", "0001", write + BLOCK + ALTER)), url, "TABLE gate") == "2"
    assert sizes(url) == [100, 200, 300]


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_write_before_a_block_that_fails_is_not_run_again(url, release, write):
    with pytest.raises(DBAPIError, match="gate"):
        schema.migrate(release(half_done := ("b", "0001", write + BLOCK + ALTER)), url)
    query(url, "CREATE TABLE gate ()")
    for history in ([half_done], [("a", "0001", "pass"), ("b", "a", half_done[2])]):
        with pytest.raises(Stopped, match=r"Revision b may be half done.*Check which steps.*--again"):
            schema.migrate(release(*history), url)
    assert sizes(url) == [100, 200, 300]


@pytest.mark.parametrize(
    "code",
    [
        f"{BLOCK}{HUNDREDFOLD}\nop.execute('CREATE TABLE other ()')\n{ALTER}",
        f"{BLOCK}op.execute('UPDATE things SET size = size * 100; COMMIT;"
        " SET lock_timeout = 100; ALTER TABLE gate ADD a text')",
    ],
    ids=["later in a transaction", "after a COMMIT in the same text"],
)
def test_lock_stops_a_revision_that_can_neither_go_on_nor_start_again(url, release, code):
    query(url, "CREATE TABLE gate ()")
    with pytest.raises(Stopped, match="Revision 2 may be half done"):
        migrate_past_a_lock(release(("2", "0001", code)), url, "TABLE gate")
    assert sizes(url) == [100, 200, 300]


def test_lock_starts_a_repeatable_revision_again(url, release):
    query(url, "CREATE TABLE gate ()")
    code = f"{BLOCK}op.execute('UPDATE things SET size = 0')\nop.execute('INSERT INTO things VALUES (4)')\n{ALTER}"
    migrate_past_a_lock(release(("2", "0001", code), repeatable=True), url, "TABLE gate")
    assert sizes(url) == [0, 0, 0, 4]


def test_again_runs_all_of_a_revision_and_holds_for_that_run_alone(url, release):
    code = """
        op.execute("DELETE FROM things a USING things b WHERE a.size = b.size AND a.ctid > b.ctid")
        op.execute("LOCK gate")
        with op.get_context().autocommit_block():
            op.execute("INSERT INTO things SELECT size FROM gate")
            op.execute("CREATE UNIQUE INDEX CONCURRENTLY by_size ON things (size)")
    """
    service = release(("2", "0001", code))
    # The row of `gate` is the duplicate that commits in between.
    query(url, "CREATE TABLE gate AS SELECT 3 AS size")
    for options in ({}, {"again": True}):
        with pytest.raises(DBAPIError, match="is duplicated"):
            schema.migrate(service, url, **options)
        with pytest.raises(Stopped, match="--again"):
            schema.migrate(service, url)
    query(url, "DELETE FROM gate")
    assert migrate_past_a_lock(service, url, "TABLE gate", again=True) == "2"
    assert sizes(url) == [1, 2, 3]


def test_command_refuses_a_half_done_revision_until_it_is_told_again(url, release, tmp_path):
    service = release(("2", "0001", HUNDREDFOLD + BLOCK + ALTER))
    (tmp_path / "listed.py").write_text(
        "from shared.topology import Service, Topology\n"
        f"SERVICES = Topology(Service('sender', 'sender', migrations={str(service.migrations)!r}))"
    )
    env = {"SENDER_DATABASE_URL": url, "ORDERFLOW_SERVICES": "listed:SERVICES", "PYTHONPATH": str(tmp_path)}
    assert "gate" in orderflow("migrate", "sender", cwd=tmp_path, env=env).stderr
    query(url, "CREATE TABLE gate ()")
    refused = orderflow("migrate", "sender", cwd=tmp_path, env=env)
    assert (refused.returncode, "Revision 2" in refused.stderr, sizes(url)) == (1, True, [100, 200, 300])
    assert orderflow("migrate", "sender", "--again", cwd=tmp_path, env=env).returncode == 0
    assert sizes(url) == [10000, 20000, 30000]


def test_revision_may_begin_and_commit_for_itself(url, release):
    code = f"""
        with op.get_context().autocommit_block():
            op.execute("BEGIN"); {HUNDREDFOLD}; op.execute("ROLLBACK")
            op.execute("DO $$ BEGIN INSERT INTO things VALUES (4); COMMIT; END $$")
        op.bulk_insert(sa.table("things", sa.column("size")), [{{"size": 5}}, {{"size": 6}}])
        op.execute("COMMIT")
        op.get_bind().commit()
    """
    assert schema.migrate(release(("2", "0001", code)), url) == "2"
    assert sizes(url) == [1, 2, 3, 4, 5, 6]


def test_revision_of_one_transaction_in_which_the_last_release_failed_just_runs(url, release):
    query(url, OLD_NOTES)
    assert schema.migrate(release(("2", "0001", HUNDREDFOLD)), url) == "2"
    assert query(url, "SELECT tablename FROM pg_tables WHERE tablename LIKE 'alembic%'") == [("alembic_version",)]
