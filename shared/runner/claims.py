"""Claims on stored work, and the statements that the tables of the inbox and of jobs have in common."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar
from uuid import UUID

from opentelemetry.trace import INVALID_SPAN, Span

from ..database import Database, as_array, as_json
from ..origin import Origin

# How long the work of a dead process waits. A live one renews its leases, and can miss several renewals.
LEASE_SECONDS = 10

# A process that dies records nothing. So each claim adds one to the row's `open_runs`, and each verdict sets it to 0.
# Work that was in hand for this many deaths is a suspect. An executor takes one suspect at a time, so that from
# then on a death is that suspect's own.
SUSPECT = 2


class Content(Protocol):
    @property
    def type(self) -> str: ...

    @property
    def origin(self) -> Origin:
        """As it was stored with the work."""


T = TypeVar("T", bound=Content)

_RENEW = """
UPDATE {name} SET {lease_end} = now() + make_interval(secs => %(seconds)s)
WHERE id = ANY (ARRAY (
    SELECT id FROM {name}
    WHERE id = ANY (%(ids)s::uuid[]) AND lease_token = ANY (%(tokens)s::uuid[])
      AND {lease_end} IS NOT NULL AND finished_at IS NULL
    FOR UPDATE SKIP LOCKED))
RETURNING id
"""

_GIVE_BACK = """
UPDATE {name} AS work
SET state = CASE WHEN new.state = 'waiting' THEN '{waiting}' ELSE new.state END, attempts = new.attempts,
    setbacks = new.setbacks, last_error = coalesce(new.error, last_error), lease_token = NULL, open_runs = 0,
    {reschedule}
FROM json_to_recordset(%(rows)s::json)
    AS new (id uuid, token uuid, state text, attempts int, setbacks int, error text, pause float8)
WHERE work.id = ANY (%(ids)s::uuid[]) AND work.id = new.id AND lease_token = new.token AND finished_at IS NULL
RETURNING 1
"""


class Table(NamedTuple):
    """Where one kind of work is stored."""

    name: str
    # Its word for the state of a row that waits for its turn, with nothing wrong.
    waiting: str
    # The column that holds the end of a row's lease.
    lease_end: str
    # An assignment that makes a row due again in `new.pause` seconds.
    reschedule: str
    # Finishes the rows with the ids $1, but only while they have the token $2. $3 is the record's details.
    finish: str


class Record(NamedTuple):
    """That some work is done. It commits with the work's own writes."""

    table: Table
    ids: Sequence[str]
    token: str
    details: object = None


@dataclass(slots=True, eq=False)
class Claim(Generic[T]):
    """A row that this process has leased. Only whoever has the row's current token can record a verdict on it."""

    id: str
    token: str
    # Claims in one lane must take effect in order.
    lane: Hashable
    content: T
    attempts: int
    # This claim is counted too.
    open_runs: int
    setbacks: int
    renewed_at: float = field(default_factory=time.monotonic)
    span: Span = INVALID_SPAN

    @property
    def baggage(self) -> Hashable:
        """A list never mixes baggage, so that a call works for one tenant, if that is what the baggage holds."""
        return frozenset(self.content.origin.baggage.items())

    @property
    def is_suspect(self) -> bool:
        return self.open_runs > SUSPECT

    @property
    def deaths_alone(self) -> int:
        """The deaths since it became a suspect. The present claim is counted in `open_runs`, and is not one."""
        return self.open_runs - SUSPECT - 1


class Outcome(NamedTuple):
    """What is written to a row after a failure."""

    state: Literal["retrying", "failed", "waiting"]
    attempts: int
    error: str | None
    # None for an inbox message that waits for the one before it.
    pause: float | None = 0
    # How many calls in a row have met a locked row or lost their connection.
    setbacks: int = 0


async def renew(database: Database, table: Table, claims: Sequence[Claim[T]]) -> bool:
    """Returns whether it has renewed any."""
    asked_at = time.monotonic()
    rows = await database.query(
        _RENEW.format(**table._asdict()),
        ids=as_array(claim.id for claim in claims),
        tokens=as_array({claim.token for claim in claims}),
        seconds=LEASE_SECONDS,
    )
    renewed = {row.id for row in rows}
    for claim in claims:
        if UUID(claim.id) in renewed:
            claim.renewed_at = asked_at
    return bool(renewed)


async def give_back(database: Database, table: Table, outcomes: dict[Claim[T], Outcome]) -> bool:
    """Returns whether any of the tokens still held."""
    rows = [{"id": claim.id, "token": claim.token, **outcome._asdict()} for claim, outcome in outcomes.items()]
    ids = as_array(claim.id for claim in outcomes)
    return bool(await database.query(_GIVE_BACK.format(**table._asdict()), rows=as_json(rows), ids=ids))
