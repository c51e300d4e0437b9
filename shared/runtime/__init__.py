"""A service's background work: how it is wired together, and the loops that it starts and stops."""

from .process import Runtime

__all__ = ["Runtime"]
