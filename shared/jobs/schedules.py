"""Each schedule's next tick is a job. These statements keep it there, whichever releases are running."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from uuid import UUID, uuid5
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from ..database import Database, as_json
from ..runner.work_types import LIVE_SECONDS, KnownTypes
from .claims import JobClaim

_TICK_NAMESPACE = UUID(int=0)

# The next tick holds its schedule's key, and its id follows from its time. So whichever replicas add it, and
# however late, there is one.
_ADD_TICK = """
INSERT INTO worker_jobs (id, type, key, payload, run_at, origin)
VALUES (%(id)s, %(type)s, %(type)s, %(schedule)s, %(at)s, jsonb_build_object('correlation_id', %(id)s::text))
ON CONFLICT DO NOTHING
"""
# Ours replaces a tick that would come later: one from another cron line, or from when the database's clock was ahead.
# An earlier tick of another line stays for as long as some replica has that line, so that neither loses a tick.
_DROP_OUTDATED_TICK = """
DELETE FROM worker_jobs
WHERE key = %(type)s AND finished_at IS NULL AND run_at > worker_now() AND (
    (run_at > %(at)s AND worker_now() < %(at)s)
    OR (run_at <> %(at)s AND payload <> %(schedule)s::jsonb AND NOT EXISTS (
        SELECT FROM work_types
        WHERE kind = 'jobs' AND type = %(type)s AND changed_at > now() - make_interval(secs => %(live)s))))
"""
# The tick that has just been claimed does the work of earlier ones that wait for another attempt. It takes over their
# progress, and their count, so that a schedule which always fails still ends `failed`.
_REPLACE_EARLIER_TICKS = """
WITH replaced AS (
    UPDATE worker_jobs SET state = 'cancelled', finished_at = now()
    WHERE type = %(type)s AND state = 'retrying' RETURNING attempts, progress, retrying_since
)
UPDATE worker_jobs SET (attempts, progress, retrying_since) = (
    SELECT greatest(worker_jobs.attempts, max(attempts)),
        coalesce(worker_jobs.progress, (array_agg(progress) FILTER (WHERE progress IS NOT NULL))[1]),
        least(worker_jobs.retrying_since, min(retrying_since))
    FROM replaced)
WHERE id = %(id)s RETURNING attempts, progress
"""
_DROP_UNWANTED_TICKS = """
DELETE FROM worker_jobs WHERE id = ANY (ARRAY (
    SELECT id FROM worker_jobs
    WHERE type > 'schedule.' AND type < 'schedule/' AND type <> ALL (%(live)s::text[])
      AND state IN ('scheduled', 'retrying')
    FOR UPDATE SKIP LOCKED))
"""


@dataclass(frozen=True)
class Schedule:
    cron: str
    timezone: str

    def tick_after(self, moment: datetime) -> datetime:
        """In an hour that the clock repeats, cronsim can name a time that has passed."""
        ticks = (tick.astimezone(UTC) for tick in CronSim(self.cron, moment.astimezone(ZoneInfo(self.timezone))))
        return next(tick for tick in ticks if tick > moment)

    def fault(self) -> str | None:
        if len(self.cron.split()) != 5:
            return f"the cron line {self.cron!r} must have five fields: minute, hour, day, month and weekday"
        try:
            self.tick_after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            return f"the cron line {self.cron!r} is not valid: {str(error) or 'it never comes'}"
        except (ZoneInfoNotFoundError, ValueError, OSError):
            return f"there is no time zone {self.timezone!r}; use a name such as Europe/Berlin"
        return None


async def add_next_tick(database: Database, job_type: str, schedule: Schedule) -> None:
    [(now,)] = await database.query("SELECT worker_now()")
    at = schedule.tick_after(now)
    parameters = {"type": job_type, "schedule": as_json(asdict(schedule)), "at": at}
    await database.query(_DROP_OUTDATED_TICK, live=LIVE_SECONDS, **parameters)
    await database.query(_ADD_TICK, id=uuid5(_TICK_NAMESPACE, f"{job_type} {at}"), **parameters)


async def replace_earlier_ticks(database: Database, tick: JobClaim) -> None:
    for attempts, progress in await database.query(_REPLACE_EARLIER_TICKS, type=tick.type, id=tick.id):
        tick.attempts, tick.content = attempts, tick.content._replace(progress=progress)


async def drop_unwanted_ticks(database: Database, types: KnownTypes) -> None:
    await database.query(_DROP_UNWANTED_TICKS, live=list(types.live))
