"""Where a service registers its jobs and schedules."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from sqlmodel.ext.asyncio.session import AsyncSession

from shared.events import payloads
from shared.jobs.writer import Job
from shared.runner.verdicts import CannotHandle
from shared.telemetry.errors import describe

J = TypeVar("J", bound=Job)
JobFunction = Callable[[AsyncSession, J], Awaitable[None]]
TickFunction = Callable[[AsyncSession], Awaitable[None]]


@dataclass(frozen=True)
class Schedule:
    cron: str
    timezone: str

    def tick_after(self, moment: datetime) -> datetime:
        """In an hour that the clock repeats, cronsim can name a time that has passed."""
        ticks = (tick.astimezone(UTC) for tick in CronSim(self.cron, moment.astimezone(ZoneInfo(self.timezone))))
        return next(tick for tick in ticks if tick > moment)


@dataclass(frozen=True)
class JobType:
    name: str
    # Takes the job's stored payload.
    call: Callable[[AsyncSession, Any], Awaitable[None]]
    seconds: float
    attempts: int
    concurrency: int
    schedule: Schedule | None = None
    contract: type[Job] | None = None


class Worker:
    """A service's jobs. One may run more than once, and its database effects commit once, with its completion.

    Its session is as a handler's, and takes no connection until it is first used. So call outside first, with
    `jobs.current(session).id` as the key by which the other side drops a repeat, and write afterwards.
    """

    def __init__(self) -> None:
        self.types: dict[str, JobType] = {}

    def on(
        self, contract: type[J], *, seconds: float = 30, attempts: int = 10, concurrency: int = 10
    ) -> Callable[[JobFunction[J]], JobFunction[J]]:
        """`seconds` is for each attempt, and `concurrency` for each process."""

        def register(function: JobFunction[J]) -> JobFunction[J]:
            async def call(session: AsyncSession, payload: Any) -> None:
                try:
                    job = payloads.read(contract, payload)
                except BaseException as error:
                    raise CannotHandle(f"the data breaks the contract of {contract.type}: {describe(error)}") from error
                await function(session, job)

            self._register(JobType(contract.type, call, seconds, attempts, concurrency, contract=contract))
            return function

        return register

    def every(
        self, cron: str, *, timezone: str = "UTC", seconds: float = 30, attempts: int = 10
    ) -> Callable[[TickFunction], TickFunction]:
        """Each tick is a job, whose type is the function's name. One runs at a time, and missed ones run as one."""
        if len(cron.split()) != 5:
            raise ValueError(f"the cron line {cron!r} must have five fields: minute, hour, day, month and weekday")
        schedule = Schedule(cron, timezone)
        try:
            schedule.tick_after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            raise ValueError(f"the cron line {cron!r} is not valid: {error or 'it never comes'}") from None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"there is no time zone {timezone!r}; use a name such as Europe/Berlin") from None

        def register(function: TickFunction) -> TickFunction:
            name = f"schedule.{function.__name__}"
            self._register(JobType(name, lambda session, _: function(session), seconds, attempts, 1, schedule))
            return function

        return register

    def _register(self, job_type: JobType) -> None:
        if job_type.name in self.types:
            raise ValueError(f"{job_type.name} already has a function")
        if job_type.seconds <= 0 or min(job_type.attempts, job_type.concurrency) < 1:
            raise ValueError(f"the seconds, attempts and concurrency of {job_type.name} must be above 0")
        self.types[job_type.name] = job_type
