"""What the console polls costs the same, however many finished rows are kept."""

import os

import psycopg
import pytest
from httpx import URL
from sqlalchemy import Engine, event

from tests.shared.lab import RECEIVER

# The smaller of the two sizes. At 200,000 the test takes minutes.
ROWS = int(os.getenv("FINISHED_ROWS", "4000"))

_ROWS = """
WITH made AS (
    SELECT gen_random_uuid() AS id, md5(random()::text) AS subject, %(type)s AS type,
        now() - %(age)s::interval + n * interval '1 ms' AS at
    FROM generate_series(1, %(count)s) AS n
), outbox AS (
    INSERT INTO outbox_messages (id, type, subject, sequence, payload, created_at, published_at, failed_at,
        discarded_at)
    SELECT id, type, subject, 1, '{}', at, CASE WHEN %(outbox)s = 'published' THEN at END,
        CASE WHEN %(outbox)s = 'failed' THEN at END, CASE WHEN %(outbox)s = 'discarded' THEN at END FROM made
), inbox AS (
    INSERT INTO inbox_messages (id, source, event_id, type, subject, sequence, body, state, last_error, created_at,
        finished_at)
    SELECT id, '/sender', id, type, subject, 1, json_build_object('id', id, 'source', '/sender', 'type', type),
        %(inbox)s, %(error)s, at, CASE WHEN %(is_finished)s THEN at END FROM made
)
INSERT INTO worker_jobs (id, type, subject, payload, state, last_error, run_at, created_at, finished_at)
SELECT id, type, subject, '{}', %(jobs)s, %(error)s, at, at, CASE WHEN %(is_finished)s THEN at END FROM made
"""
_POLLED = [
    "activity",
    "find?text=nothing",
    *(f"{box}?subject=nothing" for box in ("outbox", "inbox", "jobs")),
    *(f"outbox?state={state}" for state in ("pending", "failed", "discarded")),
    *(f"inbox?state={state}" for state in ("waiting", "retrying", "failed", "ignored", "discarded")),
    *(f"jobs?state={state}" for state in ("scheduled", "running", "retrying", "failed", "cancelled", "discarded")),
    "jobs?due=true",
    *(f"{box}?type=usual.v1&{rest}" for box in ("outbox", "inbox", "jobs") for rest in ("reason=due", "failing=true")),
    *(
        f"{kind}{rest}"
        for kind in ("inbox", "jobs")
        for rest in ("/failures", "/retried?at=2999-01-01T00:00Z&type=usual.v1", "?type=rare.v1", "?cause=Down")
    ),
]


@pytest.mark.slow
def test_polled_lists_read_at_most_twice_as_much_behind_ten_times_the_rows(harness, database_server):
    receiver = harness("receiver")
    client, statements = receiver.client(), []

    def record(_connection, _cursor, statement, parameters, *_):
        if statement.lstrip().startswith(("SELECT", "WITH", "(")):
            statements.append((statement, parameters))

    with psycopg.connect(database_server.database_url(RECEIVER), autocommit=True, prepare_threshold=None) as connection:

        def add(count, age, outbox, inbox, jobs, kind="usual.v1", error=None):
            states = {"outbox": outbox, "inbox": inbox, "jobs": jobs, "is_finished": jobs in ("done", "discarded")}
            connection.execute(_ROWS, {"count": count, "age": age, "type": kind, "error": error, **states})

        def pages_read(path):
            statements.clear()
            client.get(URL(f"/ops/{path}").copy_merge_params({"limit": 5})).raise_for_status()
            plans = [connection.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {s}", p) for s, p in statements]
            assert plans
            tops = [cursor.fetchone()[0][0]["Plan"] for cursor in plans]
            return sum(top["Shared Hit Blocks"] + top["Shared Read Blocks"] for top in tops)

        def costs_with(more_rows, age):
            add(more_rows, age, "published", "processed", "done")
            connection.execute("VACUUM ANALYZE outbox_messages, inbox_messages, worker_jobs")
            return {path: pages_read(path) for path in _POLLED}

        # Enough of each unfinished state to tempt the planner into walking the index by age.
        add(ROWS // 40, "1 hour", "pending", "waiting", "scheduled")
        add(ROWS // 40, "2 hours", "failed", "failed", "failed", error="Down")
        add(ROWS // 40, "3 hours", "pending", "retrying", "retrying", error="Down")
        add(3, "1 hour", "discarded", "discarded", "discarded")
        add(3, "2 days", "published", "processed", "done", "rare.v1")
        event.listen(Engine, "before_cursor_execute", record)
        try:
            small, large = costs_with(ROWS, "1 day"), costs_with(9 * ROWS, "20 hours")
        finally:
            event.remove(Engine, "before_cursor_execute", record)
    print({path: (small[path], large[path]) for path in _POLLED})
    assert not {path: (small[path], large[path]) for path in _POLLED if large[path] > 2 * small[path]}
