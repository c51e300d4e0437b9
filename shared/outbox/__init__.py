"""Events that commit with the change that they describe, and the relay that publishes them."""

from shared.database.staging import CannotStore
from shared.outbox.aggregate import AggregateRow
from shared.outbox.writer import Aggregate, add

__all__ = ["Aggregate", "AggregateRow", "CannotStore", "add"]
