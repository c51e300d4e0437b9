"""Events that commit with the change that they describe, and the relay that publishes them."""

from ..database.staging import CannotStore
from .aggregate import AggregateRow
from .writer import Aggregate, add

__all__ = ["Aggregate", "AggregateRow", "CannotStore", "add"]
