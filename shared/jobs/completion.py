"""Jobs that never needed an answer from the database share a commit."""

import asyncio
from typing import NamedTuple

import structlog

from shared import limits
from shared.jobs import leases
from shared.jobs.leases import Claimed
from shared.runner import Failure, RunnerDatabase, Transaction
from shared.runner.transaction import Unsent
from shared.telemetry import metrics

log = structlog.get_logger()


class _Finished(NamedTuple):
    job: Claimed
    writes: Unsent
    verdict: asyncio.Future[Failure | None]


async def commit(transaction: Transaction, jobs: list[Claimed]) -> Failure | None:
    """What the jobs wrote commits with their completion, or not at all."""
    try:
        await leases.complete(await transaction.connection(), jobs)
        await transaction.commit()
    except Exception as error:
        return Failure.of_database(error)
    metrics.JOBS_DONE.inc(len(jobs))
    done = [{"job_id": job.id, "type": job.type, "traceparent": job.traceparent} for job in jobs]
    log.info("job done", for_each=done)
    return None


class SharedCommits:
    """One commit at a time, for whatever has gathered. If it fails, each job's writes are sent again alone.

    So no job runs again, or is blamed, for another's fault.
    """

    def __init__(self, database: RunnerDatabase) -> None:
        self._database = database
        self._gathered: list[_Finished] = []
        self._turn = asyncio.Lock()

    async def commit(self, job: Claimed, writes: Unsent) -> Failure | None:
        own = _Finished(job, writes, asyncio.get_running_loop().create_future())
        self._gathered.append(own)
        # Lets in the jobs that finish in the same turn of the event loop.
        await asyncio.sleep(0)
        async with self._turn:
            if not own.verdict.done():
                group, self._gathered = self._gathered, []
                failure = await self._send(group)
                for each in group:
                    is_settled = not failure or failure.kind == "outage" or len(group) == 1
                    each.verdict.set_result(failure if is_settled else await self._send([each]))
        return own.verdict.result()

    async def _send(self, group: list[_Finished]) -> Failure | None:
        async with Transaction(self._database, limits.LOCK_WAIT) as transaction:
            transaction.include(each.writes for each in group)
            return await commit(transaction, [each.job for each in group])
