"""The executor of jobs: a job can be claimed when its time has come."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from uuid import UUID

import structlog
from opentelemetry.trace import Span
from sqlmodel.ext.asyncio.session import AsyncSession

from shared.database import Database
from shared.database.limits import TimeLimits
from shared.jobs import claims
from shared.jobs.claims import ClaimedJob
from shared.jobs.worker import JobType, Worker
from shared.jobs.writer import RUN, Run
from shared.runner.call import CallDatabase
from shared.runner.claims import Claim
from shared.runner.executor import PORTION_SECONDS, Executor, WorkType
from shared.runner.places import Places
from shared.telemetry import metrics, tracing

log = structlog.get_logger()

# The pause between a job's attempts triples from a second up to this: outside systems stay down for hours.
MAX_BACKOFF_SECONDS = 6 * 3600
# For quick jobs, a claim for each few costs as much as they do. So up to this many are claimed for each place.
MAX_AHEAD = 16


class JobDispatcher(Executor[ClaimedJob]):
    """Each type has its own places and its own connections, so none delays another."""

    table, noun, failures = claims.JOBS, "job", metrics.JOB_FAILURES
    kind = "jobs"
    # A job that is cancelled while it waits for a place should not start, as it may call the outside.
    trusted_seconds = 2 * PORTION_SECONDS

    def __init__(self, worker: Worker, url: str, database: Database) -> None:
        super().__init__(database)
        self._types = worker.types
        self.versions = dict.fromkeys(worker.types, "")
        self._schedules = {name: each.schedule for name, each in worker.types.items() if each.schedule}
        self._work = {name: _work_type(each, url) for name, each in worker.types.items()}
        # The types that had no room at the last look for abandoned jobs.
        self._passed_over: set[str] = set()
        self.call_databases = [work.database for work in self._work.values()]

    async def claim_due(self) -> bool:
        # Otherwise a backlog would take each place as it comes free, ahead of the jobs of a dead process.
        if with_room := self._passed_over & self._room().keys():
            self._passed_over -= with_room
            await self._claim_abandoned()
        # While jobs in hand wait for a place, the next claim waits until half of them have had one.
        room = {
            name: free
            for name, free in self._room().items()
            if 2 * free > self._types[name].concurrency * (self._ahead(name) - 1)
        }
        for_ticks = {name: room.pop(name) for name in self._schedules if name in room}
        self._start_each(jobs := await claims.claim_due(self._database, room))
        self._start_each(ticks := await claims.claim_due_ticks(self._database, for_ticks))
        # `keep_up` would add the next tick too, but up to two seconds late.
        for tick in ticks:
            await claims.add_next_tick(self._database, tick.content.type, self._schedules[tick.content.type])
        return bool(jobs or ticks)

    async def keep_up(self) -> None:
        self._passed_over = self._types.keys() - self._room().keys()
        await self._claim_abandoned()
        for name, schedule in self._schedules.items():
            await claims.add_next_tick(self._database, name, schedule)

    async def _claim_abandoned(self) -> None:
        await self._claim_left_running(suspects=False)
        await self._claim_suspect()

    async def _claim_suspect(self) -> None:
        if not self.has_suspect:
            await self._claim_left_running(suspects=True)

    async def _claim_left_running(self, *, suspects: bool) -> None:
        running = [claim.id for claim in self.in_hand]
        self._start_each(await claims.claim_abandoned(self._database, self._room(), running, suspects=suspects))

    def _ahead(self, name: str) -> int:
        return min(int(self._work[name].portion), MAX_AHEAD)

    def _room(self) -> dict[str, int]:
        taken = Counter(claim.content.type for claim in self.in_hand)
        room = {name: each.concurrency * self._ahead(name) - taken[name] for name, each in self._types.items()}
        return {name: free for name, free in room.items() if free > 0}

    def _start_each(self, claimed: list[Claim[ClaimedJob]]) -> None:
        for claim in claimed:
            self.start(self._work[claim.content.type], [claim])

    def _span_of(self, claim: Claim[ClaimedJob]) -> Span:
        return tracing.start_job("process", claim.content.type, claim.id, claim.content.traceparent)

    def _log_fields(self, claim: Claim[ClaimedJob]) -> dict[str, object]:
        return {"job_id": claim.id, "type": claim.content.type, "traceparent": claim.content.traceparent}

    def _report_done(self, done: Sequence[Claim[ClaimedJob]]) -> None:
        metrics.JOBS_DONE.inc(len(done))
        log.info("job done", for_each=[self._log_fields(claim) for claim in done])


def _work_type(job_type: JobType, url: str) -> WorkType[ClaimedJob]:
    return WorkType(
        code=partial(_call, job_type),
        seconds=job_type.seconds,
        attempts=job_type.attempts,
        back_off=_back_off,
        places=Places(job_type.concurrency),
        database=CallDatabase(url, job_type.concurrency, TimeLimits(statement=job_type.seconds)),
        # Until it has proved quick, its jobs are left for whichever replica has a free place.
        portion=1,
        takes_list=False,
    )


async def _call(job_type: JobType, session: AsyncSession, claimed: Sequence[Claim[ClaimedJob]]) -> None:
    [claim] = claimed
    session.info[RUN] = Run(UUID(claim.id), claim.attempts + 1, claim.attempts + 1 >= job_type.attempts)
    with tracing.within(claim.span):
        await job_type.call(session, claim.content.payload)


def _back_off(attempts: int) -> float:
    """The jitter spreads out jobs that failed together."""
    return min(3.0 ** min(attempts - 1, 20), MAX_BACKOFF_SECONDS) * random.uniform(0.9, 1)
