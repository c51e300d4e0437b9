"""Look at messages and repair what is stuck. The same routes on every service."""

from uuid import UUID

import structlog
from sqlmodel.ext.asyncio.session import AsyncSession

from shared.broker import dead_letters
from shared.broker.link import connect
from shared.inbox import repairs as inbox_repairs
from shared.inbox.models import InboxState
from shared.ops import listing, status
from shared.ops.schemas import Count, DeadLetter, InboxEntry, OutboxEntry, Replay, RetryFailed, SkipGaps
from shared.outbox import repairs as outbox_repairs
from shared.outbox.models import OutboxState
from shared.runtime import Runtime
from shared.values import Name
from shared.web import problems
from shared.web.auth import Caller
from shared.web.paging import Page, PageDep, PageRequest
from shared.web.routing import CallerDep, RuntimeDep, SessionDep, secured_router

log = structlog.get_logger()
router = secured_router("ops", prefix="/ops", tag="ops")

_ONE = PageRequest(limit=1, cursor=None)
_REFUSED = problems.documented(404, 409)


def _repaired(runtime: Runtime, caller: Caller, action: str, **details: object) -> None:
    log.warning("operator repair", action=action, operator=caller.subject, **details)
    runtime.wake()


async def _outbox_entry(session: AsyncSession, event_id: UUID) -> OutboxEntry:
    return (await listing.outbox(session, _ONE, id=event_id)).items[0]


async def _inbox_entry(session: AsyncSession, row_id: UUID) -> InboxEntry:
    return (await listing.inbox(session, _ONE, id=row_id)).items[0]


@router.get("/status")
async def get_status(runtime: RuntimeDep) -> status.Status:
    """Counts and ages. Those that the broker cannot give just now are null."""
    return await status.of_service(runtime)


@router.get("/outbox")
async def list_outbox(
    session: SessionDep, page: PageDep, state: OutboxState | None = None, subject: Name | None = None
) -> Page[OutboxEntry]:
    return await listing.outbox(session, page, state=state, subject=subject)


@router.get("/inbox")
async def list_inbox(
    session: SessionDep, page: PageDep, state: InboxState | None = None, subject: Name | None = None
) -> Page[InboxEntry]:
    return await listing.inbox(session, page, state=state, subject=subject)


@router.post("/outbox/{id}/retry", status_code=202, responses=_REFUSED)
async def retry_outbox_message(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> OutboxEntry:
    """Tries it again. A published message is sent again."""
    await outbox_repairs.retry(session, id)
    _repaired(runtime, caller, "outbox retry", id=id)
    return await _outbox_entry(session, id)


@router.post("/outbox/{id}/discard", responses=_REFUSED)
async def discard_outbox_message(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> OutboxEntry:
    """Gives up on an aggregate's first unpublished message. Each consumer then needs `skip-gaps`."""
    await outbox_repairs.discard(session, id, caller.subject)
    _repaired(runtime, caller, "outbox discard", id=id)
    return await _outbox_entry(session, id)


@router.post("/outbox/replay", status_code=202)
async def replay_outbox(body: Replay, runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Sends what was published since then again, with the same ids, in order."""
    count = await outbox_repairs.replay(runtime.database, body.since)
    _repaired(runtime, caller, "outbox replay", since=body.since, count=count)
    return Count(count=count)


@router.post("/inbox/{id}/retry", status_code=202, responses=_REFUSED)
async def retry_inbox_message(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> InboxEntry:
    """Tries it again with fresh attempts."""
    await inbox_repairs.retry(session, id)
    _repaired(runtime, caller, "inbox retry", id=id)
    return await _inbox_entry(session, id)


@router.post("/inbox/retry", status_code=202)
async def retry_failed_inbox_messages(runtime: RuntimeDep, caller: CallerDep, body: RetryFailed | None = None) -> Count:
    """Tries every failed message that matches again."""
    body = body or RetryFailed()
    count = await inbox_repairs.retry_failed(runtime.database, body.type, body.since)
    _repaired(runtime, caller, "inbox retry of failed messages", type=body.type, since=body.since, count=count)
    return Count(count=count)


@router.post("/inbox/{id}/discard", responses=_REFUSED)
async def discard_inbox_message(
    id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep, stray: bool = False
) -> InboxEntry:
    """Gives up on an aggregate's stuck first message and lets its followers go.

    With `stray`, it may be one that waits because its sequence is wrong. That sequence stays free for the real event.
    """
    await inbox_repairs.discard(session, id, caller.subject, stray=stray)
    _repaired(runtime, caller, "inbox discard", id=id, stray=stray)
    return await _inbox_entry(session, id)


@router.post("/inbox/skip-gaps")
async def skip_gaps(body: SkipGaps, runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Stops waiting for predecessors that will never come. One that comes after all is stored `discarded`."""
    count = await inbox_repairs.skip_gaps(runtime.database, body.source, body.subject)
    _repaired(runtime, caller, "skip gaps", source=body.source, subject=body.subject, count=count)
    return Count(count=count)


@router.get("/dead-letters")
async def list_dead_letters(runtime: RuntimeDep, page: PageDep) -> Page[DeadLetter]:
    """Shows what the consumer could not store, and leaves it in the dead-letter queue."""
    return await listing.dead(runtime, page)


@router.post("/dead-letters/requeue")
async def requeue_dead_letters(runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Sends every dead letter back to this service's queue."""
    async with connect(runtime.settings.broker_urls, f"{runtime.service.name} dead letters") as link:
        count = await dead_letters.requeue(link, runtime.service)
    _repaired(runtime, caller, "dead-letter requeue", count=count)
    return Count(count=count)
