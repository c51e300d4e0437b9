"""One trace for each request, carried inside its events, so that it survives restarts and batching."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_propagator = TraceContextTextMapPropagator()
_tracer = trace.get_tracer("orderflow")
_KINDS = {"create": SpanKind.PRODUCER, "send": SpanKind.CLIENT, "process": SpanKind.CONSUMER}


class _Switch:
    provider: TracerProvider | None = None


def is_on() -> bool:
    return _Switch.provider is not None


def configure(service_name: str) -> None:
    """Turns tracing on when the standard OTEL_* variables ask for an OTLP exporter."""
    endpoint = os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    exporter = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    if is_on() or exporter.lower() != "otlp" or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    # Imported here because it slows the start of every process that does not trace.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": service_name}))
    _Switch.provider = TracerProvider(resource=resource)
    _Switch.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(_Switch.provider)


def flush() -> None:
    if _Switch.provider:
        _Switch.provider.force_flush(timeout_millis=2000)


def start(operation: str, destination: str, event_id: str, event_type: str, parent: str | None) -> Span:
    """A span for one event, under the `parent` traceparent or else under the current span."""
    if not is_on():
        return trace.INVALID_SPAN
    return _tracer.start_span(
        f"{operation} {destination}",
        context=_propagator.extract({"traceparent": parent}) if parent else None,
        kind=_KINDS[operation],
        attributes={
            "messaging.system": "rabbitmq",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": destination,
            "messaging.message.id": event_id,
            "messaging.rabbitmq.destination.routing_key": event_type,
        },
    )


def traceparent_of(span: Span) -> str | None:
    if span is trace.INVALID_SPAN:
        return None
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent")


def fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


@contextmanager
def ending(spans: Sequence[Span]) -> Iterator[None]:
    """Ends the spans of a batch together, as failed if the batch fails."""
    try:
        yield
    except Exception as error:
        for span in spans:
            fail(span, type(error).__name__)
        raise
    finally:
        for span in spans:
            span.end()
