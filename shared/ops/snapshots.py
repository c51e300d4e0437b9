"""How long the oldest open transaction has kept PostgreSQL from removing dead rows, of which a queue makes many."""

import time
from weakref import WeakKeyDictionary

from ..database import Database

# A snapshot counts if it is on this database, or a standby's. A transaction that has written counts on any database.
# A vacuum has a snapshot too, but holds nothing back.
_HOLDERS = """
SELECT pid, coalesce(backend_xid, backend_xmin)::text, extract(epoch FROM now() - xact_start)::float8
FROM pg_stat_activity
WHERE (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL AND coalesce(datname = current_database(), true))
  AND usesysid IS NOT NULL AND pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
  -- While nothing is written, one snapshot looks like the next. So with no start to go by, only an outdated one counts.
  AND (xact_start IS NOT NULL OR age(coalesce(backend_xid, backend_xmin)) > 0)
"""

_first_seen: WeakKeyDictionary[Database, dict[tuple[int, str], float]] = WeakKeyDictionary()


async def oldest_age_seconds(database: Database) -> float:
    """PostgreSQL hides when another role's transaction began. Its age then counts from when we first saw it."""
    rows = await database.query(_HOLDERS)
    now, earlier = time.monotonic(), _first_seen.get(database, {})
    began = {(pid, xid): earlier.get((pid, xid), now) if age is None else now - age for pid, xid, age in rows}
    _first_seen[database] = began
    return max(0, now - min(began.values(), default=now))
