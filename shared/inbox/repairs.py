"""What an operator can do to the inbox. A repair that changes a lane locks its position first, as every writer does.

A repair takes away the row's lease, so a call that is under way leaves no effect.
"""

from collections.abc import Mapping
from uuid import UUID

from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, as_array, as_json, execute
from ..events.envelope import Envelope
from ..refusals import Conflict, NotFound
from ..runner.choice import Choice, Retried
from . import store
from .messages import Lane, Message
from .models import UNFINISHED
from .ordering import LockedLane

# A discard in bulk gives up this many in one transaction, so that it keeps no lane locked for long.
DISCARD_BATCH = 500

_LANE = r"CASE WHEN sequence IS NULL THEN E'\n' || replace(id::text, '-', '') ELSE subject END"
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
    JOIN inbox_positions AS position ON position.source = message.source AND lane = {_LANE}
    WHERE {{chosen}} AND last_error IS NULL ORDER BY lane, position.source FOR UPDATE OF position
) AS locked
"""
# Each is then unfinished again, and so stands in its lane by its sequence. Only a lane's first is made due.
_REVIVE = f"""
WITH chosen AS (
    SELECT id, source, subject, sequence, row_number() OVER (PARTITION BY source, {_LANE} ORDER BY sequence) AS place
    FROM inbox_messages WHERE id = ANY (%(ids)s::uuid[]) AND state = 'ignored'
), interrupted AS (
    -- A later message whose handler is running must give way, as a lane runs one message at a time.
    UPDATE inbox_messages SET lease_token = NULL, open_runs = 0, next_attempt_at = now()
    WHERE state IN ('waiting', 'retrying') AND lease_token IS NOT NULL AND sequence IS NOT NULL
      AND (subject, source) IN (SELECT subject, source FROM chosen WHERE sequence IS NOT NULL)
), revived AS (
    UPDATE inbox_messages SET {_AFRESH}, state = 'waiting', next_attempt_at = CASE WHEN place = 1 THEN now() END
    FROM chosen WHERE inbox_messages.id = chosen.id AND state = 'ignored' RETURNING 1
)
SELECT count(*), now() FROM revived
"""

_CHOSEN_LANES = f"""
SELECT replace(id::text, '-', ''), {_LANE}, source FROM inbox_messages WHERE {{chosen}} ORDER BY sequence, created_at
"""
# In the order in which every other writer locks them.
_LOCK_LANES = """
SELECT FROM inbox_positions
WHERE (lane, source) IN (SELECT each ->> 0, each ->> 1 FROM jsonb_array_elements(%(lanes)s::jsonb) AS each)
ORDER BY lane, source FOR UPDATE
"""
_SIGN = "UPDATE inbox_messages SET discarded_by = %(operator)s WHERE id = ANY (%(ids)s::uuid[])"
_DISCARD_IGNORED = "UPDATE inbox_messages SET state = 'discarded', discarded_by = %(operator)s WHERE {chosen}"


async def _lock(session: AsyncSession, row_id: UUID) -> tuple[Message, str, store.Snapshot]:
    for (body,) in await execute(session, "SELECT body FROM inbox_messages WHERE id = %(id)s", id=row_id):
        message = Message.of(row_id.hex, Envelope.parse(body), body)
        snapshot = await store.lock(session, [], {message.id: message.lane}, skip_locked=False)
        statement = "SELECT state FROM inbox_messages WHERE id = %(id)s FOR UPDATE"
        for (state,) in await execute(session, statement, id=row_id):
            return message, state, snapshot
    raise NotFound("The inbox has no such message.")


async def retry(session: AsyncSession, row_id: UUID) -> None:
    async with session.begin():
        _, state, _ = await _lock(session, row_id)
        if state in ("processed", "discarded"):
            raise Conflict("message-finished", f"The message is already {state}.")
        await execute(session, _RETRY + " WHERE id = %(id)s", id=row_id)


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


def _first_of(lane: LockedLane) -> Message:
    return min(lane.unfinished, key=lambda each: each.sequence)


def _give_up_first(lane: LockedLane) -> None:
    first = _first_of(lane)
    if lane.position.lets_run(first):
        lane.position.move_to(first)
    first.become("discarded", first.last_error)
    lane.unfinished.remove(first)
    if lane.unfinished and (follower := _first_of(lane)).state == "waiting":
        follower.become("waiting", due_in=0)


async def discard(session: AsyncSession, row_id: UUID, operator: str, *, stray: bool = False) -> None:
    async with session.begin():
        message, state, snapshot = await _lock(session, row_id)
        if state not in UNFINISHED:
            raise Conflict("message-finished", f"The message is already {state}.")
        lane = snapshot.lanes[message.lane]
        if (first := _first_of(lane)).id != message.id:
            raise Conflict("not-first", f"The message waits behind {UUID(first.id)}. Repair that one.")
        if not (stray or lane.position.lets_run(first)):
            raise Conflict(
                "not-first",
                "The message waits for one that has not arrived. Replay, or skip gaps;"
                " if its own sequence is wrong, discard it with ?stray=true.",
            )
        _give_up_first(lane)
        await store.save(session, snapshot, [])
        await execute(session, _SIGN, ids=as_array([row_id]), operator=operator)


async def discard_all(database: Database, choice: Choice, operator: str) -> int:
    """As `discard` does, it leaves a message that waits for another."""
    async with database.long_transaction() as connection:
        if choice.state == "ignored":
            statement = _DISCARD_IGNORED.format(chosen=choice.condition)
            return (await connection.execute(statement, choice.parameters | {"operator": operator})).rowcount
        cursor = await connection.execute(_CHOSEN_LANES.format(chosen=choice.condition), choice.parameters)
        chosen = [(row_id, Lane(lane, source)) async for row_id, lane, source in cursor]
    count = 0
    for start in range(0, len(chosen), DISCARD_BATCH):
        async with database.session() as session, session.begin():
            count += await _discard_batch(session, dict(chosen[start : start + DISCARD_BATCH]), choice.state, operator)
    return count


async def _discard_batch(session: AsyncSession, chosen: Mapping[str, Lane], state: str, operator: str) -> int:
    await execute(session, _LOCK_LANES, lanes=as_json(list(chosen.values())))
    snapshot = await store.lock(session, [], chosen, skip_locked=False)
    discarded = []
    for lane in snapshot.lanes.values():
        while lane.unfinished and (first := _first_of(lane)).id in chosen:
            if first.state != state or not lane.position.lets_run(first):
                break
            _give_up_first(lane)
            discarded.append(first.id)
    await store.save(session, snapshot, [])
    await execute(session, _SIGN, ids=as_array(discarded), operator=operator)
    return len(discarded)
