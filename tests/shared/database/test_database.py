"""The pools: their time limits, and the servers that they refuse or leave."""

import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime

import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from orderflow.pgbouncer import PgBouncer
from orderflow.proxy import Proxy
from shared.database import Database, execute
from shared.database.errors import is_outage
from shared.database.limits import TimeLimits
from shared.testing.harness import Harness
from tests.shared.lab import RECEIVER, note


@pytest.fixture
def receiver(harness):
    return harness("receiver")


def test_silent_server_is_hung_up_on(receiver, database_server):
    with Proxy(database_server.postgres.port) as network:
        database = Database(database_server.database_url(RECEIVER, network.port), 1, TimeLimits(statement=0.2))
        receiver.call(lambda _: database.query("SELECT"))
        network.silence()
        with pytest.raises(DBAPIError) as raised:
            receiver.call(lambda _: database.query("SELECT"))
        assert is_outage(raised.value)


def test_server_whose_answer_waits_for_a_busy_process_is_not_hung_up_on(receiver, database_server):
    database = Database(database_server.database_url(RECEIVER), 1, TimeLimits(statement=0.5))
    who = "SELECT pg_backend_pid()"

    async def be_busy(_):
        before = await database.query(who)
        asyncio.get_running_loop().call_later(0.1, time.sleep, database.limits.silence)
        await database.query("SELECT pg_sleep(0.2)")
        try:
            return before, await database.query(who)
        finally:
            await database.close()

    before, after = receiver.call(be_busy)
    assert before == after


LIMITS = "SELECT current_setting('statement_timeout'), current_setting('client_connection_check_interval')"


def test_limits_hold_in_every_statement(receiver):
    assert receiver.call(lambda session: execute(session, LIMITS)) == [("5s", "1s")]
    assert receiver.call(lambda _: receiver.database.query(LIMITS)) == [("5s", "1s")]
    assert receiver.call(lambda _: receiver.database.query("SHOW jit")) == [("off",)]


def test_settings_that_only_linux_has_are_not_sent_to_other_servers():
    only_on_linux = TimeLimits().as_settings(server_is_linux=True).keys() - TimeLimits().as_settings(
        server_is_linux=False
    )
    assert only_on_linux == {"tcp_user_timeout", "client_connection_check_interval"}


def test_behind_pgbouncer_the_limits_hold_and_only_the_pools_own_settings_stay(receiver, database_server):
    receiver.sql(
        "ALTER TABLE effects ADD seen text"
        " DEFAULT current_setting('search_path') || current_setting('statement_timeout')"
    )
    with PgBouncer(database_server, pool_size=1, connect_query="SET search_path = pooled, public") as pooler:
        url = database_server.database_url(RECEIVER, pooler.port)
        with closing(Harness(RECEIVER, None, url)) as pooled:
            pooled.deliver(note("a", "change_settings"), note("b", "raise_key_error"), note("c"), note("d"))
            assert pooled.call(lambda session: execute(session, LIMITS)) == [("5s", "1s")]
            assert pooled.call(lambda _: pooled.database.query(LIMITS)) == [("5s", "1s")]
            assert pooled.sql(LIMITS + ", current_setting('search_path')") == [("0", "0", "pooled, public")]
    assert receiver.sql("SELECT seen FROM effects") == [("pooled, public9s",)] * 3


def test_stream_may_take_longer_than_the_limit_on_silence(receiver, database_server):
    database = Database(database_server.database_url(RECEIVER), 1, TimeLimits(statement=0.3))

    async def read_slowly(_):
        async with database.session() as session:
            rows = await session.stream(
                text("SELECT pg_sleep(0.1) FROM generate_series(1, 20)"), execution_options={"yield_per": 1}
            )
            count = len([row async for row in rows])
        await database.close()
        return count

    assert receiver.call(read_slowly) == 20


def test_parameters_of_a_failed_statement_stay_out_of_the_servers_log(receiver, database_server):
    async def fail(session):
        await execute(session, "SELECT %(secret)s::text, 1 / (random() * 0)::int AS this_one", secret="hunter2")

    with pytest.raises(DBAPIError):
        receiver.call(fail)
    logged = database_server.postgres.process.log.read_text()
    assert ("this_one" in logged, "hunter2" in logged) == (True, False)


def test_databases_limits_follow_the_handlers_seconds(harness):
    receiver = harness("receiver", handler_seconds=40)
    receiver.sql("ALTER TABLE effects ADD limits text DEFAULT current_setting('statement_timeout')")
    receiver.sql("ALTER TABLE effects ADD idle text DEFAULT current_setting('idle_in_transaction_session_timeout')")
    receiver.deliver(note("a"), note("b"))
    assert receiver.sql("SELECT DISTINCT limits, idle FROM effects") == [("41s", "43s")]


def test_commits_wait_for_the_disk_whatever_the_servers_default(receiver):
    receiver.sql("ALTER DATABASE receiver SET synchronous_commit = off")
    receiver.sql("ALTER TABLE inbox_positions ADD durable text DEFAULT current_setting('synchronous_commit')")
    receiver.deliver(note("a"))
    assert receiver.sql("SELECT durable, current_setting('synchronous_commit') FROM inbox_positions") == [("on", "off")]


def test_times_are_read_under_any_date_style(receiver):
    receiver.sql("ALTER DATABASE receiver SET DateStyle = 'German, DMY'")
    statement, expected = "SELECT timestamptz '2027-02-01 00:00Z'", [(datetime(2027, 2, 1, tzinfo=UTC),)]
    assert receiver.call(lambda _: receiver.database.query(statement)) == expected
    assert receiver.call(lambda session: execute(session, statement)) == expected


def test_connections_to_a_server_that_only_reads_are_given_up(receiver, database_server):
    def write():
        receiver.call(lambda _: receiver.database.query("INSERT INTO notebooks VALUES ('a')"))

    receiver.sql("ALTER DATABASE receiver SET default_transaction_read_only = on")
    receiver.call(lambda _: receiver.database.close())
    with pytest.raises(DBAPIError, match="read-only"):
        write()
    with psycopg.connect(database_server.postgres.url(), autocommit=True) as admin:
        admin.execute("ALTER DATABASE receiver RESET ALL")
    write()


def test_server_that_is_too_old_is_refused_in_one_line(receiver, monkeypatch):
    monkeypatch.setattr("shared.database.engine.LEAST_VERSION", 99)
    receiver.call(lambda _: receiver.database.close())
    with pytest.raises(DBAPIError, match=r"PostgreSQL 99 or later is needed, and this is \d+"):
        receiver.call(lambda _: receiver.database.query("SELECT"))
