import asyncio
from collections.abc import Sequence

from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.bench import bodies
from orderflow.shop.bench.specimen import (
    CREDITED,
    CREDITED_IN_LIST,
    NOTED,
    NOTED_SLOWLY,
    PACED_ENTRY,
    PER_SECOND,
    SLOW_SECONDS,
    SPECIMEN,
    WRITE_ENTRY,
    WRITE_IN_LOOP,
    WRITE_LIST,
)
from shared.app import create_app
from shared.events import Event
from shared.inbox import Inbox, Received
from shared.jobs import Job, Worker

inbox, worker = Inbox(), Worker()


class Credited(Event):
    type = CREDITED
    number: int
    raises: bool


class CreditedInList(Credited):
    type = CREDITED_IN_LIST


class Noted(Event):
    type = NOTED
    number: int


class NotedSlowly(Noted):
    type = NOTED_SLOWLY


class WriteEntry(Job):
    type = WRITE_ENTRY
    number: int


class WriteInLoop(WriteEntry):
    type = WRITE_IN_LOOP


class WriteList(WriteEntry):
    type = WRITE_LIST


class PacedEntry(WriteEntry):
    type = PACED_ENTRY
    tenant: str


@inbox.on(Credited)
async def credit(session: AsyncSession, event: Credited) -> None:
    await bodies.credit(session, event.number, event.raises)


@inbox.on_batch(CreditedInList, concurrency=bodies.AT_A_TIME)
async def credit_each(session: AsyncSession, batch: Sequence[Received[CreditedInList]]) -> None:
    for received in batch:
        await credit(session, received.event)


@inbox.on(Noted)
async def note(session: AsyncSession, event: Noted) -> None:
    await bodies.write_entry(session, event.number)


@inbox.on(NotedSlowly)
async def note_slowly(session: AsyncSession, event: NotedSlowly) -> None:
    await asyncio.sleep(SLOW_SECONDS)
    await note(session, event)


@worker.on(WriteEntry, concurrency=bodies.AT_A_TIME)
async def write_entry(session: AsyncSession, job: WriteEntry) -> None:
    await bodies.write_entry(session, job.number)


@worker.on_batch(WriteInLoop)
async def write_each(session: AsyncSession, batch: Sequence[WriteInLoop]) -> None:
    for job in batch:
        await write_entry(session, job)


@worker.on_batch(WriteList)
async def write_all(session: AsyncSession, batch: Sequence[WriteList]) -> None:
    await bodies.write_entries(session, {job.number for job in batch})


worker.on(PacedEntry, max_per_second=PER_SECOND, per="tenant")(write_entry)

app = create_app(SPECIMEN, [], inbox, worker=worker)
