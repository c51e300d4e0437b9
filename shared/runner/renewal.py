"""Renews leases from a thread, so that code which blocks the event loop is not taken for dead and run a second time."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ..database import Database
from .claims import LEASE_SECONDS, Claim, Table, renew

LOOK_SECONDS = 0.5
# Most work is over sooner, and needs no renewal.
RENEW_AFTER_SECONDS = LEASE_SECONDS / 3


@contextmanager
def renewing(url: str, table: Table, in_hand: Callable[[], Sequence[Claim[Any]]]) -> Iterator[None]:
    """`in_hand` is called from the other thread, which has an event loop and a connection of its own."""
    is_over = threading.Event()

    async def keep_renewing() -> None:
        database = Database(url, pool_size=1)
        while not is_over.is_set():
            await asyncio.sleep(LOOK_SECONDS)
            if old := [claim for claim in in_hand() if time.monotonic() - claim.renewed_at > RENEW_AFTER_SECONDS]:
                # The executor reports an outage. If a lease runs out meanwhile, its token keeps the work safe.
                with suppress(Exception):
                    await renew(database, table, old)
        await database.close()

    threading.Thread(target=lambda: asyncio.run(keep_renewing()), name=f"leases of {table.name}", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
