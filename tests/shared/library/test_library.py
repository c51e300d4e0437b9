"""An application that exists adds the library. Each test runs the code of docs/library.md as it stands."""

from concurrent.futures import ThreadPoolExecutor
from zipfile import ZipFile

import pytest
from aio_pika import Message

from shared.testing.waiting import until
from tests.shared.library.conftest import PAGE, uv
from tests.support import ROOT

pytestmark = pytest.mark.slow

LOGGED_IN = {"Cookie": "session=of-ann"}


def await_points(crm, points):
    until(f"{points} points", lambda: crm.sql("SELECT points, is_welcomed FROM customers") == [(points, True)])


def create_customer(crm, http):
    customer = http.post("/customers", params={"name": "Ann"}).raise_for_status().json()
    await_points(crm, 100)
    return customer


def test_page_adds_at_most_fifteen_lines():
    assert 0 < sum(code.count("# new") for code in PAGE.values()) <= 15


def test_wheel_is_the_folder_under_one_name_and_leaves_sqlalchemy_as_it_was(installed):
    [wheel] = installed.glob("*.whl")
    with ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    paths = [path.relative_to(ROOT / "shared") for path in ROOT.glob("shared/**/*") if path.is_file()]
    wanted = [path for path in paths if not {"contracts", "__pycache__", "pyproject.toml"} & set(path.parts)]
    assert files == {f"orderflow_core/{path}" for path in wanted}
    assert "sqlalchemy==2.0." in uv("pip", "freeze", "--python=.venv/bin/python", cwd=installed)


def test_first_event_and_job_run_and_the_process_stays_the_applications(crm):
    # Its own history is behind, and three replicas make the library's tables at once.
    crm.run("alembic", "revision", "--rev-id=unapplied")
    http, log = crm.serve(replicas=3)
    customer = create_customer(crm, http)
    assert crm.sql("TABLE alembic_version") == [("first",)]
    assert "Welcome, Ann" in "".join(each.read_text() for each in crm.folder.glob("*.log"))

    http.post("/login", params={"password": "hunter2"}).raise_for_status()
    lines = log.read_text()
    assert "password='hidden'" in lines
    assert "crm's format: orderflow_core event committed" in lines
    for secret in ("hunter2", crm.servers.postgres.password, crm.servers.broker.password):
        assert secret not in lines

    metrics = http.get("/own-metrics").text
    assert "HELP http_request_duration_seconds The application's own" in metrics
    assert "outbox_published_total" in metrics

    trace_id = http.post(f"/customers/{customer}/rejoin").json()
    await_points(crm, 200)
    assert crm.sql("SELECT count(*) FROM worker_jobs WHERE strpos(traceparent, %s) > 0", trace_id) == [(1,)]


def test_old_route_webhook_and_foreign_messages_each_take_effect_once(crm):
    http, _ = crm.serve()
    customer = create_customer(crm, http)
    paths = [f"/customers/{customer}/rejoin"] * 20 + [f"/webhook?delivery=1&customer_id={customer}"] * 10
    with ThreadPoolExecutor(10) as threads:
        assert {answer.status_code for answer in threads.map(http.post, paths)} == {200}
    body, kind = b'{"customer_id": %d}' % customer, "customer.joined.v1"
    for _ in range(2):
        crm.servers.broker.put("crm.events", Message(body, message_id="plain", type=kind))
        crm.servers.broker.put("crm.events", Message(body, headers={"ce-id": "1", "ce-source": "/x", "ce-type": kind}))
    await_points(crm, 100 * (1 + 20 + 1 + 2))
    assert crm.sql("SELECT state, count(*) FROM inbox_messages GROUP BY 1") == [("processed", 24)]


def test_page_tests_its_handlers_and_autogenerate_never_drops_the_tables(crm):
    assert "1 passed" in crm.run("pytest", "-Werror", "test_handlers.py").stdout
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1"
    before = crm.sql(tables)
    crm.run("alembic", "revision", "--autogenerate", "--rev-id=unread")
    refused = crm.run("alembic", "upgrade", "head", check=False)
    assert (refused.returncode, "include_name" in refused.stderr, crm.sql(tables)) == (1, True, before)
    next(crm.folder.glob("migrations/versions/unread*")).unlink()
    crm.follow_the_page_in_env_py()
    assert "No new upgrade operations" in crm.run("alembic", "check").stdout


def test_console_is_behind_the_login_and_another_site_cannot_repair(crm):
    http, _ = crm.serve()
    create_customer(crm, http)
    assert http.get("/flow/console", follow_redirects=True, headers=LOGGED_IN).status_code == 200
    assert http.get("/flow/ops/status", headers=LOGGED_IN).json()["service"] == "crm"
    for path in ("ops/status", "ops/about", "ops/outbox", "metrics", "openapi.json", "asyncapi.json", "docs"):
        assert http.get(f"/flow/{path}").status_code in (401, 404), path

    def pause(headers):
        status = http.post("/flow/ops/jobs/pause", json={"type": "welcome.v1"}, headers=headers).status_code
        return status, crm.sql("SELECT paused_by FROM work_types WHERE paused_at IS NOT NULL")

    own_page = {"Origin": str(http.base_url), "Sec-Fetch-Site": "same-origin"}
    assert pause(own_page) == (401, [])
    assert pause(LOGGED_IN | {"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"}) == (403, [])
    assert pause(LOGGED_IN | own_page) == (200, [("ann",)])
