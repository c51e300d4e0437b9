"""One trace for each request, carried inside its events, so that it survives restarts and batching.

Only OpenTelemetry's API is used here. The spans go to the tracer that the application has set, if there is one.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_propagator = TraceContextTextMapPropagator()
_tracer = trace.get_tracer("orderflow")
_KINDS = {"create": SpanKind.PRODUCER, "send": SpanKind.CLIENT, "process": SpanKind.CONSUMER}


def is_on() -> bool:
    return not isinstance(trace.get_tracer_provider(), (trace.ProxyTracerProvider, trace.NoOpTracerProvider))


def log_fields() -> dict[str, str]:
    span = trace.get_current_span().get_span_context()
    return {"trace_id": trace.format_trace_id(span.trace_id)} if span.is_valid else {}


def start(
    operation: str, exchange: str, event_id: str, event_type: str, parent: str | None, queue: str | None = None
) -> Span:
    """A span for one event, under the `parent` traceparent or else under the current span."""
    if not is_on():
        return trace.INVALID_SPAN
    route = (exchange, event_type, queue) if queue else (exchange, event_type)
    destination = queue or exchange
    attributes = {
        "messaging.system": "rabbitmq",
        # By the conventions, RabbitMQ's destination is the whole route, and a span is named after the template.
        "messaging.destination.name": ":".join(route),
        "messaging.destination.template": destination,
        "messaging.rabbitmq.destination.routing_key": event_type,
    }
    return _start(operation, destination, event_id, parent, attributes)


def start_job(operation: str, job_type: str, job_id: object, parent: str | None) -> Span:
    """The same for a job, with "create" or "process"."""
    if not is_on():
        return trace.INVALID_SPAN
    attributes = {"messaging.system": "orderflow.jobs", "messaging.destination.name": job_type}
    return _start(operation, job_type, str(job_id), parent, attributes)


def _start(operation: str, destination: str, message_id: str, parent: str | None, attributes: dict[str, str]) -> Span:
    return _tracer.start_span(
        f"{operation} {destination}",
        context=_propagator.extract({"traceparent": parent}) if parent else None,
        kind=_KINDS[operation],
        attributes={
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.message.id": message_id,
            **attributes,
        },
    )


def within(span: Span) -> AbstractContextManager[object]:
    """Makes it the current span. An error's text may hold a secret, so it is not recorded."""
    return trace.use_span(span, record_exception=False, set_status_on_exception=False) if is_on() else nullcontext()


def traceparent_of(span: Span) -> str | None:
    if span is trace.INVALID_SPAN:
        return None
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent")


def fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


def end(spans: Sequence[Span], error: BaseException | None) -> None:
    """Ends the spans of a batch together, as failed if the batch has failed."""
    for span in spans:
        if error is not None:
            fail(span, type(error).__name__)
        span.end()
