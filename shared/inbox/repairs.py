"""What an operator can do to the inbox. A repair that changes a lane locks its position first, as every writer does.

A repair takes away the row's lease, so a call that is under way leaves no effect.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any
from uuid import UUID

from sqlalchemy import Row
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, as_array, as_json, execute
from ..refusals import Conflict, NotFound
from ..runner.choice import Choice, Retried
from .claims import FINISH, FIRST_OF_LANE, HAS_NO_GAP, LANE, WAKE
from .models import UNFINISHED

# A discard in bulk gives up this many in one transaction, so that it keeps no lane locked for long.
DISCARD_BATCH = 500

_AFRESH = "attempts = 0, open_runs = 0, setbacks = 0, finished_at = NULL, lease_token = NULL, retried_at = now()"
_RETRY = f"UPDATE inbox_messages SET {_AFRESH}, state = 'retrying', next_attempt_at = now()"

# It needs no position: each row stays unfinished, and is left due. One that is locked or leased is being tried now.
_RETRY_CHOSEN = f"""
WITH retried AS (
    {_RETRY} WHERE id = ANY (ARRAY (
        SELECT id FROM inbox_messages WHERE {{chosen}} AND lease_token IS NULL FOR UPDATE SKIP LOCKED))
    RETURNING 1)
SELECT count(*), now() FROM retried
"""

# An ignored message with a `last_error` is from before the service subscribed, and none of its business.
_LOCK_IGNORED = f"""
SELECT coalesce(array_agg(id), ARRAY[]::uuid[])::text FROM (
    SELECT id FROM inbox_messages AS message
    JOIN inbox_positions AS position ON position.source = message.source AND lane = {LANE}
    WHERE {{chosen}} AND last_error IS NULL ORDER BY lane, position.source FOR UPDATE OF position
) AS locked
"""
# Each is then unfinished again, and so stands in its lane by its sequence. Only a lane's first is made due.
_REVIVE = f"""
WITH chosen AS (
    SELECT id, source, subject, sequence, row_number() OVER (PARTITION BY source, {LANE} ORDER BY sequence) AS place
    FROM inbox_messages WHERE id = ANY (%(ids)s::uuid[]) AND state = 'ignored'
), put_back AS (
    -- A later message now stands behind it. Only one whose handler is running goes on, and is waited for.
    UPDATE inbox_messages SET state = 'waiting', lease_token = NULL, next_attempt_at = NULL
    WHERE state IN ('waiting', 'retrying') AND next_attempt_at IS NOT NULL AND sequence IS NOT NULL
      AND (lease_token IS NULL OR next_attempt_at < now())
      AND (subject, source) IN (SELECT subject, source FROM chosen WHERE sequence IS NOT NULL)
), revived AS (
    UPDATE inbox_messages SET {_AFRESH}, state = 'waiting', next_attempt_at = CASE WHEN place = 1 THEN now() END
    FROM chosen WHERE inbox_messages.id = chosen.id AND state = 'ignored' RETURNING 1
)
SELECT count(*), now() FROM revived
"""

_CHOSEN_IDS = "SELECT id FROM inbox_messages WHERE {chosen} ORDER BY sequence, created_at"
# In the order in which every other writer locks them.
_LOCK_LANES = f"""
SELECT FROM inbox_positions WHERE (lane, source) IN (
    SELECT {LANE}, source FROM inbox_messages WHERE id = ANY (%(ids)s::uuid[]))
ORDER BY lane, source FOR UPDATE
"""
_STANDINGS = f"""
SELECT id, state, subject, source, {FIRST_OF_LANE} AS first, {HAS_NO_GAP} AS has_no_gap
FROM inbox_messages AS message WHERE id = ANY (%(ids)s::uuid[]) FOR UPDATE
"""
_DISCARDED = "state = 'discarded', discarded_by = %(operator)s"
_DISCARD = FINISH.format(chosen="id = ANY (%(ids)s::uuid[])", outcome=_DISCARDED)
# Its lane stays where it is, so the sequence is still free.
_DISCARD_STRAY = f"""
UPDATE inbox_messages SET {_DISCARDED}, finished_at = now(), next_attempt_at = NULL, lease_token = NULL
WHERE id = %(id)s
"""
_DISCARD_IGNORED = f"UPDATE inbox_messages SET {_DISCARDED} WHERE {{chosen}}"


async def _lock(session: AsyncSession, row_id: UUID) -> Row[*tuple[Any, ...]]:
    await execute(session, _LOCK_LANES, ids=as_array([row_id]))
    # A later statement than the lock, so that it sees all that the lock's last holder committed.
    for message in await execute(session, _STANDINGS, ids=as_array([row_id])):
        return message
    raise NotFound("The inbox has no such message.")


async def retry(session: AsyncSession, row_id: UUID) -> None:
    async with session.begin():
        state = (await _lock(session, row_id)).state
        if state in ("processed", "discarded"):
            raise Conflict("message-finished", f"The message is already {state}.")
        await execute(
            session,
            _REVIVE if state == "ignored" else _RETRY + " WHERE id = ANY (%(ids)s::uuid[])",
            ids=as_array([row_id]),
        )


async def retry_all(database: Database, choice: Choice) -> Retried:
    async with database.long_transaction() as connection:
        if choice.state == "ignored":
            locked = await connection.execute(_LOCK_IGNORED.format(chosen=choice.condition), choice.parameters)
            [(ids,)] = await locked.fetchall()
            # A later statement than the lock, so that it sees all that the lock's last holder committed.
            cursor = await connection.execute(_REVIVE, {"ids": ids})
        else:
            cursor = await connection.execute(_RETRY_CHOSEN.format(chosen=choice.condition), choice.parameters)
        [row] = await cursor.fetchall()
    return Retried._make(row)


async def _give_up(session: AsyncSession, messages: Sequence[Row[*tuple[Any, ...]]], operator: str) -> None:
    await execute(session, _DISCARD, ids=as_array(each.id for each in messages), operator=operator)
    await execute(session, WAKE, lanes=as_json([{"subject": each.subject, "source": each.source} for each in messages]))


async def discard(session: AsyncSession, row_id: UUID, operator: str, *, stray: bool = False) -> None:
    async with session.begin():
        message = await _lock(session, row_id)
        if message.state not in UNFINISHED:
            raise Conflict("message-finished", f"The message is already {message.state}.")
        if message.first != message.id:
            raise Conflict("not-first", f"The message waits behind {message.first}. Repair that one.")
        if message.has_no_gap:
            await _give_up(session, [message], operator)
        elif stray:
            await execute(session, _DISCARD_STRAY, id=row_id, operator=operator)
        else:
            raise Conflict(
                "not-first",
                "The message waits for one that has not arrived. Replay, or skip gaps;"
                " if its own sequence is wrong, discard it with ?stray=true.",
            )


async def discard_all(database: Database, choice: Choice, operator: str, limit: int | None = None) -> int:
    """As `discard` does, it leaves a message that waits for another."""
    async with database.long_transaction() as connection:
        if choice.state == "ignored":
            statement = _DISCARD_IGNORED.format(chosen=choice.condition)
            return (await connection.execute(statement, choice.parameters | {"operator": operator})).rowcount
        cursor = await connection.execute(_CHOSEN_IDS.format(chosen=choice.condition), choice.parameters)
        chosen = iter([row_id async for (row_id,) in cursor])
    count = 0
    while batch := list(islice(chosen, min(DISCARD_BATCH, limit - count) if limit else DISCARD_BATCH)):
        ids = as_array(batch)
        async with database.session() as session, session.begin():
            await execute(session, _LOCK_LANES, ids=ids)
            # Each round takes the first of every lane.
            while firsts := [
                each
                for each in await execute(session, _STANDINGS, ids=ids)
                if each.state == choice.state and each.first == each.id and each.has_no_gap
            ]:
                await _give_up(session, firsts, operator)
                count += len(firsts)
    return count
