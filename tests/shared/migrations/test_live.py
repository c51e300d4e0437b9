"""Ordinary Alembic histories, on a database that is in use."""

import asyncio
import multiprocessing
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg
import pytest
from alembic.util import CommandError
from sqlalchemy.exc import DBAPIError

from shared.database import Database
from shared.migrations import schema, traffic
from shared.migrations.traffic import HeldUpTraffic
from shared.refusals import Unavailable
from shared.testing.pgbouncer import PgBouncer
from shared.testing.postgres import query
from shared.testing.waiting import until
from tests.shared.lab import SENDER

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE %s"
ASLEEP = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
INDEXES = "SELECT indexrelid::regclass::text, indisvalid FROM pg_index WHERE indrelid = 'things'::regclass"
INDEXED = """
    op.add_column("things", sa.Column("colour", sa.Text))
    op.execute("UPDATE things SET size = size * 10")
    with op.get_context().autocommit_block():
        op.create_index("by_size", "things", ["size"], unique=True, postgresql_concurrently=True)
"""


@pytest.fixture
def url(database_server, monkeypatch):
    monkeypatch.setattr(schema, "PAUSE_SECONDS", 0.05)
    database_server.reset_database(SENDER)
    url = database_server.database_url(SENDER)
    query(url, "CREATE TABLE things AS SELECT generate_series(1, 3) AS size")
    return url


@pytest.fixture
def release(tmp_path):
    """The service with further revisions, each given as its id, what it follows and its code."""

    def create(*revisions):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for number, (revision, previous, code) in enumerate([("0001", None, "pass"), *revisions]):
            (folder / f"{number}.py").write_text(
                f"import sqlalchemy as sa\nfrom alembic import op\nrevision = {revision!r}\n"
                f"down_revision = {previous!r}\ndef upgrade():\n{textwrap.indent(textwrap.dedent(code), '    ')}"
            )
        return replace(SENDER, migrations=folder)

    return create


def is_ready(service, url):
    async def check():
        database = Database(url, 1)
        try:
            await schema.check(service, database)
        except Unavailable:
            return False
        finally:
            await database.close()
        return True

    return asyncio.run(check())


def sizes(url):
    """Read as a request does, which gives up after waiting 2 s for a lock."""
    return [size for (size,) in query(f"{url}?options=-clock_timeout%3D2s", "SELECT size FROM things ORDER BY 1")]


def test_hashed_ids_and_branches_are_placed_by_the_history(url, release):
    first = ("f3a9", "0001", "op.execute('INSERT INTO things VALUES (4)')")
    second = ("0b1c", "f3a9", "op.execute('INSERT INTO things VALUES (4)')")
    branch = ("00aa", "f3a9", "op.execute('INSERT INTO things VALUES (5)')")
    releases = [release(first), release(first, second), release(first, second, branch)]
    releases.append(release(first, second, branch, ("0000", ("0b1c", "00aa"), "pass")))
    for number, revision in enumerate(["f3a9", "0b1c", "00aa, 0b1c", "0000"]):
        assert not is_ready(releases[number], url)
        assert schema.migrate(releases[number], url) == revision
        assert all(is_ready(each, url) for each in releases[: number + 1])
    assert schema.migrate(releases[0], url) == "0000"
    assert sizes(url) == [1, 2, 3, 4, 4, 5]


def test_revision_is_never_skipped_in_silence(url, release):
    schema.migrate(release(("reverted", "0001", "pass")), url)
    other_way = release(("next", "0001", "pass"))
    assert not is_ready(other_way, url)
    with pytest.raises(Unavailable, match="Put the file of reverted back"):
        schema.migrate(other_way, url)
    with pytest.raises(CommandError, match="0002 is present more than once"):
        schema.migrate(release(("0002", "0001", "pass"), ("0002", "0001", "pass")), url)


@pytest.mark.parametrize("block", ["if True", "with op.get_context().autocommit_block()"])
def test_queries_pass_a_migration_that_waits_for_a_report(url, release, block):
    code = f"op.execute('UPDATE things SET size = size * 10')\n{block}: op.execute('ALTER TABLE things ADD a text')"
    news = []
    with ThreadPoolExecutor() as pool:
        with psycopg.connect(url) as report:
            report.execute("TABLE things")
            migration = pool.submit(schema.migrate, release(("0002", "0001", code)), url, news.append)
            first = until("it to wait", lambda: query(url, WAITING, "ALTER%"))
            assert len(sizes(url)) == 3
            until("another try", lambda: query(url, WAITING, "ALTER%") not in ([], first))
        assert migration.result() == "0002"
    assert sizes(url) == [10, 20, 30]
    assert ["holds a lock" in each for each in news] == [True]


def test_slow_revision_is_stopped_only_if_it_is_in_a_querys_way(url, release, monkeypatch):
    monkeypatch.setattr(schema, "MAX_HOLD_UPS", 1)
    code = "op.execute('ALTER TABLE things ADD a text'); op.execute('SELECT pg_sleep({})')"
    with ThreadPoolExecutor() as pool:
        migration = pool.submit(schema.migrate, release(("0002", "0001", code.format(20))), url)
        until("it to work", lambda: query(url, ASLEEP))
        assert sizes(url) == [1, 2, 3]
        with pytest.raises(HeldUpTraffic):
            migration.result()
    assert schema.migrate(release(("0002", "0001", code.format(1.5))), url) == "0002"


def test_run_that_is_killed_leaves_no_statement_at_work_on_a_locked_table(url, release):
    service = release(("0002", "0001", "op.execute('ALTER TABLE things ADD a text; SELECT pg_sleep(600)')"))
    killed = multiprocessing.get_context("spawn").Process(target=schema.migrate, args=(service, url))
    killed.start()
    until("it to work", lambda: query(url, ASLEEP), seconds=60)
    killed.kill()
    killed.join()
    assert sizes(url) == [1, 2, 3]


@pytest.mark.parametrize("build", ["is ended too", "goes on"])
def test_run_that_is_killed_while_it_builds_an_index_can_be_run_again(url, release, build):
    service = release(("0002", "0001", INDEXED))
    killed = multiprocessing.get_context("spawn").Process(target=schema.migrate, args=(service, url))
    with ThreadPoolExecutor() as pool:
        with psycopg.connect(url) as report:
            # The build waits for every snapshot that is older than itself.
            report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            killed.start()
            [(pid,)] = until("the build", lambda: query(url, WAITING, "CREATE UNIQUE INDEX%"), seconds=60)
            killed.kill()
            killed.join()
            if build == "is ended too":
                query(url, "SELECT pg_terminate_backend(%s, 5000)", pid)
            assert query(url, INDEXES) == [("by_size", False)]
            query(url, "INSERT INTO things VALUES (4)")
            again = pool.submit(schema.migrate, service, url)
        assert again.result() == "0002"
    assert query(url, INDEXES) == [("by_size", True)]
    assert sizes(url) == [4, 10, 20, 30]
    assert query(url, "SELECT tablename FROM pg_tables WHERE tablename LIKE '%_progress'") == []


def test_failed_index_is_removed_and_built_once_the_rows_are_mended_even_behind_pgbouncer(
    database_server, url, release
):
    service = release(("0002", "0001", INDEXED))
    query(url, "INSERT INTO things VALUES (3)")
    with PgBouncer(database_server, pool_size=3) as pooler:
        pooled = database_server.database_url(SENDER, pooler.port)
        with pytest.raises(DBAPIError, match="is duplicated"):
            schema.migrate(service, pooled)
        assert query(url, INDEXES) == []
        query(url, "DELETE FROM things WHERE size = 30")
        assert schema.migrate(service, pooled) == "0002"
        with psycopg.connect(pooled) as one, psycopg.connect(pooled) as two, psycopg.connect(pooled) as three:
            assert [each.execute("SHOW lock_timeout").fetchone() for each in (one, two, three)] == [("0",)] * 3
    assert query(url, INDEXES) == [("by_size", True)]
    assert sizes(url) == [10, 20]


def test_index_build_never_waits_for_the_migrations_own_connections(url, release, monkeypatch):
    monkeypatch.setattr(traffic, "LOOK_EVERY_SECONDS", 0)
    code = """
        with op.get_context().autocommit_block():
            for number in range(30):
                op.execute(f"CREATE INDEX CONCURRENTLY index_{number} ON things (size)")
    """
    limited = f"{url}?options=-cstatement_timeout%3D20s"
    assert schema.migrate(release(("0002", "0001", code)), limited) == "0002"


def test_index_whose_name_is_taken_fails_every_time(url, release):
    query(url, "CREATE INDEX by_size ON things ((-size))")
    for _ in range(2):
        with pytest.raises(DBAPIError, match="already exists"):
            schema.migrate(release(("0002", "0001", INDEXED)), url)


def test_backfill_goes_on_with_the_batches_that_are_left(url, release):
    code = """
        op.bulk_insert(sa.table("things", sa.column("size")), [{"size": 4}, {"size": 5}])
        with op.get_context().autocommit_block():
            batch = "UPDATE things SET size = size * 10 WHERE size = (SELECT min(size) FROM things) AND size < 10"
            while op.get_bind().exec_driver_sql(batch).rowcount:
                pass
    """
    service = release(("0002", "0001", code))
    query(url, "ALTER TABLE things ADD CONSTRAINT obstacle CHECK (size <> 30)")
    with pytest.raises(DBAPIError, match="obstacle"):
        schema.migrate(service, url)
    assert sizes(url) == [3, 4, 5, 10, 20]
    query(url, "ALTER TABLE things DROP CONSTRAINT obstacle")
    schema.migrate(service, url)
    assert sizes(url) == [10, 20, 30, 40, 50]
