"""Ordinary Alembic histories, on a database that is in use."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from alembic.util import CommandError
from sqlalchemy.exc import DBAPIError

from orderflow.pgbouncer import PgBouncer
from shared.migrations import schema, traffic
from shared.migrations.traffic import HeldUpTraffic
from shared.refusals import Unavailable
from shared.testing.postgres import query
from shared.testing.waiting import until
from tests.shared.lab import SENDER
from tests.shared.migrations.support import WAITING, is_ready, sizes

ASLEEP = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
BUILDING = "SELECT pid FROM pg_stat_progress_create_index WHERE phase = 'waiting for old snapshots'"
LOCKED = "SELECT 1 FROM pg_locks WHERE relation = 'things'::regclass AND mode = 'AccessExclusiveLock'"
INDEXES = "SELECT indexrelid::regclass::text, indisvalid FROM pg_index WHERE indrelid = 'things'::regclass"
INDEXED = """
    with op.get_context().autocommit_block():
        op.execute("CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS by_size ON things (size)")
"""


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
    monkeypatch.setattr(traffic, "MAX_HOLD_UPS", 1)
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
    service = release(("0002", "0001", INDEXED), repeatable=True)
    killed = multiprocessing.get_context("spawn").Process(target=schema.migrate, args=(service, url))
    with ThreadPoolExecutor() as pool:
        with psycopg.connect(url) as report:
            # The build waits for every snapshot that is older than itself.
            report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            killed.start()
            [(pid,)] = until("the build", lambda: query(url, BUILDING), seconds=60)
            killed.kill()
            killed.join()
            if build == "is ended too":
                query(url, "SELECT pg_terminate_backend(%s, 5000)", pid)
            assert query(url, INDEXES) == [("by_size", False)]
            query(url, "INSERT INTO things VALUES (4)")
            again = pool.submit(schema.migrate, service, url)
        assert again.result() == "0002"
    assert query(url, INDEXES) == [("by_size", True)]
    assert query(url, "SELECT tablename FROM pg_tables WHERE tablename LIKE '%_unfinished'") == []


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
        query(url, "DELETE FROM things WHERE size = 3")
        assert schema.migrate(service, pooled) == "0002"
        with psycopg.connect(pooled) as one, psycopg.connect(pooled) as two, psycopg.connect(pooled) as three:
            assert [each.execute("SHOW lock_timeout").fetchone() for each in (one, two, three)] == [("0",)] * 3
    assert query(url, INDEXES) == [("by_size", True)]


def test_index_build_never_waits_for_the_migrations_own_connections(url, release, monkeypatch):
    monkeypatch.setattr(traffic, "LOOK_EVERY_SECONDS", 0)
    code = """
        op.execute("SET statement_timeout = '20s'")
        with op.get_context().autocommit_block():
            for number in range(30):
                op.execute(f"CREATE INDEX CONCURRENTLY index_{number} ON things (size)")
    """
    assert schema.migrate(release(("0002", "0001", code)), url) == "0002"


def test_invalid_index_of_someone_else_is_left_alone(url, release):
    query(url, "INSERT INTO things VALUES (3)")
    with pytest.raises(psycopg.IntegrityError):
        query(url, "CREATE UNIQUE INDEX CONCURRENTLY theirs ON things (size)")
    with pytest.raises(DBAPIError, match="is duplicated"):
        schema.migrate(release(("0002", "0001", INDEXED)), url)
    assert query(url, INDEXES) == [("theirs", False)]


def test_time_limit_of_the_role_ends_neither_an_index_build_nor_a_validation(url, release):
    code = """
        with op.get_context().autocommit_block():
            op.execute("CREATE INDEX CONCURRENTLY by_size ON things (slowly(size))")
        op.execute("ALTER TABLE things ADD CHECK (slowly(size) > 0)")
    """
    query(url, "CREATE FUNCTION slowly(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n FROM pg_sleep(0.4)'")
    query(url, "ALTER ROLE sender IN DATABASE sender SET statement_timeout = '1s'")
    assert schema.migrate(release(("0002", "0001", code)), url) == "0002"
    assert query(url, INDEXES) == [("by_size", True)]


@pytest.mark.parametrize(
    "slow",
    ["op.execute('SELECT pg_sleep(60)')", "while not os.path.exists(SEEN): time.sleep(0.05)"],
    ids=["in SQL", "in Python"],
)
def test_queries_pass_even_if_the_role_may_not_end_the_migration(
    database_server, url, release, monkeypatch, tmp_path, slow
):
    monkeypatch.setattr(traffic, "MAX_HOLD_UPS", 1)
    postgres = database_server.postgres
    query(postgres.url(), f"DROP ROLE IF EXISTS deploy; CREATE ROLE deploy LOGIN PASSWORD '{postgres.password}'")
    query(postgres.url(), "GRANT sender TO deploy; ALTER ROLE deploy SET role = sender")
    seen = tmp_path / "seen"
    code = f"import os\nSEEN = {str(seen)!r}\nop.execute('ALTER TABLE things ADD a text')\n{slow}"
    service = release(("0002", "0001", code))
    with ThreadPoolExecutor() as pool:
        migration = pool.submit(schema.migrate, service, postgres.url("sender", user="deploy"))
        try:
            until("it to have its lock", lambda: query(url, LOCKED), seconds=60)
            assert sizes(url) == [1, 2, 3]
        finally:
            seen.touch()
        with pytest.raises(HeldUpTraffic):
            migration.result()


def test_migration_stops_when_its_lookout_is_lost(url, release):
    service = release(("0002", "0001", "op.execute('ALTER TABLE things ADD a text; SELECT pg_sleep(60)')"))
    lookout = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query ~ 'pg_blocking_[p]ids'"
    with ThreadPoolExecutor() as pool:
        migration = pool.submit(schema.migrate, service, url)
        until("it to work", lambda: query(url, ASLEEP), seconds=60)
        until("the lookout to be ended", lambda: query(url, lookout))
        assert sizes(url) == [1, 2, 3]
        with pytest.raises(DBAPIError):
            migration.result()


def test_migration_does_not_wait_for_a_lock_for_ever(url, release, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_TRIES", 1)
    with psycopg.connect(url) as report:
        report.execute("TABLE things")
        with pytest.raises(traffic.Stopped, match="has held a lock"):
            schema.migrate(release(("0002", "0001", "op.execute('ALTER TABLE things ADD a text')")), url)
