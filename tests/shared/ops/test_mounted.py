"""`console_app`, in an application that has a login of its own."""

from typing import Annotated

import pytest
from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.testclient import TestClient

from shared.ids import new_id
from shared.ops import console_app
from tests.shared.lab import RECEIVER
from tests.shared.lab.receiver.main import app as service_app
from tests.shared.ops.host import PREFIX, host_app, runtime_on
from tests.support import bearer, problem

SIGNED_IN = {"Cookie": "session=s3cret"}


@pytest.fixture
def receiver(harness):
    return harness("receiver")


@pytest.fixture
def url(receiver, database_server):
    return database_server.database_url(RECEIVER)


@pytest.fixture
def host(url):
    with TestClient(host_app(url), base_url=f"http://crm.test{PREFIX}", follow_redirects=False) as client:
        yield client


@pytest.fixture
def job(receiver):
    receiver.sql(
        "INSERT INTO worker_jobs (id, type, payload, state, run_at) VALUES (%s, 'a.v1', '{}', 'failed', now())",
        job_id := new_id(),
    )
    return job_id


def test_nothing_but_the_page_is_served_without_the_login(host):
    routes = {path: methods for path, methods in service_app.openapi()["paths"].items() if path.startswith("/ops/")}
    for path, methods in (routes | {"/ops/peer/status": ["get", "post"]}).items():
        for method in methods:
            # The application's own exception handler answers, and before the body is looked at.
            answer = host.request(method, path.replace("{id}", str(new_id())), content="{")
            assert (answer.status_code, answer.headers["location"]) == (303, "/login")
    assert host.get("/ops/status", headers={"Cookie": "session=guess"}).json() == {"detail": "Admins only."}
    for path in ("/metrics", "/docs", "/redoc", "/openapi.json", "/asyncapi.json", "/readyz", "/console/__init__.py"):
        assert host.get(path).status_code == 404
    assert [host.get(path).status_code for path in ("/", "/console", "/console/main.js")] == [307, 200, 200]


def test_operator_repairs_under_their_name_and_gets_problems_as_in_a_service(host, job):
    host.headers.update(SIGNED_IN)
    assert host.get("/ops/about").json()["caller"] == "ann"
    assert host.post(f"/ops/jobs/{job}/discard").json()["discarded_by"] == "ann"
    problem(host.post(f"/ops/jobs/{job}/discard"), 409)
    problem(host.post("/ops/jobs/discard", json={}), 422)
    problem(host.post("/ops/jobs/retry", data={"type": "a.v1"}), 415)


def test_page_of_another_site_cannot_use_the_cookie(host, job, receiver):
    host.headers.update(SIGNED_IN)
    for elsewhere in (
        {"Origin": "https://other.test"},
        {"Origin": "http://crm.test:8080"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://crm.test"},
    ):
        assert host.post(f"/ops/jobs/{job}/discard", headers=elsewhere).status_code == 403
        assert host.post("/ops/jobs/discard", json={"type": "a.v1"}, headers=elsewhere).status_code == 403
    assert receiver.job_states() == ["failed"]
    for here in ({"Origin": "http://crm.test"}, {"Origin": "https://public.test", "Sec-Fetch-Site": "same-origin"}):
        assert host.post("/ops/inbox/retry", headers=here).status_code == 202


def test_login_may_be_a_bearer_token_and_one_that_names_nobody_lets_nobody_in(url):
    def operator(token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
        return {"s3cret": "ann"}.get(token.credentials)

    # It is not mounted here, but served by itself.
    client = TestClient(console_app(runtime_on(url), operator=operator))
    assert client.get("/ops/about").headers["www-authenticate"] == "Bearer"
    assert client.get("/ops/about", headers=bearer("guess")).status_code == 403
    assert client.get("/ops/about", headers=bearer("s3cret")).json()["caller"] == "ann"
