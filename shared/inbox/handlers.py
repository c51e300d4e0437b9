"""Where a service registers its handlers, and how they are called."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID

from opentelemetry import trace
from sqlmodel.ext.asyncio.session import AsyncSession

from .. import intake
from ..database.staging import AnySession
from ..events import Event
from ..events.envelope import Envelope
from ..origin import Origin
from ..runner.work import check_options
from ..telemetry import tracing

E = TypeVar("E", bound=Event)
E_co = TypeVar("E_co", bound=Event, covariant=True)
H = TypeVar("H", bound=Callable[..., Awaitable[None]])


@dataclass(slots=True)
class Received(Generic[E_co]):
    event: E_co
    envelope: Envelope
    span: trace.Span = trace.INVALID_SPAN
    origin: Origin = field(default_factory=Origin)

    @property
    def traceparent(self) -> str | None:
        return tracing.traceparent_of(self.span)


Handler = Callable[[AsyncSession, E], Awaitable[None]]
BatchHandler = Callable[[AsyncSession, Sequence[Received[E]]], Awaitable[None]]
Listener = Callable[[Collection[str]], None]


def envelope(session: AsyncSession) -> Envelope:
    """The envelope of the event that a one-event handler is working on."""
    current: Envelope = session.info[Envelope]
    return current


class Registration(NamedTuple):
    contracts: dict[str, type[Event]]
    handler: Callable[[AsyncSession, Any], Awaitable[None]]
    # None stands for the service's setting.
    seconds: float | None
    attempts: int | None
    concurrency: int
    # The longest list, for a handler that takes one.
    size: int | None = None


class Inbox:
    """A service's handlers. One may run more than once for an event, and its database effects happen once.

    Each call is one transaction. `begin`, `commit` and `rollback` on its session are local, and nothing is visible
    until the inbox row commits. If it raises, nothing of it stays. A call to the outside belongs in a job.
    """

    def __init__(self) -> None:
        self.registrations: list[Registration] = []
        self.listeners: list[Listener] = []

    def on(
        self, contract: type[E], *, seconds: float | None = None, attempts: int | None = None, concurrency: int = 10
    ) -> Callable[[Handler[E]], Handler[E]]:
        """`seconds` is for each attempt, and `concurrency` for each process.

        The first two default to the settings `HANDLER_SECONDS` and `HANDLER_ATTEMPTS`.
        """
        return lambda handler: self._register(handler, [contract], seconds, attempts, concurrency)

    def on_batch(
        self,
        *contracts: type[Event],
        size: int = 100,
        seconds: float | None = None,
        attempts: int | None = None,
        concurrency: int = 2,
    ) -> Callable[[BatchHandler[E]], BatchHandler[E]]:
        """The handler gets up to `size` due events of these types as one list, each of another aggregate."""
        return lambda handler: self._register(handler, contracts, seconds, attempts, concurrency, size)

    def add(self, session: AnySession, event: Event, *, source: str, id: str | int | UUID) -> None:
        """Stores the event with the session's transaction, as if it had been delivered. A repeat does nothing."""
        intake.add(session, event, source, id)

    def on_applied(self, listener: Listener) -> Listener:
        """The listener is told the subjects of the events that this process has just committed. It must not block."""
        self.listeners.append(listener)
        return listener

    def _register(self, handler: H, contracts: Sequence[type[Event]], *options: Any) -> H:
        new = Registration({each.type: each for each in contracts}, handler, *options)
        counts = {"attempts": new.attempts, "concurrency": new.concurrency, "size": new.size}
        check_options(", ".join(new.contracts), counts, {"seconds": new.seconds})
        if taken := [name for each in self.registrations for name in each.contracts if name in new.contracts]:
            raise ValueError(f"{taken[0]} already has a handler")
        self.registrations.append(new)
        return handler
