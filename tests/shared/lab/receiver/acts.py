"""What a fork's handler or job may do, well or badly, once it has written its effect and its receipt.

Each act says what must come of it: the state of its row, and the effects that stay, as suffixes of its name.
"""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress

import psycopg
import structlog
from sqlalchemy import null, text
from sqlalchemy.exc import DBAPIError, IntegrityError

from shared import outbox
from shared.database import execute, staging
from shared.inbox import CannotHandle
from shared.runner.claims import LEASE_SECONDS
from shared.runner.scheduler import UPKEEP_SECONDS
from tests.shared.lab import Counter, Notebook, Receipt

OUTCOMES = {}
_left_behind = set()


def ends(state, *effects, error=None):
    def register(act):
        OUTCOMES[act.__name__] = state, effects, error
        return act

    return register


async def write(session, name):
    """It has no defence of its own: each call that commits adds an effect and a receipt."""
    await execute(session, "INSERT INTO effects (name) VALUES (%(name)s)", name=name)
    outbox.add(session, Counter(name), Receipt(name=name))


async def driver_of(session):
    return (await (await session.connection()).get_raw_connection()).driver_connection


async def collide(session):
    await execute(session, "INSERT INTO effects VALUES (0, ''), (0, '')")


@ends("processed", "")
async def behave(session, name):
    pass


# Its own transaction calls.


@ends("processed", "+after")
async def roll_back_after_an_integrity_error(session, name):
    try:
        await collide(session)
    except IntegrityError:
        await session.rollback()
    await write(session, f"{name}+after")


@ends("processed", "", "+after")
async def commit_and_go_on(session, name):
    await session.commit()
    await write(session, f"{name}+after")


@ends("processed", "")
async def commit_then_roll_back(session, name):
    await session.commit()
    await write(session, f"{name}+undone")
    await session.rollback()


@ends("retrying", error="after its commit")
async def commit_then_raise(session, name):
    await session.commit()
    raise ValueError("after its commit")


@ends("processed", "", "+inner")
async def call_a_function_that_begins(session, name):
    async with session.begin():
        await write(session, f"{name}+inner")


@ends("processed", "")
async def call_a_function_that_begins_and_fails(session, name):
    with suppress(IntegrityError):
        async with session.begin():
            await write(session, f"{name}+undone")
            await session.flush()
            await collide(session)


@ends("processed", "")
async def close_its_session(session, name):
    async with session:
        await execute(session, "SELECT 'COMMIT; ROLLBACK' /* ; COMMIT */, $$; END$$")


@ends("processed", "", "+1", "+2")
async def add_events_while_streaming(session, name):
    async for (number,) in await session.stream(
        text("SELECT generate_series(1, 2)"), execution_options={"yield_per": 1}
    ):
        await write(session, f"{name}+{number}")
        await session.run_sync(staging.send)


@ends("processed", "", "+inner")
async def begin_within_a_block_that_fails(session, name):
    with suppress(KeyError):
        async with session.begin():
            async with session.begin():
                await write(session, f"{name}+undone")
            raise KeyError
    await call_a_function_that_begins(session, name)


@ends("processed", "", "+after")
async def roll_back_after_a_failed_flush(session, name):
    await session.commit()
    await write(session, f"{name}+undone")
    session.add(Notebook(subject="null count", event_count=null()))
    with suppress(IntegrityError):
        await session.flush()
    await session.rollback()
    await write(session, f"{name}+after")


@ends("retrying", error="rolled back due to a previous exception")
async def commit_after_a_failed_flush(session, name):
    await session.commit()
    session.add(Notebook(subject="null count", event_count=null()))
    with suppress(IntegrityError):
        await session.flush()
    await session.commit()


@ends("retrying", error="transaction is aborted")
async def swallow_an_error(session, name):
    with suppress(IntegrityError):
        await collide(session)


# Round the session.


@ends("failed", error="through its session")
async def commit_as_sql_then_raise(session, name):
    await session.exec(text("COMMIT"))
    raise ValueError("too late")


@ends("failed", error="through its session")
async def commit_as_sql_after_a_local_commit(session, name):
    await session.commit()
    await session.exec(text("/* at last */ END"))


@ends("failed", error="through its session")
async def commit_as_sql_with_an_unused_parameter(session, name):
    await execute(session, "COMMIT", unused=1)


@ends("failed", error="through its session")
async def commit_as_sql_with_a_parameter_in_a_comment(session, name):
    await session.exec(text("COMMIT -- batch :n"), params={"n": 1})


@ends("processed", "+after")
async def roll_back_its_transaction_object(session, name):
    await session.get_transaction().rollback()
    await write(session, f"{name}+after")


@ends("failed", error="through its session")
async def commit_the_driver_in_sync_code(session, name):
    await session.run_sync(lambda sync: sync.connection().connection.commit())


@ends("retrying", error="isolation level")
async def ask_for_an_isolation_level_too_late(session, name):
    await session.commit()
    await session.connection(execution_options={"isolation_level": "SERIALIZABLE"})


@ends("retrying", error="terminating connection")
async def lose_its_connection_beneath_sqlalchemy(session, name):
    await (await driver_of(session)).execute("SELECT pg_terminate_backend(pg_backend_pid())")


@ends("failed", error="no good")
async def recover_from_a_lock_and_give_up(session, name):
    with suppress(DBAPIError):
        async with session.begin_nested():
            await execute(session, "DO $$ BEGIN RAISE lock_not_available; END $$")
    raise CannotHandle("no good")


@ends("failed", error="no good")
async def give_up_on_a_lock(session, name):
    try:
        await execute(session, "DO $$ BEGIN RAISE lock_not_available; END $$")
    except DBAPIError as error:
        raise CannotHandle("no good") from error


@ends("failed", error="through its session")
async def commit_as_sql_after_a_local_rollback(session, name):
    await session.commit()
    await execute(session, "DO $$ BEGIN END $$")
    await session.rollback()
    await execute(session, "SELECT 1; /* /* */ select */ -- select\rCOMMIT")


@ends("failed", error="through its session")
async def roll_back_as_sql_then_write(session, name):
    with suppress(Exception):
        await session.exec(text("select 1; rollback; INSERT INTO effects (name) VALUES ('stray')"))


@ends("failed", error="through its session")
async def commit_the_connection(session, name):
    await (await session.connection()).commit()
    await write(session, f"{name}+after")


@ends("failed", error="through its session")
async def roll_back_the_driver(session, name):
    await (await driver_of(session)).rollback()


@ends("failed", error="through its session")
async def commit_with_a_cursor_of_its_own(session, name):
    await psycopg.AsyncCursor(await driver_of(session)).execute("COMMIT")


@ends("failed", error="through its session")
async def roll_back_beneath_the_driver(session, name):
    (await driver_of(session)).pgconn.exec_(b"ROLLBACK")
    await write(session, f"{name}+after")


@ends("failed", error="through its session")
async def drop_its_connection_and_go_on(session, name):
    connection = await session.connection()
    await connection.invalidate()
    await connection.rollback()
    await connection.execute(text("INSERT INTO effects (name) VALUES ('stray')"))


@ends("retrying", error="closed")
async def close_its_connection(session, name):
    await (await session.connection()).close()


@ends("retrying", error="TimeoutError")
async def time_out_its_own_query(session, name):
    async with asyncio.timeout(0.05):
        await execute(session, "SELECT pg_sleep(5)")


@ends("retrying", error="terminating connection")
async def have_its_connection_killed(session, name):
    await execute(session, "SELECT pg_terminate_backend(pg_backend_pid())")


@ends("failed", error="through its session")
async def start_again_in_autocommit(session, name):
    await session.rollback()
    with suppress(Exception):
        await session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})
    await write(session, f"{name}+after")


@ends("retrying", error="terminating connection")
async def swallow_the_loss_of_its_connection(session, name):
    with suppress(Exception):
        await have_its_connection_killed(session, name)
    await session.rollback()


@ends("retrying", error="ConfigurationLimitExceeded")
async def raise_what_looks_like_an_outage(session, name):
    await execute(session, "DO $$ BEGIN RAISE SQLSTATE '53400'; END $$")


@ends("retrying", error="read-only transaction")
async def write_in_its_own_read_only_transaction(session, name):
    await execute(session, "SET TRANSACTION READ ONLY")
    await write(session, f"{name}+after")


# What it leaves behind.


@ends("processed", "")
async def change_settings(session, name):
    await session.commit()
    await execute(session, "CREATE TEMP TABLE effects (name text); SELECT pg_try_advisory_lock(1)")
    await execute(session, "SET search_path = pg_temp; SET LOCAL transaction_read_only = on")


@ends("processed", "")
async def leave_a_task_that_writes(session, name):
    connection = await session.connection()

    async def write_later():
        for _ in range(20):
            await asyncio.sleep(0.02)
            with suppress(Exception):
                await connection.exec_driver_sql("INSERT INTO effects (name) VALUES ('stray')")

    async def once_it_has_ended(handler):
        await asyncio.wait([handler])
        await asyncio.sleep(0.005)
        await write_later()

    _left_behind.add(asyncio.create_task(once_it_has_ended(asyncio.current_task())))


@ends("retrying", error="ForeignKeyViolation")
async def break_a_deferred_constraint(session, name):
    await execute(session, "INSERT INTO pages VALUES ('no such notebook')")


# What it raises.


@ends("failed", error="no good")
async def give_up(session, name):
    raise CannotHandle("no good")


@ends("retrying", error="KeyError")
async def raise_key_error(session, name):
    local_value = "hunter" + "2"
    raise KeyError(len(local_value))


@ends("retrying", error="SystemExit")
async def exit_politely(session, name):
    sys.exit(3)


@ends("retrying", error="KeyboardInterrupt")
async def raise_keyboard_interrupt(session, name):
    raise KeyboardInterrupt


@ends("retrying", error="CancelledError")
async def cancel_itself(session, name):
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


class Unprintable(Exception):
    def __str__(self):
        raise ValueError

    def __bool__(self):
        return False


@ends("retrying", error="Unprintable")
async def raise_the_unprintable(session, name):
    raise Unprintable


# Those that take time, or the process, and so have tests of their own.


async def hang(session, name):
    await asyncio.Future()


async def hang_in_a_query(session, name):
    await execute(session, "SELECT pg_sleep(60)")


async def take_a_second(session, name):
    await asyncio.sleep(1)


async def block_the_event_loop(session, name):
    time.sleep(LEASE_SECONDS + UPKEEP_SECONDS + 1)  # noqa: ASYNC251


async def dawdle(session, name):
    await asyncio.sleep(0.1)


async def wait_until_let_go(session, name):
    """It goes on once there is a notebook "go"."""
    while not await execute(session, "SELECT 1 FROM notebooks WHERE subject = 'go'"):  # noqa: ASYNC110
        await asyncio.sleep(0.2)


async def lock_two_notebooks(session, name):
    for subject in name.split("-")[:2]:
        await execute(session, "UPDATE notebooks SET event_count = event_count + 1 WHERE subject = %(s)s", s=subject)


async def kill_the_process(session, name):
    os.kill(os.getpid(), signal.SIGKILL)


async def log_a_line(session, name):
    structlog.get_logger().info("a line of the handler's own")
