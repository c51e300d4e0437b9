from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from shared.testing.waiting import until
from tests.support import web_server


def test_each_order_has_one_trace_through_a_restart_and_a_batch(scene):
    spans = {}

    def receive(_, body):
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = next(
                each.value.string_value for each in resource.resource.attributes if each.key == "service.name"
            )
            spans.update({span.span_id: (service, span) for scope in resource.scope_spans for span in scope.spans})
        return 200, b""

    def ancestry(span_id):
        if span_id not in spans:
            return []
        service, span = spans[span_id]
        return [*ancestry(span.parent_span_id), f"{service}: {span.name}"]

    def journeys():
        ends = [span for _, span in list(spans.values()) if span.name == "process orders.events"]
        return {span.trace_id.hex(): path for span in ends if len(path := ancestry(span.span_id)) == 5}

    scene.stock(MUG=10)
    with web_server(receive) as url:
        scene.environment |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        [first] = scene.start("orders", relay_mode="off")
        scene.place(first, times=3)
        first.stop()
        orders, warehouse = scene.start("orders", "warehouse")
        until("three whole traces", lambda: len(journeys()) == 3)
        until("each publish", lambda: sum(span.name == "send events" for _, span in list(spans.values())) == 6)
        for replica in (orders, warehouse):
            replica.stop()

    for path in journeys().values():
        assert path == [
            "orders: POST /orders",
            "orders: create events",
            "warehouse: process warehouse.events",
            "warehouse: create events",
            "orders: process orders.events",
        ]
    assert {span.trace_id.hex() for _, span in spans.values()} == journeys().keys()
    assert {entry["trace_id"] for entry in warehouse.logged("event processed")} == journeys().keys()


def test_tracing_is_off_by_default(scene):
    scene.place(scene.start("orders")[0])
    assert scene.sql("orders", "SELECT traceparent FROM outbox_messages") == [(None,)]
