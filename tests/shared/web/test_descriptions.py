from unittest.mock import Mock

from fastapi.testclient import TestClient

from shared.app import create_app
from shared.inbox import Inbox
from shared.web import asyncapi
from tests.shared.lab import SENDER


def test_crowd_that_asks_for_the_description_of_events_causes_no_work_after_the_first(monkeypatch):
    app = create_app(SENDER, [], Inbox())
    monkeypatch.setattr(asyncapi, "document", of_events := Mock(wraps=asyncapi.document))
    for _ in range(3):
        assert "note.written.v1" in TestClient(app).get("/asyncapi.json").json()["channels"]
    assert of_events.call_count == 1
