"""Claims on stored work, and the statements that the tables of the inbox and of jobs have in common."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from opentelemetry.trace import INVALID_SPAN, Span

from ..database import Database, as_array, as_json
from ..origin import Origin
from .work import WorkType

# How long the work of a dead process waits. A live one renews its leases, and can miss several renewals.
LEASE_SECONDS = 10

# A process that dies records nothing. So each claim adds one to the row's `open_runs`, and each verdict sets it to 0.
# Work that was claimed during this many deaths is a suspect. A process takes one suspect at a time, so that from
# then on a death is that suspect's own. An index of each table has this number too.
SUSPECT = 2
# Each takes a whole replica down, so a suspect is given few.
MAX_DEATHS = 5

T = TypeVar("T")

_RENEW = """
UPDATE {name} SET {lease_end} = now() + make_interval(secs => %(seconds)s)
WHERE id = ANY (ARRAY (
    SELECT id FROM {name}
    WHERE id = ANY (%(ids)s::uuid[]) AND lease_token = ANY (%(tokens)s::uuid[]) AND finished_at IS NULL
    FOR UPDATE SKIP LOCKED))
"""

_GIVE_BACK = """
UPDATE {name} AS work
SET state = CASE WHEN new.state = 'waiting' THEN '{waiting}' ELSE new.state END, attempts = new.attempts,
    setbacks = new.setbacks, open_runs = new.open_runs, last_error = coalesce(new.error, last_error),
    lease_token = NULL, {reschedule}
FROM json_to_recordset(%(rows)s::json)
    AS new (id uuid, token uuid, state text, attempts int, setbacks int, open_runs int, error text, pause float8)
WHERE work.id = ANY (%(ids)s::uuid[]) AND work.id = new.id AND lease_token = new.token AND finished_at IS NULL
RETURNING 1
"""
_WITH_SUSPECTS = f"SELECT DISTINCT type FROM {{name}} WHERE open_runs >= {SUSPECT} AND finished_at IS NULL"


class Table(NamedTuple):
    """Where one kind of work is stored."""

    name: str
    # Its word for the state of a row that waits for its turn, with nothing wrong.
    waiting: str
    # The column that holds the end of a row's lease.
    lease_end: str
    # An assignment that makes a row due again in `new.pause` seconds, which is null if it was handed back.
    reschedule: str
    # Finishes the rows with the ids $1, but only while they have the token $2.
    finish: str


@dataclass(slots=True, eq=False)
class Claim(Generic[T]):
    """A row that this process has leased. Only whoever has the row's current token can record a verdict on it."""

    id: str
    token: str
    work: WorkType
    content: T
    type: str
    # The id by which the service knows it: a job's is that of its row, and an event's is the producer's.
    own_id: str
    subject: str | None
    traceparent: str | None
    # As it was stored with the work.
    origin: Origin
    attempts: int
    # This claim is counted too.
    open_runs: int
    setbacks: int
    claimed_at: float = field(default_factory=time.monotonic)
    span: Span = INVALID_SPAN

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
    pause: float | None = 0
    # How many calls in a row have met a locked row or lost their connection.
    setbacks: int = 0
    open_runs: int = 0


def suspicion(suspects: bool) -> str:
    """The condition by which a claim takes suspects alone, or none of them."""
    return f"open_runs {'>=' if suspects else '<'} {SUSPECT}"


async def types_with_suspects(database: Database, table: Table) -> list[str]:
    return [row.type for row in await database.query(_WITH_SUSPECTS.format(name=table.name))]


async def renew(database: Database, table: Table, claims: Sequence[Claim[T]]) -> None:
    ids, tokens = as_array(claim.id for claim in claims), as_array({claim.token for claim in claims})
    await database.query(_RENEW.format(**table._asdict()), ids=ids, tokens=tokens, seconds=LEASE_SECONDS)


async def give_back(database: Database, table: Table, outcomes: Mapping[Claim[T], Outcome]) -> bool:
    """Returns whether any of the tokens still held."""
    rows = [{"id": claim.id, "token": claim.token, **outcome._asdict()} for claim, outcome in outcomes.items()]
    ids = as_array(claim.id for claim in outcomes)
    return bool(await database.query(_GIVE_BACK.format(**table._asdict()), rows=as_json(rows), ids=ids))
