import asyncio
import os
from typing import ClassVar

from shared import jobs
from shared.database import execute
from shared.inbox import Inbox
from shared.jobs import Job, Worker
from tests.shared.lab import BatchedNote, Note
from tests.shared.lab.receiver import acts

inbox, worker = Inbox(), Worker()


class Chore(Job):
    type: ClassVar[str] = "chore.v1"
    name: str
    act: str = "behave"


class LongChore(Chore):
    type = "long-chore.v1"


@inbox.on(Note)
@worker.on(LongChore, seconds=60)
@worker.on(Chore, seconds=2, attempts=2, concurrency=4)
async def record(session, note):
    await acts.write(session, note.name)
    await getattr(acts, note.act)(session, note.name)


@inbox.on_batch(BatchedNote)
async def record_all(session, batch):
    for received in batch:
        await record(session, received.event)


class PacedChore(Chore):
    type = "paced-chore.v1"


class LongHaul(Chore):
    type = "long-haul.v1"


_OBSERVE = """
INSERT INTO effects (name) SELECT json_build_object(
    'claimed_at', extract(epoch FROM leased_until),
    'running', (SELECT count(*) FROM worker_jobs WHERE state = 'running'))
FROM worker_jobs WHERE id = %(id)s
"""


@worker.on(PacedChore, max_per_second=10, max_running=2)
async def observe_limits(session, _):
    await execute(session, _OBSERVE, id=jobs.current(session).id)
    await asyncio.sleep(0.15)


@worker.on(LongHaul)
async def write_many_rows(session, _):
    done = jobs.current(session).progress or 0
    while done < 200_000:
        await execute(
            session, "INSERT INTO effects (name) SELECT generate_series(%(n)s::int + 1, %(n)s::int + 10000)", n=done
        )
        while await execute(session, "SELECT 1 FROM notebooks WHERE subject = %(n)s", n=str(done)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await jobs.checkpoint(session, done := done + 10_000)


# As many more types of job as this says.
for number in range(int(os.getenv("RECEIVER_MORE_TYPES", 0))):

    class Numbered(Chore):
        type = f"numbered-{number}.v1"

    worker.on(Numbered, seconds=600)(record)


if cron := os.getenv("RECEIVER_CRON"):

    @worker.every(cron)
    async def tick(session):
        [(due,)] = await execute(
            session, "SELECT run_at FROM worker_jobs WHERE id = %(id)s", id=jobs.current(session).id
        )
        await acts.write(session, f"tick {due}")
