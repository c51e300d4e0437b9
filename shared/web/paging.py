"""Keyset paging: a page costs the same however deep it lies, and rows that arrive meanwhile shift nothing."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import GenericAlias
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Query
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json
from sqlalchemy import Text, cast, func, literal, tuple_
from sqlalchemy.orm import InstrumentedAttribute
from sqlmodel import select
from sqlmodel.ext.asyncio.session import AsyncSession
from sqlmodel.sql.expression import Select, SelectOfScalar

from ..refusals import Invalid

PAGE_BYTES = 4 * 1024 * 1024

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next_cursor: str | None


@dataclass
class PageRequest:
    limit: int
    cursor: str | None

    def after(self, key_type: TypeAdapter[Any]) -> Any:
        """The key of the previous page's last item, or None on the first page."""
        try:
            return key_type.validate_json(base64.urlsafe_b64decode(self.cursor + "==")) if self.cursor else None
        except ValueError:
            detail = "The cursor is not a `next_cursor` from this list."
            raise Invalid("invalid-request", detail, pointer="/query/cursor") from None


async def _page_request(
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    cursor: Annotated[str | None, Query(description="The previous page's `next_cursor`")] = None,
) -> PageRequest:
    return PageRequest(limit, cursor)


PageDep = Annotated[PageRequest, Depends(_page_request)]


def cursor_for(key: object) -> str:
    return base64.urlsafe_b64encode(to_json(key)).decode().rstrip("=")


class Keyset:
    """The columns that order a list, each with the type that its part of a cursor must have."""

    def __init__(self, *columns: tuple[Any, Any], descending: bool = False) -> None:
        self._columns: Sequence[InstrumentedAttribute[Any]] = [column for column, _ in columns]
        key_type: Any = GenericAlias(tuple, tuple(kind for _, kind in columns))
        self._key_type = TypeAdapter[Any](key_type)
        self._descending = descending

    async def page(
        self,
        session: AsyncSession,
        query: SelectOfScalar[Any] | Select[Any],
        request: PageRequest,
        present: Callable[[Any], Item],
    ) -> Page[Item]:
        """Ends at the request's limit or at about PAGE_BYTES of selected rows, but never before the first."""
        if after := request.after(self._key_type):
            key = tuple_(*self._columns)
            last = tuple_(*(literal(value, each.type) for value, each in zip(after, self._columns, strict=True)))
            query = query.where(key < last if self._descending else key > last)
        query = query.order_by(*(column.desc() if self._descending else column for column in self._columns))
        limit = await _rows_that_fit(session, query, request.limit)
        rows = (await session.exec(query.limit(limit + 1))).all()
        shown = rows[:limit]
        more = len(rows) > len(shown)
        next_cursor = cursor_for([getattr(shown[-1], column.key) for column in self._columns]) if more else None
        return Page(items=[present(row) for row in shown], next_cursor=next_cursor)


async def _rows_that_fit(session: AsyncSession, query: SelectOfScalar[Any] | Select[Any], limit: int) -> int:
    """The server measures the rows as JSON, in the query's order, and stops at the first that is too many."""
    if limit == 1:
        return 1
    size = func.octet_length(cast(func.row_to_json(query.limit(limit).subquery().table_valued()), Text))
    so_far = (None, 0)
    running = select(func.count().over(rows=so_far).label("rows"), func.sum(size).over(rows=so_far).label("bytes"))
    totals = running.subquery()
    too_many = (await session.exec(select(totals.c.rows).where(totals.c.bytes > PAGE_BYTES).limit(1))).first()
    return max(too_many - 1, 1) if too_many else limit
