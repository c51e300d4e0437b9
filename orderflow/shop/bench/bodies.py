"""The handler and the job that every contender runs, written as a fork would write them."""

from sqlmodel import Field, SQLModel, col, select
from sqlmodel.ext.asyncio.session import AsyncSession

# orderflow's default concurrency, which the baselines are given too.
AT_A_TIME = 10

TABLES = (
    "CREATE TABLE accounts (number integer PRIMARY KEY, balance integer NOT NULL DEFAULT 0)",
    "CREATE TABLE entries (number integer PRIMARY KEY, written_at timestamptz DEFAULT clock_timestamp())",
)


class Account(SQLModel, table=True):
    __tablename__ = "accounts"
    number: int = Field(primary_key=True)
    balance: int


class Entry(SQLModel, table=True):
    __tablename__ = "entries"
    number: int = Field(primary_key=True)


async def credit(session: AsyncSession, number: int, raises: bool) -> None:
    account = await session.get_one(Account, number, with_for_update=True)
    account.balance += 1
    if raises:
        await session.flush()
        raise KeyError("a fault in the handler, after it has written")


async def write_entry(session: AsyncSession, number: int) -> None:
    if await session.get(Entry, number) is None:
        session.add(Entry(number=number))


async def write_entries(session: AsyncSession, numbers: set[int]) -> None:
    """The same job, written for a list."""
    known = await session.exec(select(Entry.number).where(col(Entry.number).in_(numbers)))
    session.add_all(Entry(number=number) for number in numbers.difference(known))
