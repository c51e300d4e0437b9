"""What an operator can do to the outbox."""

from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, execute
from ..refusals import Conflict, NotFound
from ..topology import Service

_AFRESH = "failed_at = NULL, attempts = 0, last_error = NULL, lease_token = NULL, available_at = now()"

# Only for rows that every subscriber has been sent once, so a replay for one takes nothing from the others.
# A discarded row among them is one whose replay format 1 discarded: the event itself was not given up.
_REPLAY = f"""
UPDATE outbox_messages
SET {_AFRESH}, published_at = NULL, discarded_at = NULL, discarded_by = NULL,
    first_published_at = coalesce(first_published_at, published_at), replayed_at = now(), replays = replays + 1,
    replay_to = CASE
        WHEN %(queue)s::text IS NULL THEN NULL
        WHEN state IN ('published', 'discarded') THEN ARRAY[%(queue)s::text]
        -- An earlier replay is still pending, and keeps its queues. If it is for all, so is this one.
        WHEN replay_to IS NOT NULL THEN array_remove(replay_to, %(queue)s::text) || %(queue)s::text
    END
"""
_SINCE = """
WHERE coalesce(first_published_at, published_at) >= %(since)s
  AND (%(topics)s::text[] IS NULL OR split_part(type, '.', 1) = ANY (%(topics)s::text[]))
"""
_LOCK = """
SELECT state, lane, lease_token IS NOT NULL AND available_at > now() AS leased, replays > 0 AS was_replayed
FROM outbox_messages WHERE id = %(id)s FOR UPDATE
"""

_DISCARD = """
UPDATE outbox_messages SET discarded_at = now(), discarded_by = %(operator)s, lease_token = NULL WHERE id = %(id)s
"""
# The event is a published one again, and retention counts from now, as it would had the replay been sent.
_END_REPLAY = f"UPDATE outbox_messages SET {_AFRESH}, published_at = now() WHERE id = %(id)s"

# The CDC stream carries inserts only. This message in the log tells its reader to sweep the table.
_WAKE_STREAMING_RELAY = "SELECT pg_logical_emit_message(true, 'outbox', '')"


class _Locked(NamedTuple):
    state: str
    lane: str
    leased: bool
    was_replayed: bool


async def _lock(session: AsyncSession, event_id: UUID) -> _Locked:
    for row in await execute(session, _LOCK, id=event_id):
        return _Locked._make(row)
    raise NotFound("The outbox has no such message.")


async def retry(session: AsyncSession, event_id: UUID) -> None:
    """A published event is replayed to all. One that a relay is publishing now is left to it."""
    async with session.begin():
        row = await _lock(session, event_id)
        if row.state == "discarded" and not row.was_replayed:
            raise Conflict("message-finished", "The message was discarded.")
        if not row.leased:
            update = f"UPDATE outbox_messages SET {_AFRESH}" if row.state in ("pending", "failed") else _REPLAY
            await execute(session, f"{update} WHERE id = %(id)s", id=event_id, queue=None)
            await execute(session, _WAKE_STREAMING_RELAY)


async def discard(session: AsyncSession, event_id: UUID, operator: str) -> None:
    """Gives up on an event that was never sent. Of one that is being sent again, it ends only that replay."""
    async with session.begin():
        row = await _lock(session, event_id)
        if row.state not in ("pending", "failed"):
            raise Conflict("message-finished", f"The message is already {row.state}.")
        if row.leased:
            raise Conflict("being-published", "A relay is publishing the message now, so it may yet arrive.")
        [(first,)] = await execute(
            session,
            "SELECT id FROM outbox_messages WHERE lane = %(lane)s AND state IN ('pending', 'failed')"
            " ORDER BY sequence LIMIT 1",
            lane=row.lane,
        )
        if first != event_id:
            raise Conflict("not-first", f"The message waits behind {first}. Repair that one.")
        await execute(session, _END_REPLAY if row.was_replayed else _DISCARD, id=event_id, operator=operator)
        await execute(session, _WAKE_STREAMING_RELAY)


def _selection(since: datetime, to: Service | None) -> dict[str, object]:
    return {"since": since, "queue": to and to.queue, "topics": to and list(to.subscribes_to)}


async def count_replay(database: Database, since: datetime, to: Service | None = None) -> int:
    async with database.long_transaction() as connection:
        cursor = await connection.execute("SELECT count(*) FROM outbox_messages" + _SINCE, _selection(since, to))
        [(count,)] = await cursor.fetchall()
    return int(count)


async def replay(database: Database, since: datetime, to: Service | None = None) -> int:
    """Queues again what was first published since then: for all, or for `to` alone and only on its topics."""
    # One statement, so that no relay sees a later event pending before an earlier one.
    async with database.long_transaction() as connection:
        cursor = await connection.execute(_REPLAY + _SINCE, _selection(since, to))
        await connection.execute(_WAKE_STREAMING_RELAY)
    return cursor.rowcount
