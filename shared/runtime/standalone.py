"""What only a process of our own may do. Inside another application, a `Runtime` does none of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..settings import RelaySettings
from ..telemetry import exporting, json_logs
from ..topology import Service
from . import shutdown


@contextmanager
def own_telemetry(service: Service, settings: RelaySettings) -> Iterator[None]:
    json_logs.configure(service.name, settings.log_level)
    exporting.configure(service.name)
    try:
        yield
    finally:
        exporting.flush(shutdown.TRACE_FLUSH_SECONDS)
