"""Where a service registers its jobs and schedules."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from math import inf
from typing import Any, TypeVar

from sqlmodel.ext.asyncio.session import AsyncSession

from ..runner.work_types import version_of
from ..settings import SettingsError
from .limits import Limits
from .schedules import Schedule
from .writer import Job

J = TypeVar("J", bound=Job)
JobFunction = Callable[[AsyncSession, J], Awaitable[None]]
BatchFunction = Callable[[AsyncSession, Sequence[J]], Awaitable[None]]
TickFunction = Callable[[AsyncSession], Awaitable[None]]


@dataclass(frozen=True)
class JobType:
    name: str
    function: Callable[[AsyncSession, Any], Awaitable[None]]
    seconds: float
    attempts: int
    concurrency: int
    # A schedule has no contract.
    contract: type[Job] | None = None
    schedule: Schedule | None = None
    limits: Limits | None = None
    # The longest list, for a function that takes one.
    size: int | None = None


class Worker:
    """A service's jobs. One may run more than once, and its database effects commit once, with its completion.

    Its session is as a handler's, and takes no connection until it is first used. So call outside first, with
    `jobs.current(session).id` as the key by which the other side drops a repeat, and write afterwards.
    """

    def __init__(self) -> None:
        self.types: dict[str, JobType] = {}

    @property
    def versions(self) -> dict[str, str]:
        return {
            name: version_of(each.contract) if each.contract else str(each.schedule)
            for name, each in self.types.items()
        }

    @property
    def limits(self) -> dict[str, Limits]:
        return {name: each.limits for name, each in self.types.items() if each.limits}

    def on(
        self,
        contract: type[J],
        *,
        seconds: float = 30,
        attempts: int = 10,
        concurrency: int = 10,
        max_running: int | None = None,
        max_per_second: float | None = None,
        per: str | None = None,
    ) -> Callable[[JobFunction[J]], JobFunction[J]]:
        """`seconds` is for each attempt, and `concurrency` for each process.

        `max_running` and `max_per_second` hold over all replicas: for the type, or for each value of its field `per`.
        """
        limits = Limits(max_running, max_per_second)
        if per is not None:
            if not isinstance(per, str) or (field := contract.model_fields.get(per)) is None or field.exclude:
                raise SettingsError(
                    f"per of {contract.type} must be one of its fields: {', '.join(contract.model_fields)}"
                )
            limits = replace(limits, per=per, per_alias=field.serialization_alias or per)

        def register(function: JobFunction[J]) -> JobFunction[J]:
            job_type = JobType(contract.type, function, seconds, attempts, concurrency, contract)
            self._register(job_type if limits == Limits() else replace(job_type, limits=limits))
            return function

        return register

    def on_batch(
        self, contract: type[J], *, size: int = 100, seconds: float = 30, attempts: int = 10, concurrency: int = 2
    ) -> Callable[[BatchFunction[J]], BatchFunction[J]]:
        """The function gets up to `size` due jobs as one list. `seconds` and `concurrency` count its calls."""

        def register(function: BatchFunction[J]) -> BatchFunction[J]:
            self._register(JobType(contract.type, function, seconds, attempts, concurrency, contract, size=size))
            return function

        return register

    def every(
        self, cron: str, *, timezone: str = "UTC", seconds: float = 30, attempts: int = 10
    ) -> Callable[[TickFunction], TickFunction]:
        """Each tick is a job of the type `schedule.FUNCTION`. One runs at a time, and missed ones run as one."""
        if fault := (schedule := Schedule(cron, timezone)).fault():
            raise SettingsError(fault)

        def register(function: TickFunction) -> TickFunction:
            name, tick = f"schedule.{function.__name__}", wraps(function)(lambda session, _: function(session))
            self._register(JobType(name, tick, seconds, attempts, 1, schedule=schedule, limits=Limits(max_running=1)))
            return function

        return register

    def _register(self, job_type: JobType) -> None:
        name, limits = job_type.name, job_type.limits or Limits()
        if name in self.types:
            raise SettingsError(f"{name} already has a function")
        if job_type.contract and name.startswith("schedule."):
            raise SettingsError(f"{name} needs another name: those that start with 'schedule.' are for schedules")
        counts = {"attempts": job_type.attempts, "concurrency": job_type.concurrency, "size": job_type.size}
        for option, count in {**counts, "max_running": limits.max_running}.items():
            if count is not None and not (type(count) is int and count > 0):
                raise SettingsError(f"{option} of {name} must be a whole number above 0, not {count!r}")
        for option, number in {"seconds": job_type.seconds, "max_per_second": limits.max_per_second}.items():
            if number is not None and not (type(number) in (int, float) and 0 < number < inf):
                raise SettingsError(f"{option} of {name} must be a number above 0, not {number!r}")
        self.types[name] = job_type
