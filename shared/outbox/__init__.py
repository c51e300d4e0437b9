"""Events that commit with the change that they describe, and the relay that publishes them."""

from shared.outbox.writer import Aggregate, add

__all__ = ["Aggregate", "add"]
