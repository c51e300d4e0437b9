from unittest.mock import Mock

from fastapi.testclient import TestClient

from shared.app import create_app
from shared.inbox import Inbox
from shared.web import asyncapi
from tests.shared.lab import SENDER


def test_crowd_that_asks_for_the_descriptions_causes_no_work_after_the_first(monkeypatch):
    app = create_app(SENDER, [], Inbox())
    monkeypatch.setattr(app, "openapi", of_routes := Mock(wraps=app.openapi))
    monkeypatch.setattr(asyncapi, "document", of_events := Mock(wraps=asyncapi.document))
    for _ in range(3):
        assert "/ops/status" in TestClient(app).get("/openapi.json").json()["paths"]
        assert "note.written.v1" in TestClient(app).get("/asyncapi.json").json()["channels"]
    assert (of_routes.call_count, of_events.call_count) == (1, 1)
