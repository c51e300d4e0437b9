"""Where a service registers its jobs and schedules."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, TypeVar

from sqlmodel.ext.asyncio.session import AsyncSession

from ..runner.work import WorkType, check_options
from ..settings import SettingsError
from .limits import Limits
from .schedules import Schedule
from .writer import Job

J = TypeVar("J", bound=Job)
F = TypeVar("F", bound=Callable[..., Awaitable[None]])
JobFunction = Callable[[AsyncSession, J], Awaitable[None]]
BatchFunction = Callable[[AsyncSession, Sequence[J]], Awaitable[None]]
TickFunction = Callable[[AsyncSession], Awaitable[None]]


@dataclass(eq=False)
class JobType(WorkType):
    schedule: Schedule | None = None
    limits: Limits | None = None

    def __post_init__(self) -> None:
        limits = self.limits or Limits()
        counts = {"attempts": self.attempts, "concurrency": self.concurrency, "size": self.size}
        numbers = {"seconds": self.seconds, "max_per_second": limits.max_per_second}
        check_options(name := next(iter(self.contracts)), {**counts, "max_running": limits.max_running}, numbers)
        self.contract: type[Job] | None = self.contracts[name]
        self.has_limits = self.limits is not None
        super().__post_init__()

    def version_of(self, name: str) -> str:
        return str(self.schedule) if self.schedule else super().version_of(name)


class Worker:
    """A service's jobs. One may run more than once, and its database effects commit once, with its completion.

    Its session is as a handler's, and takes no connection until it is first used. So call outside first, with
    `jobs.current(session).id` as the key by which the other side drops a repeat, and write afterwards.
    """

    def __init__(self) -> None:
        self.types: dict[str, JobType] = {}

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
        given = None if limits == Limits() else limits
        return lambda function: self._register(function, contract, seconds, attempts, concurrency, limits=given)

    def on_batch(
        self, contract: type[J], *, size: int = 100, seconds: float = 30, attempts: int = 10, concurrency: int = 2
    ) -> Callable[[BatchFunction[J]], BatchFunction[J]]:
        """The function gets up to `size` due jobs as one list. `seconds` and `concurrency` count its calls."""
        return lambda function: self._register(function, contract, seconds, attempts, concurrency, size=size)

    def every(
        self, cron: str, *, timezone: str = "UTC", seconds: float = 30, attempts: int = 10
    ) -> Callable[[TickFunction], TickFunction]:
        """Each tick is a job of the type `schedule.FUNCTION`. One runs at a time, and missed ones run as one."""
        if fault := (schedule := Schedule(cron, timezone)).fault():
            raise SettingsError(fault)

        def register(function: TickFunction) -> TickFunction:
            name, tick = f"schedule.{function.__name__}", wraps(function)(lambda session, _: function(session))
            self._add(
                JobType({name: None}, tick, seconds, attempts, 1, schedule=schedule, limits=Limits(max_running=1))
            )
            return function

        return register

    def _register(self, function: F, contract: type[Job], *counts: Any, **options: Any) -> F:
        if contract.type.startswith("schedule."):
            raise SettingsError(
                f"{contract.type} needs another name: those that start with 'schedule.' are for schedules"
            )
        self._add(JobType({contract.type: contract}, function, *counts, **options))
        return function

    def _add(self, job_type: JobType) -> None:
        if self.types.setdefault(job_type.name, job_type) is not job_type:
            raise SettingsError(f"{job_type.name} already has a function")
