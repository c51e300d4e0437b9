"""Walks both databases side by side, then looks again at what differed until it settles or clearly will not."""

import heapq
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, groupby, islice
from typing import Any

import psycopg

from orderflow.shop.audit import checks
from orderflow.shop.audit.books import Books, Entry
from orderflow.shop.audit.checks import Difference
from shared.contracts.services import SERVICES
from shared.database.engine import connection_string

# After a restore millions of subjects may differ. Only so many are held in memory, and the walk waits for room.
WATCHED_SUBJECTS = 4000
RECHECK_PAUSE_SECONDS = 0.5

BothBooks = tuple[Books, Books]
BySubject = dict[str, list[Difference]]


class Audit:
    def __init__(self, orders_url: str, warehouse_url: str) -> None:
        self.orders_checked = 0
        self._urls = orders_url, warehouse_url

    def differences(self, grace: float) -> Iterator[Difference]:
        with ExitStack() as cleanup:
            # The walk keeps its snapshots open, so looking again takes connections of its own.
            at_start, current = (cleanup.enter_context(_open_books(*self._urls)) for _ in range(2))
            walk = cleanup.enter_context(closing(self._compare(at_start, None)))
            yield from self._lasting(_by_subject(walk), current, grace)
            yield from checks.of_stock(current[1])

    def _lasting(
        self, suspects: Iterator[tuple[str, list[Difference]]], books: BothBooks, grace: float
    ) -> Iterator[Difference]:
        """Every suspect dates from the walk's start, so those that are read late need no grace period of their own."""
        watched = dict(islice(suspects, WATCHED_SUBJECTS))
        deadline = time.monotonic() + grace
        while watched:
            if time.monotonic() < deadline:
                time.sleep(RECHECK_PAUSE_SECONDS)
            before, watched = watched, self._recheck(books, watched)
            if _identities(watched) != _identities(before):
                # Some have settled or moved on, as they do while a backlog drains.
                deadline = time.monotonic() + grace
            if time.monotonic() >= deadline:
                yield from chain.from_iterable(watched.values())
                watched = {}
            watched.update(islice(suspects, WATCHED_SUBJECTS - len(watched)))

    def _recheck(self, books: BothBooks, watched: BySubject) -> BySubject:
        """Follows each suspected event or order, whatever is now wrong with it. Later events are new traffic."""
        followed = {(subject, event_id) for _, subject, event_id in _identities(watched)}
        found = self._compare(books, list(watched))
        return dict(_by_subject(each for each in found if (each.subject, each.event_id) in followed))

    def _compare(self, books: BothBooks, subjects: Sequence[str] | None) -> Generator[Difference, None, None]:
        orders, warehouse = books
        merged = heapq.merge(
            ((subject, 0, entry) for subject, entry in orders.entries(subjects)),
            ((subject, 1, entry) for subject, entry in warehouse.entries(subjects)),
        )
        for subject, found in groupby(merged, key=lambda item: item[0]):
            sides = {side: entry for _, side, entry in found}
            in_orders, in_warehouse = sides.get(0) or Entry(), sides.get(1) or Entry()
            self.orders_checked += subjects is None and in_orders.record is not None
            yield from checks.of_events(subject, orders, in_orders, warehouse, in_warehouse)
            yield from checks.of_events(subject, warehouse, in_warehouse, orders, in_orders)
            yield from checks.of_order(subject, in_orders, in_warehouse)


def _by_subject(differences: Iterator[Difference]) -> Iterator[tuple[str, list[Difference]]]:
    return ((subject, list(group)) for subject, group in groupby(differences, key=lambda each: each.subject))


def _identities(watched: BySubject) -> set[tuple[str, str, str | None]]:
    return {(each.kind, each.subject, each.event_id) for each in chain.from_iterable(watched.values())}


@contextmanager
def _open_books(orders_url: str, warehouse_url: str) -> Iterator[BothBooks]:
    orders, warehouse = SERVICES["orders"], SERVICES["warehouse"]
    with _connect(orders_url) as first, _connect(warehouse_url) as second:
        yield (
            Books(orders, warehouse, "orders", "id", first),
            Books(warehouse, orders, "reservations", "order_id", second),
        )


def _connect(url: str) -> psycopg.Connection[Any]:
    connection = psycopg.connect(connection_string(url), autocommit=True, prepare_threshold=None)
    connection.read_only = True
    return connection
