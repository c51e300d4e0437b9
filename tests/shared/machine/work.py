"""The handlers and jobs. Each writes its name to `effects`, and then fails if the present step says so."""

from datetime import timedelta

from shared import jobs
from shared.database import execute
from shared.events import Event
from shared.inbox import Inbox
from shared.jobs import CannotHandle, Job, RetryLater, Worker
from tests.shared.lab import BatchedNote, Note

NEVER_LATE_SECONDS = 3600
ATTEMPTS = 2
ERRORS = {"raise": RuntimeError, "refuse": CannotHandle, "postpone": lambda: RetryLater(timedelta(minutes=1))}


class NewNote(Event):
    """Only an upgraded replica has a handler for it."""

    type = "note.new.v1"
    name: str


class LongJob(Job):
    type = "long.v1"
    name: str
    parts: int = 3


class LimitedJob(Job):
    type = "limited.v1"
    name: str
    parts: int = 1


class ListedJob(Job):
    type = "listed.v1"
    name: str
    parts: int = 1


EVENTS, JOBS = [Note, BatchedNote, NewNote], [LongJob, LimitedJob, ListedJob]


def register(replica, world, *, is_upgraded):
    inbox, worker, limits = Inbox(), Worker(), {"seconds": NEVER_LATE_SECONDS, "attempts": ATTEMPTS}

    async def write(session, names):
        for name in names:
            await execute(session, "INSERT INTO effects (name) VALUES (%(name)s)", name=name)
        # Of a longer list only some members are at fault, so that it is split and partly succeeds.
        if world.steps.fault in ERRORS and any(len(names) == 1 or "2" in name for name in names):
            raise ERRORS[world.steps.fault]()

    async def handle(session, event):
        world.note_start(event)
        await write(session, [event.name])

    @inbox.on_batch(BatchedNote)
    async def handle_list(session, batch):
        world.note_start(batch[0].event)
        await write(session, [each.event.name for each in batch])

    async def run_in_parts(session, job):
        world.note_start(job)
        for part in range(jobs.current(session).progress or 1, job.parts):
            await write(session, [f"{job.name}/{part}"])
            await jobs.checkpoint(session, part + 1)
            await world.steps.pass_by("after a checkpoint", replica)
        await write(session, [f"{job.name}/{job.parts}"])

    @worker.on_batch(ListedJob, size=3, **limits)
    async def run_list(session, batch):
        world.note_start(batch[0])
        await write(session, [f"{job.name}/1" for job in batch])

    inbox.on(Note)(handle)
    if is_upgraded:
        inbox.on(NewNote)(handle)
    worker.on(LongJob, **limits)(run_in_parts)
    worker.on(LimitedJob, max_running=1, **limits)(run_in_parts)
    return inbox, worker
