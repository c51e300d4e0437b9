"""A service's tracer, from OpenTelemetry's SDK. That is imported only if spans are wanted, as it slows the start."""

import os
import threading

from opentelemetry import trace

from . import tracing
from .logs import log


def configure(service_name: str) -> None:
    """Turns tracing on when the standard OTEL_* variables ask for an exporter: otlp, console or both."""
    if tracing.is_on() or os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return
    endpoint = os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    wanted = set(os.getenv("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split())
    wanted = wanted or {"otlp" if endpoint else "none"}
    if unknown := wanted - {"none", "otlp", "console"}:
        log.warning("OTEL_TRACES_EXPORTER takes otlp, console or none", ignored=sorted(unknown))
    if wanted & {"otlp", "console"}:
        trace.set_tracer_provider(_provider(service_name, wanted))


def _provider(service_name: str, exporters: set[str]) -> trace.TracerProvider:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SimpleSpanProcessor

    def as_log_line(span: ReadableSpan) -> str:
        return f'{{"event":"span","level":"info","span":{span.to_json(indent=None)}}}\n'

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": service_name}))
    # The SDK's own hook would wait half a minute for a silent collector.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    if "console" in exporters:
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(formatter=as_log_line)))
    if "otlp" in exporters:
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def flush(seconds: float) -> None:
    """Gives the remaining spans a moment to leave. The SDK ignores a time-out, so it is left behind in a thread."""
    if force_flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        flushing = threading.Thread(target=force_flush, daemon=True)
        flushing.start()
        flushing.join(seconds)
