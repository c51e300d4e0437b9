"""Events: their contracts, their JSON, and the envelope in which they travel."""

from .contract import Event

__all__ = ["Event"]
