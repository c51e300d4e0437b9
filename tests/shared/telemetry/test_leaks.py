"""A fault reaches the log and the tracker with its traceback, and without the values that were at hand."""

import pytest

from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE
from tests.support import bearer, problem, web_server
from tests.tracker import LINES, Tracked

VALUE = "ann-4111"
ERRORS = {
    "refused_row": "IntegrityError",
    "refused_value": "DataError",
    "missing_column": "ProgrammingError",
    "invalid_input": "ValidationError",
    "quoted_row": "RuntimeError",
    "quoted_input": "RuntimeError",
    "secret_url": "HTTPStatusError",
}


@pytest.fixture
def careless(site):
    site.environment |= {SERVICES_VARIABLE: "tests.shared.telemetry.careless:SERVICES"}
    site.environment |= {"OTEL_TRACES_EXPORTER": "console"}
    return site


def make_mistakes(replica, path):
    with web_server(lambda *_: (500, b"")) as url:
        for name in ERRORS:
            yield replica.http.post(
                path, json={"name": name, "value": VALUE, "url": url}, headers={"Connection": "close"}
            )


def assert_each_has_its_traceback(events, lines):
    assert len(events) == len(lines) == len(ERRORS)
    for (name, kind), event, line in zip(ERRORS.items(), events, lines, strict=True):
        error = event["exception"]["values"][-1]
        assert error["type"] == kind
        assert name in [frame["function"] for frame in error["stacktrace"]["frames"]]
        assert f", in {name}\n" in line["traceback"]
    assert 'violates check constraint "people_email_check"' in lines[0]["error"]


@pytest.mark.parametrize("sentry", LINES)
def test_fault_in_a_route_is_reported_once_with_no_value(careless, sentry):
    tracked = Tracked(careless, "receiver", sentry)
    for response in make_mistakes(tracked.replica, "/now"):
        problem(response, 500)
    events, everything = tracked.finish()
    assert VALUE not in everything
    assert_each_has_its_traceback(events, lines := tracked.replica.logged("request failed"))
    assert all(line["request"] == "r-1" and line["trace_id"] for line in lines)


def test_fault_in_a_job_is_reported_with_no_value_and_the_operator_sees_it_in_full(careless):
    tracked = Tracked(careless, "receiver", "collecting all")
    for count, _ in enumerate(make_mistakes(tracked.replica, "/later"), 1):
        until("the job to fail", lambda: len(tracked.replica.logged("job failed")) == count)  # noqa: B023
    shown = tracked.replica.http.get("/ops/jobs?state=failed", headers=bearer(careless.token("receiver", "o", "ops")))
    events, everything = tracked.finish()
    assert VALUE not in everything
    assert f"Failing row contains ({VALUE})" in shown.text
    assert_each_has_its_traceback(events, tracked.replica.logged("job failed"))


def test_what_sentry_reports_by_itself_has_no_body_and_no_variables(careless):
    tracked = Tracked(careless, "receiver")
    problem(tracked.replica.http.post("/now", json={"name": "unavailable", "value": VALUE, "url": ""}), 503)
    events, everything = tracked.finish()
    assert len(events) == 1
    assert VALUE not in everything


def test_error_that_the_service_or_a_library_logs_itself_has_no_value(careless):
    [replica] = careless.start("receiver")
    assert all(response.is_success for response in make_mistakes(replica, "/caught"))
    assert VALUE not in replica.log.read_text()
    assert ["Traceback" in line["exception"] for line in replica.logged("caught")] == [True] * 2 * len(ERRORS)
