"""Jobs as the scheduler sees them: a job is due when its time has come, and its type's limits allow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from uuid import UUID

from opentelemetry.trace import Span
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database
from ..origin import Origin
from ..runner.queue import Queue
from ..runner.verdicts import BreaksContract
from ..runner.work import WorkType, read_payload
from ..telemetry import metrics, tracing
from . import claims, limits, schedules
from .claims import ClaimedJob, JobClaim, Wanted
from .limits import Limiter
from .running import Run, Running
from .worker import Worker
from .writer import Job


class JobQueue(Queue[ClaimedJob]):
    table, kind, noun, success = claims.JOBS, "jobs", "job", "job done"
    successes, failures, durations = metrics.JOBS_DONE, metrics.JOB_FAILURES, metrics.JOB_DURATION
    # Outside systems stay down for hours.
    back_off = 3, 6 * 3600
    advice_on_time_out = ". A long job can commit as it goes, with jobs.checkpoint"

    def __init__(self, worker: Worker, database: Database) -> None:
        # Copies, each with slots of its own.
        super().__init__(database, map(replace, worker.types.values()))
        self._types = worker.types
        limited = {name: each.limits for name, each in self._types.items() if each.limits}
        self._limiters = {name: Limiter(database, self.work[name], each) for name, each in limited.items()}

    async def claim(self, room: Mapping[WorkType, int], *, suspects: bool) -> list[JobClaim]:
        limited = {work.name: count for work, count in room.items() if work.has_limits}
        wanted = [Wanted(work.name, count) for work, count in room.items() if not work.has_limits]
        claimed = await claims.lease(self.database, self.work, wanted, suspects=suspects) if wanted else []
        for name in await limits.with_due_jobs(self.database, limited):
            found, seconds = await self._limiters[name].claim(limited[name], suspects=suspects)
            self.look_within(seconds)
            if found and (schedule := self._types[name].schedule):
                await schedules.replace_earlier_ticks(self.database, found[0])
                # `keep_up` would add the next tick too, but up to a second late.
                await schedules.add_next_tick(self.database, name, schedule)
            claimed += found
        return claimed

    async def keep_up(self) -> None:
        await claims.take_back_abandoned(self.database, {claim.token for claim in self.in_flight})
        for name, each in self._types.items():
            if each.schedule:
                await schedules.add_next_tick(self.database, name, each.schedule)
        await schedules.drop_unwanted_ticks(self.database, self.types)
        without_per = [name for name, each in self._types.items() if not (each.limits and each.limits.per)]
        await limits.tidy_up(self.database, without_per)

    async def hold(self, claim: JobClaim, seconds: float) -> None:
        if (its_limits := self._types[claim.type].limits) and its_limits.per:
            await self._limiters[claim.type].hold(claim.content.per_value, seconds)
        else:
            await super().hold(claim, seconds)

    def prepare(self, session: AsyncSession, claimed: Sequence[JobClaim], origins: Sequence[Origin]) -> object:
        job_type = self._types[claimed[0].type]
        contract = job_type.contract
        jobs = [read_payload(contract, contract.type, claim.content.payload) if contract else None for claim in claimed]
        runs = {}
        for job, claim, origin in zip(jobs, claimed, origins, strict=True):
            if job and claim.type in self.types.in_two_versions:
                _refuse_unknown_fields(job, claim.content.payload)
            attempt, traceparent = claim.attempts + 1, tracing.traceparent_of(claim.span)
            is_last = attempt >= job_type.attempts
            runs[id(job)] = Run(UUID(claim.id), attempt, is_last, claim.content.progress, traceparent, origin)
        session.info[Running] = Running(runs, claimed, self.types)
        return jobs if job_type.size else jobs[0]

    def span_of(self, claim: JobClaim) -> Span:
        return tracing.start_job("process", claim.type, claim.id, claim.traceparent)


def _refuse_unknown_fields(job: Job, payload: object) -> None:
    """The other release has a field that this one would drop in silence, so the job is left to it."""
    known = job.model_dump(by_alias=True).keys() | job.model_dump().keys()
    if unknown := payload.keys() - known if isinstance(payload, dict) else None:
        raise BreaksContract(f"this release's {job.type} has no field {min(unknown)}")
