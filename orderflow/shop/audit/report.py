"""Prints differences as they come, so that a million of them take no memory."""

import asyncio
import json
import re

import psycopg
from sqlalchemy.exc import SQLAlchemyError

from orderflow.console import progress
from orderflow.shop.audit.reconcile import Audit
from shared.contracts.services import SERVICES
from shared.database import Database
from shared.migrations import schema
from shared.refusals import Unavailable
from shared.settings import DatabaseSettings
from shared.telemetry.errors import describe


def run(grace: float, as_json: bool) -> int:
    """Returns the exit code."""
    urls = {
        name: DatabaseSettings.load(SERVICES[name]).database_url.get_secret_value() for name in ("orders", "warehouse")
    }
    audit, count, failure = Audit(*urls.values()), 0, None
    if as_json:
        print('{"differences": [', end="")
    try:
        for name, url in urls.items():
            asyncio.run(_check_schema(name, url))
        for count, difference in enumerate(audit.differences(grace), start=1):
            if as_json:
                print("," * (count > 1), json.dumps(difference._asdict()), sep="\n", end="")
            else:
                print(_printable(f"{difference.kind} {difference.subject}: {difference.detail}"))
                print(f"  repair: {difference.repair}")
    except (psycopg.Error, SQLAlchemyError, OSError, Unavailable) as error:
        failure = error.detail if isinstance(error, Unavailable) else describe(error)
        progress.print(f"error: the databases could not be checked. {failure}")
    if as_json:
        summary = {"orders": audit.orders_checked, "ok": not count and not failure, "error": failure}
        print("],", json.dumps(summary)[1:])
    elif not failure:
        print(
            f"Checked {audit.orders_checked} orders:",
            f"{count} differences." if count else "the databases agree.",
        )
    return 2 if failure else 1 if count else 0


async def _check_schema(name: str, url: str) -> None:
    database = Database(url, 1)
    try:
        await schema.check(SERVICES[name], database)
    finally:
        await database.close()


def _printable(text: str) -> str:
    """Another producer's ids may hold line breaks or terminal escapes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
