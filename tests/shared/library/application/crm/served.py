"""The application of docs/library.md, which the test writes to main.py, with the routes that the page does not show."""

from shared import log, tracer  # isort: skip

from fastapi import Response
from orderflow_core import outbox
from orderflow_core.telemetry import metrics
from prometheus_client import REGISTRY, generate_latest

from .database import SyncSession
from .handlers import CustomerJoined, inbox
from .main import app

REGISTRY.register(metrics.REGISTRY)


@app.post("/login")
def log_in(password: str):
    log.info("logging in", password=password)


@app.get("/own-metrics")
def own_metrics():
    return Response(generate_latest())


@app.post("/customers/{customer_id}/rejoin")
def old_route_that_locks_nothing(customer_id: int):
    with tracer.start_as_current_span("rejoin") as span, SyncSession.begin() as session:
        outbox.add(session, f"customer-{customer_id}", CustomerJoined(customer_id=customer_id))
        return f"{span.get_span_context().trace_id:032x}"


@app.post("/webhook")
def webhook(delivery: str, customer_id: int):
    with SyncSession.begin() as session:
        inbox.add(session, CustomerJoined(customer_id=customer_id), source="forms", id=delivery)
