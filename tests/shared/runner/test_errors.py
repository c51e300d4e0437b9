"""Errors reach an error tracker and the metrics."""

import logging

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from shared.telemetry.metrics import REGISTRY
from tests.shared.jobs.test_jobs import MINUTE, add
from tests.shared.lab import Note, note
from tests.shared.lab.receiver.handlers import Chore


@pytest.fixture
def tracked():
    events = []

    class Collect(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    integrations = [LoggingIntegration(event_level=logging.ERROR)]
    sentry_sdk.init(transport=Collect(), default_integrations=False, integrations=integrations)
    yield events
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def test_each_error_of_a_handler_or_job_reaches_sentry_with_its_exception(harness, tracked):
    service = harness("receiver")
    service.deliver(note("a", "raise_key_error"), note("good"))
    add(service, Chore(name="b", act="raise_key_error"))
    service.advance(MINUTE)
    assert [(each["level"], each["extra"]["fields"]["type"]) for each in tracked] == [
        ("error", Note.type),
        ("error", Chore.type),
        ("error", Chore.type),
    ]
    for each in tracked:
        [error] = each["exception"]["values"]
        assert (error["type"], error["stacktrace"]["frames"][-1]["function"]) == ("KeyError", "raise_key_error")


def test_each_registered_type_has_its_durations_by_outcome(harness):
    def counts():
        return [
            REGISTRY.get_sample_value(f"{name}_duration_seconds_count", {"type": kind, "outcome": outcome}) or 0
            for name, kind, outcome in [
                ("inbox_handler", Note.type, "done"),
                ("inbox_handler", "other", "refused"),
                ("jobs", Chore.type, "raised"),
            ]
        ]

    service, before = harness("receiver"), counts()
    service.deliver(note("a"), note("b"), note("c", type="note.written.v999"))
    add(service, Chore(name="d", act="raise_key_error"))
    service.advance()
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 1]
