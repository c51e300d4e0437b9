"""What a list costs on tables of ten times the size, when the rows that it is after are few and old."""

import time
from functools import partial
from statistics import median

from orderflow.console import progress
from orderflow.shop.bench.results import FLAT_TIME
from orderflow.shop.bench.stand import ORDERS, Stand, side_by_side
from shared.testing.deployment import Replica
from shared.testing.postgres import query

REQUESTS = 15
RARE = 50

_EACH = """
FROM generate_series(1, {count}) AS n, LATERAL (
    SELECT lpad(to_hex(n), 32, '0')::uuid, now() - interval '1 day' + n * interval '1 ms', n <= {rare}
) AS made (id, at, is_rare)
"""
_FILL = (
    # One customer has every tenth order, and the rare ones.
    """INSERT INTO orders (id, customer_id, status, currency, total_minor, lines, event_count, created_at, updated_at)
    SELECT id, CASE WHEN is_rare OR n / 10 * 10 = n THEN 'bench' ELSE 'other' END,
        CASE WHEN is_rare OR n / 10 * 10 + 1 = n THEN 'cancelled' ELSE 'shipped' END, 'USD', 0, '[]', 1, at, at""",
    """INSERT INTO inbox_messages (id, source, event_id, type, subject, sequence, body, state, created_at, finished_at)
    SELECT id, '/peer', n, CASE WHEN is_rare THEN 'rare.v1' ELSE 'usual.v1' END, id, 1,
        '{{"id": "1", "source": "/peer", "type": "usual.v1"}}',
        CASE WHEN is_rare THEN 'failed' ELSE 'processed' END, at, CASE WHEN NOT is_rare THEN at END""",
    """INSERT INTO worker_jobs (id, type, payload, state, run_at, created_at, finished_at)
    SELECT id, 'usual.v1', '0', CASE WHEN is_rare THEN 'retrying' ELSE 'done' END, at, at,
        CASE WHEN NOT is_rare THEN at END""",
)
# Each with its path, and the scope of its caller.
_LISTS = {
    "cancelled orders": ("/orders?status=cancelled", "orders"),
    "failed events": ("/ops/inbox?state=failed", "ops"),
    "a rare type": ("/ops/inbox?type=rare.v1", "ops"),
    "retrying jobs": ("/ops/jobs?state=retrying", "ops"),
    "activity": ("/ops/activity", "ops"),
}


def _milliseconds(replica: Replica, path: str, token: str) -> float:
    def once() -> float:
        started = time.perf_counter()
        replica.http.get(path, headers={"Authorization": f"Bearer {token}"}).raise_for_status()
        return 1000 * (time.perf_counter() - started)

    return median(once() for _ in range(REQUESTS))


def growth(stand: Stand) -> None:
    few, many = stand.many // 20, stand.many // 2
    urls = {count: stand.new_database(f"rows_{count}", ORDERS) for count in (few, many)}
    progress.print(f"  filling three tables with {few:,} rows each, and three with {many:,}")
    fills = [(url, (fill + _EACH).format(count=count, rare=RARE)) for count, url in urls.items() for fill in _FILL]
    side_by_side(*(partial(query, url, fill) for url, fill in fills))
    stand.settle(*urls.values())
    idle = {"relay_mode": "off", "consumer_enabled": False, "worker_enabled": False}
    small, large = (stand.start("orders", database_url=url, **idle)[0] for url in urls.values())
    for name, (path, scope) in _LISTS.items():
        token, baseline = stand.token("orders", "bench", scope), stand.row(f"{name}, a tenth", "ms")
        grown = stand.row(name, "ms", baseline, check=FLAT_TIME)
        stand.compare(
            {baseline: partial(_milliseconds, small, path, token), grown: partial(_milliseconds, large, path, token)}
        )
