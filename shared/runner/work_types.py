"""What the replicas of a service tell each other about each type of event and job.

Every replica reports the types that it handles. So each knows what is paused, and what another release handles.

In the table `work_types`, `version` is a hash of the payload's schema, or a schedule's line, as the last replica to
report has it. Two releases overwrite each other's all the time, so `changed_at` stays recent while both live.
"""

import asyncio
from collections.abc import Iterable
from datetime import datetime
from typing import Literal, NamedTuple

from ..database import Database, as_json
from ..refusals import NotFound
from .waiting import wait_for
from .work import WorkType

Kind = Literal["inbox", "jobs"]

# A type counts as handled until other replicas have reported for this long without it.
# That leaves time for a restart, if only one replica has it.
LIVE_SECONDS = 60
# A row is written again after this long, however often replicas report.
WRITE_SECONDS = 10

# Every replica also reports the type '', even if it has no other. That row, `anyone`, says when any replica last did.
# If none has for a while, as in an outage, the types that were live before it get their time anew.
_REPORT = """
WITH wanted AS (
    SELECT key AS type, value AS version FROM json_each_text(%(versions)s::json)
    UNION ALL
    SELECT known.type, known.version FROM work_types AS known JOIN work_types AS anyone USING (kind)
    WHERE kind = %(kind)s AND anyone.type = '' AND anyone.seen_at < now() - make_interval(secs => %(live)s / 2)
      AND known.seen_at > anyone.seen_at - make_interval(secs => %(live)s) AND NOT %(versions)s::jsonb ? known.type
)
INSERT INTO work_types AS known (kind, type, version)
SELECT %(kind)s, type, version FROM wanted
WHERE NOT EXISTS (
    SELECT FROM work_types WHERE kind = %(kind)s AND type = wanted.type AND version = wanted.version
      AND seen_at BETWEEN now() - make_interval(secs => %(write)s) AND now())
-- In one order, so that two replicas can never wait on each other.
ORDER BY type
ON CONFLICT (kind, type) DO UPDATE SET seen_at = now(), version = excluded.version,
    changed_at = CASE WHEN known.version = excluded.version THEN known.changed_at ELSE now() END
"""

_LIST = """
SELECT type, seen_at > recently, coalesce(changed_at > recently, false),
    paused_at, paused_by, CASE WHEN held_until > worker_now() THEN held_until END
FROM work_types, (
    SELECT seen_at - make_interval(secs => %(live)s) FROM work_types WHERE kind = %(kind)s AND type = ''
) AS anyone (recently)
WHERE kind = %(kind)s AND type <> '' ORDER BY type
"""

_UNKNOWN = "No replica of this service has handled such a type. Give it in full, with its version."
_PAUSE = """
UPDATE work_types SET paused_at = coalesce(paused_at, now()), paused_by = coalesce(paused_by, %(by)s)
WHERE kind = %(kind)s AND type = %(type)s AND type <> '' RETURNING 1
"""
# `held_until` then says when the type could start again, so that its backlog is not late the moment it is resumed.
_RESUME = """
WITH of_per_values AS (
    UPDATE worker_limits SET held_until = NULL WHERE %(kind)s = 'jobs' AND type = %(type)s AND held_until IS NOT NULL)
UPDATE work_types SET paused_at = NULL, paused_by = NULL, held_until = worker_now()
WHERE kind = %(kind)s AND type = %(type)s AND type <> '' RETURNING 1
"""
_HOLD = """
UPDATE work_types SET held_until = greatest(held_until, worker_now() + make_interval(secs => %(seconds)s))
WHERE kind = %(kind)s AND type = %(type)s
"""


class Listed(NamedTuple):
    type: str
    # Whether some replica handles it.
    is_live: bool
    # Whether live replicas differ in its payload or its schedule, as during a rollout.
    has_two_versions: bool
    paused_at: datetime | None
    paused_by: str | None
    held_until: datetime | None


class KnownTypes:
    """One process's view of the table, as of its last reading."""

    def __init__(self, database: Database, kind: Kind, work: Iterable[WorkType]) -> None:
        versions = {name: each.version_of(name) for each in work for name in each.contracts}
        self.own = frozenset(versions)
        self.live = self.own
        # Paused or held.
        self.stopped = self.in_two_versions = frozenset[str]()
        self._database, self._kind, self._versions = database, kind, as_json({**versions, "": ""})

    async def report(self) -> None:
        await self._database.query(
            _REPORT, kind=self._kind, versions=self._versions, live=LIVE_SECONDS, write=WRITE_SECONDS
        )

    async def keep_reporting(self, stop: asyncio.Event) -> None:
        """For a process that runs no work of this kind."""
        while not stop.is_set():
            await self.report()
            await wait_for(stop, WRITE_SECONDS)

    async def read(self) -> None:
        rows = await listed(self._database, self._kind)
        self.live = self.own | {row.type for row in rows if row.is_live}
        self.stopped = self.live & {row.type for row in rows if row.paused_at or row.held_until}
        self.in_two_versions = frozenset(row.type for row in rows if row.has_two_versions)


async def listed(database: Database, kind: Kind) -> list[Listed]:
    return [Listed._make(row) for row in await database.query(_LIST, kind=kind, live=LIVE_SECONDS)]


async def pause(database: Database, kind: Kind, type: str, by: str) -> None:
    """Nothing of the type starts until it is resumed. Calls that are under way go on to their end or checkpoint."""
    if not await database.query(_PAUSE, kind=kind, type=type, by=by):
        raise NotFound(_UNKNOWN)


async def resume(database: Database, kind: Kind, type: str) -> None:
    """Ends a hold as well."""
    if not await database.query(_RESUME, kind=kind, type=type):
        raise NotFound(_UNKNOWN)


async def hold(database: Database, kind: Kind, type: str, seconds: float) -> None:
    """A pause that ends by itself."""
    await database.query(_HOLD, kind=kind, type=type, seconds=seconds)
