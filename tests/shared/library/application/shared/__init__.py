"""The application's own package of this name: its logging, metrics and tracer, set up before the library's."""

import logging
import sys

import structlog
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import Histogram


def hide_passwords(_, __, entry):
    return entry | {"password": "hidden"} if "password" in entry else entry


structlog.configure(processors=[hide_passwords, structlog.processors.KeyValueRenderer()])
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="crm's format: %(name)s %(message)s")
trace.set_tracer_provider(TracerProvider())

DURATION = Histogram("http_request_duration_seconds", "The application's own")
log, tracer = structlog.get_logger(), trace.get_tracer("crm")
