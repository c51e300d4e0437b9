"""The /ops routes that change nothing. A viewer gets no payloads, and of an error only its cause."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar, get_args
from uuid import UUID

from fastapi import Depends, Query, Request, Response
from pydantic import TypeAdapter

from ..events.envelope import MAX_EVENT_BYTES
from ..inbox import gaps
from ..inbox.models import InboxState
from ..jobs.models import JobState
from ..outbox import repairs as outbox_repairs
from ..outbox.models import OutboxState
from ..refusals import Invalid
from ..runner.work_types import Kind
from ..runtime.process import Runtime
from ..topology import Service
from ..values import Moment, Name, Text
from ..web.auth import Caller
from ..web.paging import Page, PageDep, cursor_for
from ..web.routing import CallerDep, RuntimeDep
from . import activity, failures, finding, letters, listing, peers, status
from .access import LOGIN, SessionDep, ops_router
from .schemas import (
    About,
    Box,
    Count,
    DeadLetters,
    Entry,
    Found,
    GapEntry,
    InboxEntry,
    JobEntry,
    OutboxEntry,
    Reason,
    SequenceNumber,
    TypeName,
)

router = ops_router("ops", "ops:read")

_GAP_KEY = TypeAdapter(tuple[Name, SequenceNumber])

E = TypeVar("E", bound=Entry)
PayloadLimit = Annotated[int, Query(ge=0, le=MAX_EVENT_BYTES, description="Larger payloads, in bytes, are left out")]


def _is_operator(caller: Caller) -> bool:
    return "ops" in caller.scopes


async def _filters(
    caller: CallerDep,
    type: TypeName | None = None,
    reason: Reason | None = None,
    failing: Annotated[bool, Query(description="Only those whose last attempt failed")] = False,
    cause: Annotated[Text | None, Query(description="As `failures` gives it")] = None,
    digest: Annotated[Text | None, Query(description="That of one error, as `failures` gives it")] = None,
    subject: Name | None = None,
    id: UUID | None = None,
    payload_limit: PayloadLimit = MAX_EVENT_BYTES,
) -> dict[str, Any]:
    # With it, a viewer could test guesses at an error.
    if digest and not _is_operator(caller):
        raise Invalid("invalid-request", "A list of one error needs the scope ops.", pointer="/query/digest")
    by_error = {"failing": failing, "cause": cause, "digest": digest}
    return {"type": type, "reason": reason, "subject": subject, "id": id, "payload_limit": payload_limit, **by_error}


Filters = Annotated[dict[str, Any], Depends(_filters)]


def _for(caller: Caller, page: Page[E]) -> Page[E]:
    if not _is_operator(caller):
        page.items = [entry.for_viewer() for entry in page.items]
    return page


def _hide_errors(caller: Caller, pauses: Iterable[status.Pause | activity.TypeActivity]) -> None:
    """A type that has paused itself has the error in `paused_by`. A viewer gets the exception's name."""
    for each in () if _is_operator(caller) else pauses:
        each.paused_by = each.paused_by and each.paused_by.partition(": ")[0]


def subscriber_named(runtime: Runtime, to: str | None, pointer: str) -> Service | None:
    if to is None:
        return None
    names = {each.name.lower(): each for each in status.subscribers_of(runtime.service)}
    if subscriber := names.get(to.strip().lower()):
        return subscriber
    detail = f"`to` must name a subscriber of {runtime.service.name}: {', '.join(names) or 'it has none'}."
    raise Invalid("invalid-request", detail, pointer=pointer)


@router.get("/about")
async def get_about(request: Request, runtime: RuntimeDep, caller: CallerDep) -> About:
    """Which service this is, and what the token may do. It needs neither the database nor the broker."""
    service = runtime.service
    return About(
        service=service.name,
        other_services=[each.name for each in service.topology if each.package and each.name != service.name],
        peers=runtime.settings.console_peers,
        caller=caller.subject,
        may_repair=_is_operator(caller),
        has_docs=LOGIN not in request.scope,
    )


@router.get("/status")
async def get_status(runtime: RuntimeDep, caller: CallerDep) -> status.Status:
    """Counts and ages. Those that the broker cannot give just now are null."""
    found = await status.of_service(runtime)
    _hide_errors(caller, [*found.inbox.pauses, *found.jobs.pauses])
    return found


@router.get("/activity")
async def get_activity(runtime: RuntimeDep, caller: CallerDep) -> activity.Activity:
    """Each type's rate, backlog and last time, each schedule's next tick, and the latest events."""
    found = await activity.of_service(runtime.database, runtime.service)
    _hide_errors(caller, found.types)
    return found


@router.get("/find")
async def find(runtime: RuntimeDep, text: Annotated[Name, Query(description="As it was pasted")]) -> Found:
    """The subject that is meant by a subject, by the id of an event or a job, or by an unfinished job's key."""
    return await finding.find(runtime.database, runtime.service, text)


@router.get("/outbox")
async def list_outbox(
    session: SessionDep, caller: CallerDep, page: PageDep, filters: Filters, state: OutboxState | None = None
) -> Page[OutboxEntry]:
    return _for(caller, await listing.outbox(session, page, state=state, **filters))


@router.get("/inbox")
async def list_inbox(
    session: SessionDep, caller: CallerDep, page: PageDep, filters: Filters, state: InboxState | None = None
) -> Page[InboxEntry]:
    return _for(caller, await listing.inbox(session, page, state=state, **filters))


@router.get("/jobs")
async def list_jobs(
    session: SessionDep,
    caller: CallerDep,
    page: PageDep,
    filters: Filters,
    state: JobState | None = None,
    due: Annotated[bool, Query(description="The same as `reason=due`")] = False,
) -> Page[JobEntry]:
    filters["reason"] = "due" if due else filters["reason"]
    return _for(caller, await listing.jobs(session, page, state=state, **filters))


def _add_failures_route(box: Box) -> None:
    @router.get(f"/{box}/failures")
    async def list_failures(runtime: RuntimeDep, caller: CallerDep) -> failures.Failures:
        """What has failed or is being retried, by type and cause, the largest group first."""
        return await failures.groups(runtime.database, box, with_errors=_is_operator(caller))


def _add_results_route(kind: Kind) -> None:
    @router.get(f"/{kind}/retried")
    async def count_results(runtime: RuntimeDep, at: Moment, type: TypeName | None = None) -> failures.RetryResults:
        """What has come of a retry in bulk. Its answer has this address in `Location`."""
        return await failures.results(runtime.database, kind, at, type)


for box in get_args(Box):
    _add_failures_route(box)
for kind in get_args(Kind):
    _add_results_route(kind)


@router.get("/outbox/replay")
async def count_replay(runtime: RuntimeDep, since: Moment, to: Name | None = None) -> Count:
    """How many events that replay would send. It sends none."""
    return Count(
        count=await outbox_repairs.count_replay(runtime.database, since, subscriber_named(runtime, to, "/query/to"))
    )


@router.get("/inbox/skip-gaps")
async def list_gaps(
    runtime: RuntimeDep,
    page: PageDep,
    source: Name,
    subject: Name | None = None,
    through: SequenceNumber | None = None,
) -> Page[GapEntry]:
    """What a POST with the same fields would give up. It skips nothing."""
    after = page.after(_GAP_KEY) or ("", 0)
    found = await gaps.list_gaps(runtime.database, source, subject, through, after=after, limit=page.limit + 1)
    shown = found[: page.limit]
    next_cursor = cursor_for([shown[-1].subject, shown[-1].message_sequence]) if len(found) > len(shown) else None
    return Page(items=[GapEntry(**gap._asdict()) for gap in shown], next_cursor=next_cursor)


@router.get("/dead-letters")
async def list_dead_letters(runtime: RuntimeDep, caller: CallerDep, page: PageDep) -> DeadLetters:
    """Shows what the consumer could not store, and leaves it in the dead-letter queue."""
    return await letters.look(runtime, page, with_bodies=_is_operator(caller))


@router.get("/peer/{path:path}", include_in_schema=False)
async def ask_peer(path: str, peer: str, request: Request, runtime: RuntimeDep) -> Response:
    return await peers.forward(runtime, request, peer, path, None)
