"""What an operator sees and does: probes, metrics, the /ops routes and the console."""

from .routes import console_app

__all__ = ["console_app"]
