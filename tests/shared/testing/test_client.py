import pytest
from fastapi.testclient import TestClient

from shared.settings import SettingsError
from shared.topology import SERVICES_VARIABLE
from tests.support import problem


@pytest.fixture
def kiosk(harness, monkeypatch):
    monkeypatch.setenv(SERVICES_VARIABLE, "tests.shared.web.kiosk:SERVICES")
    return harness("kiosk", greeting="ahoy")


def test_route_commits_its_event_to_the_database_of_the_harness(harness):
    sender = harness("sender")
    with sender.client() as client:
        assert client.post("/notebooks/n-1", json={"name": "first"}).status_code == 201
    assert [(event.subject, event.data["name"]) for event in sender.outbox()] == [("n-1", "first")]
    assert sender.client().get("/healthz").json() == {"status": "ok"}
    assert len(sender.client().get("/ops/outbox").json()["items"]) == 1


def test_each_client_has_its_own_token_and_the_routes_have_their_resources(kiosk):
    ordinary, narrow, stranger = kiosk.client(), kiosk.client(subject="ada", scope="kiosk x"), kiosk.client(scope="")
    assert ordinary.get("/me").json() == ["kiosk", "ops"]
    assert narrow.get("/me").json() == ["kiosk", "x"]
    problem(stranger.get("/me"), 403)
    problem(ordinary.get("/me", headers={"Authorization": ""}), 401)
    assert ordinary.get("/resources").json() == ["ahoy", "AHOY", "AHOY"]


def test_mistakes_of_a_route_are_answered_as_by_a_server(kiosk, caplog):
    problem(kiosk.client().get("/public/bug"), 500)
    assert "KeyError: 'bug'" in caplog.text
    problem(kiosk.client().post("/careless?change=row&then=nothing"), 500)
    assert kiosk.sql("SELECT * FROM notebooks") == []


def test_fastapis_own_test_client_works_and_names_a_missing_setting(monkeypatch):
    monkeypatch.delenv("SENDER_DATABASE_URL", raising=False)
    from tests.shared.lab.sender.main import app

    assert "/notebooks/{subject}" in TestClient(app).get("/openapi.json").json()["paths"]
    with pytest.raises(SettingsError, match="SENDER_DATABASE_URL: not set"), TestClient(app):
        pass
