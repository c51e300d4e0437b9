"""Where a service registers its handlers, and how they are called."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from uuid import UUID

from opentelemetry import trace
from sqlmodel.ext.asyncio.session import AsyncSession

from .. import intake
from ..database.staging import AnySession
from ..events import Event
from ..events.envelope import Envelope
from ..origin import Origin
from ..runner.verdicts import CannotHandle
from ..runner.work import read_payload
from ..telemetry import tracing

_ENVELOPE = "inbox.envelope"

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
    current: Envelope = session.info[_ENVELOPE]
    return current


@dataclass(frozen=True, eq=False)
class Registration:
    contracts: dict[str, type[Event]]
    handler: Callable[[AsyncSession, Any], Awaitable[None]]
    takes_batch: bool

    def prepare(self, session: AsyncSession, events: Iterable[tuple[Envelope, trace.Span, Origin]]) -> object:
        """The handler's second argument."""
        batch = [Received(self._decode(about), about, span, origin) for about, span, origin in events]
        if self.takes_batch:
            return batch
        session.info[_ENVELOPE] = batch[0].envelope
        return batch[0].event

    def _decode(self, about: Envelope) -> Event:
        if about.type not in self.contracts:
            raise CannotHandle(f"no handler for this version: {about.type}; upgrade, then retry")
        return read_payload(self.contracts[about.type], about.type, about.data)


def _unversioned(event_type: str) -> str:
    return re.sub(r"\.v\d+$", "", event_type)


class Inbox:
    """A service's handlers. One may run more than once for an event, and its database effects happen once.

    Each call is one transaction. `begin`, `commit` and `rollback` on its session are local, and nothing is visible
    until the inbox row commits. If it raises, nothing of it stays. A call to the outside belongs in a job.
    """

    def __init__(self) -> None:
        self.registrations: list[Registration] = []
        self._listeners: list[Listener] = []
        self._by_type: dict[str, Registration] = {}
        self._by_unversioned_type: dict[str, Registration] = {}

    def on(self, contract: type[E]) -> Callable[[Handler[E]], Handler[E]]:
        return lambda handler: self._register(handler, [contract], takes_batch=False)

    def on_batch(self, *contracts: type[Event]) -> Callable[[BatchHandler[E]], BatchHandler[E]]:
        """The handler gets the runnable events of these types as one list, each aggregate in order."""
        return lambda handler: self._register(handler, contracts, takes_batch=True)

    def add(self, session: AnySession, event: Event, *, source: str, id: str | int | UUID) -> None:
        """Stores the event with the session's transaction, as if it had been delivered. A repeat does nothing."""
        intake.add(session, event, source, id)

    def on_applied(self, listener: Listener) -> Listener:
        """The listener is told the subjects of the events that this process has just committed. It must not block."""
        self._listeners.append(listener)
        return listener

    def announce_applied(self, subjects: Collection[str]) -> None:
        for listener in self._listeners:
            listener(subjects)

    def _register(self, handler: H, contracts: Sequence[type[Event]], *, takes_batch: bool) -> H:
        registration = Registration({each.type: each for each in contracts}, handler, takes_batch)
        for event_type in registration.contracts:
            if event_type in self._by_type:
                raise ValueError(f"{event_type} already has a handler")
            self._by_type[event_type] = self._by_unversioned_type[_unversioned(event_type)] = registration
        self.registrations.append(registration)
        return handler

    def registration_for(self, event_type: str) -> Registration | None:
        """None for a type that this service has no interest in. One for another version will refuse it."""
        return self._by_type.get(event_type) or self._by_unversioned_type.get(_unversioned(event_type))
