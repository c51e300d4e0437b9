"""One statement on a connection of its own. It is apart from the servers, which the library's users do not install."""

from typing import Any

import psycopg
from psycopg import sql


def query(url: str, statement: str | sql.Composed, *parameters: object) -> list[tuple[Any, ...]]:
    with psycopg.connect(url, autocommit=True, connect_timeout=5) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description is not None else []
