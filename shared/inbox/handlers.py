"""Where a service registers its handlers, and how they are called."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Generic, TypeVar

from opentelemetry import trace
from pydantic import ValidationError
from sqlalchemy import event as sqlalchemy_event
from sqlmodel import Session
from sqlmodel.ext.asyncio.session import AsyncSession

from shared.database import ServiceSession
from shared.errors import describe
from shared.events import Envelope, Event
from shared.telemetry import tracing

# Between the database's silence and idle limits, so that only the handler's own delay reaches it.
HANDLER_SECONDS = 8

_ENVELOPE = "inbox.envelope"
_IN_HANDLER = "inbox.in_handler"

E = TypeVar("E", bound=Event)
E_co = TypeVar("E_co", bound=Event, covariant=True)


class CannotHandle(Exception):
    """Trying again would not help, so the event is `failed` at once. Handlers may raise it."""


@dataclass(slots=True)
class Received(Generic[E_co]):
    event: E_co
    envelope: Envelope
    span: trace.Span = trace.INVALID_SPAN

    @property
    def traceparent(self) -> str | None:
        return tracing.traceparent_of(self.span)


Handler = Callable[[AsyncSession, E], Awaitable[None]]
BatchHandler = Callable[[AsyncSession, Sequence[Received[E]]], Awaitable[None]]


def envelope(session: AsyncSession) -> Envelope:
    """The envelope of the event that a one-event handler is working on."""
    current: Envelope = session.info[_ENVELOPE]
    return current


def _unversioned(event_type: str) -> str:
    return re.sub(r"\.v\d+$", "", event_type)


class Inbox:
    """A handler runs inside the inbox's transaction and may run more than once.

    Only its database effects happen once, so it calls nothing outside and never commits.
    """

    def __init__(self) -> None:
        self._contracts: dict[str, type[Event]] = {}
        self._runners: dict[str, BatchHandler[Any]] = {}

    def on(self, contract: type[E]) -> Callable[[Handler[E]], Handler[E]]:
        def register(handler: Handler[E]) -> Handler[E]:
            async def run(session: AsyncSession, batch: Sequence[Received[E]]) -> None:
                for received in batch:
                    session.info[_ENVELOPE] = received.envelope
                    with trace.use_span(received.span):
                        await _within_time_limit(session, handler(session, received.event))

            self._register([contract], run)
            return handler

        return register

    def on_batch(self, *contracts: type[Event]) -> Callable[[BatchHandler[E]], BatchHandler[E]]:
        """The handler gets all the runnable events of these types as one list, each aggregate in order."""

        def register(handler: BatchHandler[E]) -> BatchHandler[E]:
            self._register(contracts, lambda session, batch: _within_time_limit(session, handler(session, batch)))
            return handler

        return register

    def _register(self, contracts: Sequence[type[Event]], runner: BatchHandler[Any]) -> None:
        for contract in contracts:
            if contract.type in self._contracts:
                raise ValueError(f"{contract.type} already has a handler")
            self._contracts[contract.type], self._runners[contract.type] = contract, runner

    def decode(self, envelope: Envelope) -> Event | None:
        """Returns None for a type that this service has no interest in."""
        contract = self._contracts.get(envelope.type)
        if contract is None:
            if _unversioned(envelope.type) in map(_unversioned, self._contracts):
                raise CannotHandle(f"no handler for this version: {envelope.type}; upgrade, then retry")
            return None
        try:
            return contract.model_validate(envelope.data)
        except ValidationError as error:
            raise CannotHandle(f"the data breaks the contract of {envelope.type}: {describe(error)}") from None

    async def handle(self, session: AsyncSession, batch: Sequence[Received[Event]]) -> None:
        session.info[_IN_HANDLER] = True
        try:
            for runner, run in groupby(batch, key=lambda received: self._runners[received.event.type]):
                await runner(session, list(run))
                await session.flush()
        finally:
            session.info[_IN_HANDLER] = False


async def _within_time_limit(session: AsyncSession, handling: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(HANDLER_SECONDS) as limit:
            await handling
    except TimeoutError:
        if not limit.expired():
            raise
        # Dropped rather than rolled back: an error from the rollback would hide the cause.
        await session.invalidate()
        raise TimeoutError(f"the handler took longer than {HANDLER_SECONDS} s") from None


@sqlalchemy_event.listens_for(ServiceSession, "before_commit")
def _refuse_commit_by_handler(session: Session) -> None:
    if session.info.get(_IN_HANDLER) and not session.in_nested_transaction():
        raise CannotHandle("a handler must not commit: its effect commits with the inbox row")
