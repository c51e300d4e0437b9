"""What a job can know and do about its own run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from pydantic_core import PydanticSerializationError, from_json
from sqlalchemy.ext.asyncio import AsyncSession

from ..database import as_json, staging
from ..database.staging import AnySession
from ..origin import Origin
from ..runner.call import Call
from ..runner.verdicts import CannotHandle, HandBack
from ..runner.work_types import KnownTypes
from .claims import AFRESH, CHECKPOINT, JobClaim

# Progress is a place to go on from. It is written at every checkpoint, and read with every claim.
MAX_PROGRESS_LENGTH = 64 * 1024


class CannotStore(staging.CannotStore, CannotHandle):
    """Another attempt would come to the same progress, so the job is `failed` at once."""


@dataclass(frozen=True)
class Run:
    # The same on every attempt, so it is the key for a call to the outside.
    id: UUID
    attempt: int
    is_last: bool
    # What the last checkpoint has saved, as it comes back from JSON.
    progress: Any = None
    # A function that takes a list can pass these on to what it adds for this member.
    traceparent: str | None = field(default=None, compare=False)
    origin: Origin = field(default_factory=Origin, compare=False)


@dataclass
class Running:
    """The jobs of one call. Kept in its session's info, under this class."""

    # By the `id()` of the job that the function was given, as two jobs may be equal.
    runs: dict[int, Run]
    claimed: Sequence[JobClaim]
    types: KnownTypes

    def __post_init__(self) -> None:
        self.takes_list = self.claimed[0].work.size is not None
        self.ids_by_key = {claim.content.key: claim.id for claim in self.claimed}


def current(session: AsyncSession, member: object = None) -> Run:
    """The run that a job's session belongs to. A function that takes a list says which `member` it means."""
    running: Running | None = session.info.get(Running)
    if running is None:
        raise LookupError("jobs.current needs the session of a job")
    if not running.takes_list:
        return next(iter(running.runs.values()))
    if id(member) not in running.runs:
        raise LookupError("for a list, jobs.current needs one of its members too: jobs.current(session, job)")
    return running.runs[id(member)]


def own_id_with_key(session: AnySession, key: str | None) -> str | None:
    running: Running | None = session.info.get(Running)
    return running.ids_by_key.get(key) if running and key else None


async def checkpoint(session: AsyncSession, progress: object) -> None:
    """Really commits the job's writes so far, with `progress`. It frees its locks, and its `seconds` start anew.

    Progress that differs from the last gives it fresh attempts too.
    It raises if the job has been cancelled, taken over or paused. Nothing more of this run can commit after that.
    """
    running: Running | None = session.info.get(Running)
    if running is None or running.takes_list:
        raise LookupError("jobs.checkpoint needs the session of a job that does not take a list")
    try:
        text = as_json(progress)
    except PydanticSerializationError:
        raise CannotStore(f"a job's progress must be JSON, which a {type(progress).__name__} is not") from None
    if len(text) > MAX_PROGRESS_LENGTH:
        raise CannotStore(f"a job's progress must fit in {MAX_PROGRESS_LENGTH} characters of JSON")
    saved, call, [claim], [(member, run)] = from_json(text), session.info[Call], running.claimed, running.runs.items()
    has_advanced = saved != run.progress

    def afterwards() -> None:
        if has_advanced:
            claim.attempts, claim.setbacks, claim.open_runs, call.attempt = 0, 0, 1, 1
            running.runs[member] = replace(run, progress=saved, attempt=1, is_last=claim.work.attempts == 1)
        if claim.type in running.types.stopped:
            raise HandBack("its type was paused")

    await call.checkpoint(CHECKPOINT.format(AFRESH if has_advanced else ""), saved, afterwards)
