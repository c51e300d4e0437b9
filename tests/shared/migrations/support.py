import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
from sqlalchemy.exc import SQLAlchemyError

from shared.database import Database
from shared.migrations import schema, traffic
from shared.refusals import Unavailable
from shared.testing.postgres import query
from shared.testing.waiting import until

# A revision's transactions hold this lock.
_IS_AT_WORK = f"SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND objid = {traffic._AT_WORK_LOCK}"
WAITING = "SELECT query_start FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE %s"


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


def migrate_past_a_lock(service, url, lock, meanwhile="SELECT", **options):
    """Holds the lock until the migration has given way to it once."""
    news = []
    with ThreadPoolExecutor() as pool:
        with psycopg.connect(url) as holder:
            holder.execute(lock)
            migration = pool.submit(schema.migrate, service, url, news.append, **options)
            until("it to give way", lambda: news or migration.done(), seconds=60)
            holder.execute(meanwhile)
        return migration.result()


def layout(url):
    """All that a migration can have left in the database, but the rows."""
    return query(
        url,
        """
        SELECT format('%s %s %s %s %s', attrelid::regclass, attname, format_type(atttypid, atttypmod), attnotnull,
            pg_get_expr(adbin, adrelid))
        FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
            LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND attnum > 0 AND NOT attisdropped
        UNION ALL SELECT pg_get_indexdef(indexrelid) || indisvalid FROM pg_index WHERE indexrelid >= 16384
            AND indrelid::regclass::text NOT LIKE 'pg_toast%'
        UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE oid >= 16384
            AND contype <> 'n'
        UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
        UNION ALL SELECT enumtypid::regtype || enumlabel FROM pg_enum
        ORDER BY 1
        """,
    )


def migrate_with_a_cut_after_each_step(service, url, monkeypatch):
    """Cuts off each revision after its first commit, in the next run after its second, and so on. Returns how often."""
    commit, execute = psycopg.Connection.commit, psycopg.Cursor.execute
    cuts = Counter()
    steps = Counter()

    def end_step(connection):
        steps[revision := standing(url)] += 1
        if steps[revision] > cuts[revision]:
            cuts[revision] += 1
            connection.close()

    def commit_step(connection):
        is_open = connection.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS
        is_step = is_open and connection.execute(f"{_IS_AT_WORK} AND pg_current_xact_id_if_assigned() > '0'").rowcount
        commit(connection)
        if is_step:
            end_step(connection)

    def execute_step(cursor, statement, *arguments, **options):
        execute(cursor, statement, *arguments, **options)
        if "CONCURRENTLY" in str(statement):
            end_step(cursor.connection)
        return cursor

    with monkeypatch.context() as patch:
        patch.setattr(psycopg.Connection, "commit", commit_step)
        patch.setattr(psycopg.Cursor, "execute", execute_step)
        while True:
            steps.clear()
            before = cuts.total()
            try:
                schema.migrate(service, url)
                return cuts.total()
            except (psycopg.Error, SQLAlchemyError):
                if cuts.total() == before:
                    raise


def standing(url):
    """The revisions that are complete."""
    comments = "SELECT description FROM pg_description JOIN pg_class ON oid = objoid WHERE relname ~ '_version$'"
    return tuple(query(url, f"{comments} AND objsubid = 1 ORDER BY relname"))
