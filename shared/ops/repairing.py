"""The /ops routes that repair. Each is logged with the operator's name."""

from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from fastapi import Request, Response

from ..inbox import gaps
from ..inbox import repairs as inbox_repairs
from ..jobs import repairs as job_repairs
from ..outbox import repairs as outbox_repairs
from ..refusals import NotFound
from ..runner import work_types
from ..runner.choice import Retried
from ..runner.work_types import Kind
from ..runtime.process import Runtime
from ..telemetry.logs import log
from ..web import problems
from ..web.auth import Caller
from ..web.paging import Item, Page, PageRequest
from ..web.routing import CallerDep, RuntimeDep
from . import letters, listing, peers
from .access import SessionDep, ops_router
from .looking import subscriber_named
from .schemas import (
    Count,
    DiscardJobs,
    DiscardMessages,
    InboxEntry,
    JobEntry,
    OneType,
    OutboxEntry,
    PauseState,
    Replay,
    RetryJobs,
    RetryMessages,
    ShownLetters,
    SkipGaps,
)

router = ops_router("ops")

_ONE = PageRequest(limit=1, cursor=None)
_REFUSED = problems.documented(404, 409)


def _repaired(runtime: Runtime, caller: Caller, action: str, **details: object) -> None:
    log.warning("operator repair", action=action, operator=caller.subject, **details)
    runtime.wake()


def _only(page: Page[Item]) -> Item:
    if not page.items:
        raise NotFound("The repair was made, and retention has removed the row since.")
    return page.items[0]


def _accepted(response: Response, retried: Retried, work_type: str | None) -> Count:
    query = {"at": retried.at.isoformat()} | ({"type": work_type} if work_type else {})
    response.headers["Location"] = f"retried?{urlencode(query)}"
    return Count(count=retried.rows)


@router.post("/outbox/{id}/retry", status_code=202, responses=_REFUSED)
async def retry_outbox_message(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> OutboxEntry:
    """Tries it again. A published message is sent again."""
    await outbox_repairs.retry(session, id)
    _repaired(runtime, caller, "outbox retry", id=id)
    return _only(await listing.outbox(session, _ONE, id=id))


@router.post("/outbox/{id}/discard", responses=_REFUSED)
async def discard_outbox_message(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> OutboxEntry:
    """Gives up on an aggregate's first unpublished message. Each consumer then needs `skip-gaps`.

    If the message is pending because of a replay, only that replay ends, and it is `published` again.
    """
    await outbox_repairs.discard(session, id, caller.subject)
    _repaired(runtime, caller, "outbox discard", id=id)
    return _only(await listing.outbox(session, _ONE, id=id))


@router.post("/outbox/replay", status_code=202)
async def replay_outbox(body: Replay, runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Sends what was published since then again, with the same ids, in order: to all subscribers, or `to` one."""
    count = await outbox_repairs.replay(runtime.database, body.since, subscriber_named(runtime, body.to, "/to"))
    _repaired(runtime, caller, "outbox replay", since=body.since, to=body.to, count=count)
    return Count(count=count)


@router.post("/inbox/{id}/retry", status_code=202, responses=_REFUSED)
async def retry_inbox_message(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> InboxEntry:
    """Tries it again with fresh attempts."""
    await inbox_repairs.retry(session, id)
    _repaired(runtime, caller, "inbox retry", id=id)
    return _only(await listing.inbox(session, _ONE, id=id))


@router.post("/inbox/retry", status_code=202)
async def retry_inbox_messages(
    runtime: RuntimeDep, caller: CallerDep, response: Response, body: RetryMessages | None = None
) -> Count:
    """Tries every message that matches now, with fresh attempts. `Location` tells what comes of it.

    Those that were `ignored` for want of a handler are applied in the order of their aggregate.
    """
    body = body or RetryMessages()
    retried = await inbox_repairs.retry_all(runtime.database, body.choice)
    _repaired(runtime, caller, "inbox retry in bulk", **body.model_dump(), count=retried.rows)
    return _accepted(response, retried, body.type)


@router.post("/inbox/{id}/discard", responses=_REFUSED)
async def discard_inbox_message(
    id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep, stray: bool = False
) -> InboxEntry:
    """Gives up on an aggregate's stuck first message and lets its followers go.

    With `stray`, it may be one that waits because its sequence is wrong. That sequence stays free for the real event.
    """
    await inbox_repairs.discard(session, id, caller.subject, stray=stray)
    _repaired(runtime, caller, "inbox discard", id=id, stray=stray)
    return _only(await listing.inbox(session, _ONE, id=id))


@router.post("/inbox/discard")
async def discard_inbox_messages(body: DiscardMessages, runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Gives up on every message that matches and is the first of its aggregate, and lets their followers go."""
    count = await inbox_repairs.discard_all(runtime.database, body.choice, caller.subject, body.limit)
    _repaired(runtime, caller, "inbox discard in bulk", **body.model_dump(), count=count)
    return Count(count=count)


@router.post("/inbox/skip-gaps")
async def skip_gaps(body: SkipGaps, runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Stops waiting for each aggregate's first gap, or for those up to `through`. Counts the messages that it frees.

    An event of a skipped gap that comes after all is stored `discarded`.
    """
    count = await gaps.skip_gaps(runtime.database, body.source, body.subject, body.through)
    _repaired(runtime, caller, "skip gaps", **body.model_dump(), count=count)
    return Count(count=count)


@router.post("/jobs/{id}/retry", status_code=202, responses=_REFUSED)
async def retry_job(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> JobEntry:
    """Runs a job now, with the same `run.id`. A failed or retrying one gets fresh attempts.

    If it is a schedule's next tick, the schedule still ticks at that time as well.
    """
    await job_repairs.retry(session, id)
    _repaired(runtime, caller, "job retry", id=id)
    return _only(await listing.jobs(session, _ONE, id=id))


@router.post("/jobs/retry", status_code=202)
async def retry_jobs(
    runtime: RuntimeDep, caller: CallerDep, response: Response, body: RetryJobs | None = None
) -> Count:
    """Runs every job that matches now, with fresh attempts. `Location` tells what comes of it."""
    body = body or RetryJobs()
    retried = await job_repairs.retry_all(runtime.database, body.choice)
    _repaired(runtime, caller, "job retry in bulk", **body.model_dump(), count=retried.rows)
    return _accepted(response, retried, body.type)


@router.post("/jobs/{id}/discard", responses=_REFUSED)
async def discard_job(id: UUID, session: SessionDep, runtime: RuntimeDep, caller: CallerDep) -> JobEntry:
    """Gives up on an unfinished job, and frees its key.

    A run that is under way commits nothing more, but is not stopped: its call to the outside may still arrive.
    """
    await job_repairs.discard(session, id, caller.subject)
    _repaired(runtime, caller, "job discard", id=id)
    return _only(await listing.jobs(session, _ONE, id=id))


@router.post("/jobs/discard")
async def discard_jobs(body: DiscardJobs, runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Gives up on every job that matches. `retrying` includes those that are running again after a failure."""
    count = await job_repairs.discard_all(runtime.database, body.choice, caller.subject)
    _repaired(runtime, caller, "job discard in bulk", **body.model_dump(), count=count)
    return Count(count=count)


def _add_pause_routes(kind: Kind) -> None:
    @router.post(f"/{kind}/pause", responses=problems.documented(404))
    async def pause(body: OneType, runtime: RuntimeDep, caller: CallerDep) -> PauseState:
        """Within 2 s, and until it is resumed, no replica starts this type. Its work is kept, and uses no attempts."""
        await work_types.pause(runtime.database, kind, body.type, caller.subject)
        await runtime.read_types()
        _repaired(runtime, caller, f"{kind} pause", type=body.type)
        return PauseState(type=body.type, paused=True)

    @router.post(f"/{kind}/resume", responses=problems.documented(404))
    async def resume(body: OneType, runtime: RuntimeDep, caller: CallerDep) -> PauseState:
        await work_types.resume(runtime.database, kind, body.type)
        await runtime.read_types()
        _repaired(runtime, caller, f"{kind} resume", type=body.type)
        return PauseState(type=body.type, paused=False)


_add_pause_routes("inbox")
_add_pause_routes("jobs")


@router.post("/dead-letters/requeue")
async def requeue_dead_letters(runtime: RuntimeDep, caller: CallerDep) -> Count:
    """Sends every dead letter back to this service's queue."""
    count = await letters.requeue(runtime)
    _repaired(runtime, caller, "dead-letter requeue", count=count)
    return Count(count=count)


@router.post("/dead-letters/discard")
async def discard_dead_letters(runtime: RuntimeDep, caller: CallerDep, body: ShownLetters | None = None) -> Count:
    """Drops for good the dead letters that a `GET` has shown to an operator. One that has come since is kept."""
    count = await letters.discard(runtime, body.message_ids if body else None)
    _repaired(runtime, caller, "dead-letter discard", count=count)
    return Count(count=count)


@router.post("/peer/{path:path}", include_in_schema=False)
async def tell_peer(
    path: str, peer: str, request: Request, runtime: RuntimeDep, body: dict[str, Any] | None = None
) -> Response:
    return await peers.forward(runtime, request, peer, path, body)
