"""PostgreSQL: the pools, their time limits, and plain SQL."""

from .engine import Database
from .sql import as_array, as_json, execute, write_rows

__all__ = ["Database", "as_array", "as_json", "execute", "write_rows"]
