"""The executor of jobs: a job can be claimed when its time has come, and its type's limits allow."""

import asyncio
import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from uuid import UUID

from opentelemetry.trace import Span
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database
from ..database.limits import TimeLimits
from ..origin import Origin
from ..runner.call import Around, CallDatabase
from ..runner.claims import Claim
from ..runner.executor import Executor
from ..runner.places import Places
from ..runner.verdicts import BreaksContract, Failure
from ..runner.work import PORTION_SECONDS, WorkType, read_payload
from ..runner.work_types import KnownTypes
from ..telemetry import metrics, tracing
from ..telemetry.logs import log
from . import claims, limits, schedules
from .claims import ClaimedJob, Wanted
from .limits import Limiter
from .running import Run, Running
from .worker import JobType, Worker
from .writer import Job

# The pause between a job's attempts triples from a second up to this: outside systems stay down for hours.
MAX_BACKOFF_SECONDS = 6 * 3600
# For quick jobs, a claim for each few costs as much as they do. So up to this many are claimed for each place.
MAX_AHEAD = 16
# After this many failures in a row, each further one keeps its place for a moment. Calls to a dead system fail so
# quickly that a backlog of them would otherwise take the whole processor.
FAILURES_BEFORE_REST, REST_SECONDS = 50, 0.2
# Each claim begins with either state, so that neither new jobs nor a backlog of retries can starve the other.
# It is by chance, since strict turns can fall into step with a limit.
_ORDERS_OF_STATES = (("scheduled", "retrying"), ("retrying", "scheduled"))

JobClaim = Claim[ClaimedJob]


class JobDispatcher(Executor[ClaimedJob]):
    """Each type has its own places and its own connections, so none delays another."""

    table, kind, noun = claims.JOBS, "jobs", "job"
    failures, durations = metrics.JOB_FAILURES, metrics.JOB_DURATION
    advice_on_time_out = ". A long job can commit as it goes, with jobs.checkpoint"
    # A job that is cancelled while it waits for a place should not start, as it may call the outside.
    trusted_seconds = 2 * PORTION_SECONDS

    def __init__(self, worker: Worker, url: str, database: Database, around: Around | None = None) -> None:
        super().__init__(database, worker.versions, around)
        self._types = worker.types
        self._work = {name: _work_type(each, url, self.types) for name, each in worker.types.items()}
        self._limiters = {name: Limiter(database, name, each) for name, each in worker.limits.items()}
        self._dice = random.Random(0)
        self._failures_in_a_row = Counter[str]()
        # The types that had no room at the last look for abandoned jobs.
        self._passed_over: set[str] = set()
        self.call_databases = [work.database for work in self._work.values()]

    async def claim_due(self) -> bool:
        # Otherwise a backlog would take each place as it comes free, ahead of the jobs of a dead process.
        if with_room := self._passed_over & self._room().keys():
            self._passed_over -= with_room
            await self._claim_abandoned()
        # While jobs in hand wait for a place, the next claim waits until half of them have had one.
        wanted = {
            name: Wanted(name, free, self._dice.choice(_ORDERS_OF_STATES))
            for name, free in self._room().items()
            if 2 * free > self._types[name].concurrency * (self._ahead(name) - 1)
        }
        limited = {name: wanted.pop(name) for name in self._limiters if name in wanted}
        self._start_all(claimed := await claims.claim_due(self._database, list(wanted.values())))
        for name in await limits.with_due_jobs(self._database, limited):
            claimed += await self._claim_limited(limited[name])
        return bool(claimed)

    async def _claim_limited(self, wanted: Wanted) -> list[JobClaim]:
        claimed, seconds = await self._limiters[wanted.type].claim(wanted)
        self.look_again_within(seconds)
        if claimed and (schedule := self._types[wanted.type].schedule):
            await schedules.replace_earlier_ticks(self._database, claimed[0])
            # `keep_up` would add the next tick too, but up to two seconds late.
            await schedules.add_next_tick(self._database, wanted.type, schedule)
        self._start_all(claimed)
        return claimed

    async def keep_up(self) -> None:
        self._passed_over = self._types.keys() - self._room().keys()
        await self._claim_abandoned()
        for name, each in self._types.items():
            if each.schedule:
                await schedules.add_next_tick(self._database, name, each.schedule)
        await schedules.drop_unwanted_ticks(self._database, self.types)
        without_per = [name for name, each in self._types.items() if not (each.limits and each.limits.per)]
        await limits.tidy_up(self._database, without_per)

    async def _claim_abandoned(self) -> None:
        await self._claim_left_running(suspects=False)
        await self._claim_suspect()

    async def _claim_suspect(self) -> None:
        if not self.has_suspect:
            await self._claim_left_running(suspects=True)

    async def _claim_left_running(self, *, suspects: bool) -> None:
        running = [claim.id for claim in self.in_hand]
        claimed = await claims.claim_abandoned(self._database, self._room(), running, suspects=suspects)
        self._start_all([claim for claim in claimed if claim.content.type not in self._limiters])
        for claim in claimed:
            if limiter := self._limiters.get(claim.content.type):
                self.start(self._work[claim.content.type], [claim], after=await limiter.book_start(claim.content))

    def _ahead(self, name: str) -> int:
        """A job with limits must start when it is claimed, and lists are portions already."""
        each = self._types[name]
        return 1 if each.limits or each.size else min(int(self._work[name].portion), MAX_AHEAD)

    def _list_size(self, name: str) -> int:
        return int(min(self._types[name].size or 1, self._work[name].portion))

    def _room(self) -> dict[str, int]:
        """How many jobs of each type may be claimed now."""
        calls = {
            name: each.concurrency * self._ahead(name) - self._work[name].calls for name, each in self._types.items()
        }
        stopped = self.types.stopped
        return {name: free * self._list_size(name) for name, free in calls.items() if free > 0 and name not in stopped}

    def _start_all(self, claimed: list[JobClaim]) -> None:
        groups: dict[tuple[str, object], list[JobClaim]] = {}
        for claim in claimed:
            groups.setdefault((claim.content.type, claim.baggage), []).append(claim)
        for (name, _), group in groups.items():
            size = self._list_size(name)
            for start in range(0, len(group), size):
                self.start(self._work[name], group[start : start + size])

    async def _hold(self, claim: JobClaim, seconds: float) -> None:
        if (its_limits := self._types[claim.content.type].limits) and its_limits.per:
            await self._limiters[claim.content.type].hold(claim.content, seconds)
        else:
            await super()._hold(claim, seconds)

    async def _record(self, work: WorkType[ClaimedJob], claimed: Sequence[JobClaim], failure: Failure) -> None:
        await super()._record(work, claimed, failure)
        if failure.kind == "raised":
            self._failures_in_a_row[name := claimed[0].content.type] += 1
            if self._failures_in_a_row[name] > FAILURES_BEFORE_REST and not work.takes_list:
                work.portion = 1
                await asyncio.sleep(REST_SECONDS)

    def _origin_of(self, claim: JobClaim) -> Origin:
        return claim.content.origin.while_running(claim.id, claim.content.subject)

    def _span_of(self, claim: JobClaim) -> Span:
        return tracing.start_job("process", claim.content.type, claim.id, claim.content.traceparent)

    def _log_fields(self, claim: JobClaim) -> dict[str, object]:
        job = claim.content
        fields = {"job_id": claim.id, "type": job.type, "subject": job.subject, "traceparent": job.traceparent}
        return {**fields, **job.origin.fields()}

    def _report_done(self, done: Sequence[JobClaim]) -> None:
        self._failures_in_a_row[done[0].content.type] = 0
        metrics.JOBS_DONE.inc(len(done))
        log.info("job done", for_each=[self._log_fields(claim) for claim in done])


def _work_type(job_type: JobType, url: str, types: KnownTypes) -> WorkType[ClaimedJob]:
    return WorkType(
        function=job_type.function,
        prepare=partial(_prepare, job_type, types),
        takes_list=job_type.size is not None,
        seconds=job_type.seconds,
        seconds_for_list=job_type.seconds,
        attempts=job_type.attempts,
        deaths=job_type.attempts,
        back_off=_back_off,
        places=Places(job_type.concurrency),
        database=CallDatabase(url, job_type.concurrency, TimeLimits(statement=job_type.seconds)),
        # Until a type has proved quick, its jobs are left for whichever replica has a free place.
        portion=job_type.size or 1,
    )


def _prepare(
    job_type: JobType, types: KnownTypes, session: AsyncSession, claimed: Sequence[JobClaim], origins: Sequence[Origin]
) -> object:
    contract, takes_list = job_type.contract, job_type.size is not None
    jobs = [read_payload(contract, contract.type, claim.content.payload) if contract else None for claim in claimed]
    runs = {}
    for job, claim, origin in zip(jobs, claimed, origins, strict=True):
        if job and job_type.name in types.in_two_versions:
            _refuse_unknown_fields(job, claim.content.payload)
        attempt, traceparent = claim.attempts + 1, tracing.traceparent_of(claim.span)
        is_last = attempt >= job_type.attempts
        runs[id(job)] = Run(UUID(claim.id), attempt, is_last, claim.content.progress, traceparent, origin)
    keys = {claim.content.key: claim.id for claim in claimed if claim.content.key}
    session.info[Running] = Running(runs, keys, takes_list)
    return jobs if takes_list else jobs[0]


def _refuse_unknown_fields(job: Job, payload: object) -> None:
    """The other release has a field that this one would drop in silence, so the job is left to it."""
    known = job.model_dump(by_alias=True).keys() | job.model_dump().keys()
    if unknown := payload.keys() - known if isinstance(payload, dict) else None:
        raise BreaksContract(f"this release's {job.type} has no field {min(unknown)}")


def _back_off(attempts: int) -> float:
    """The jitter spreads out jobs that failed together."""
    return min(3.0 ** min(attempts - 1, 20), MAX_BACKOFF_SECONDS) * random.uniform(0.9, 1)
