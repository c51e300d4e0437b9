"""In an application that has its own logging, tracer and metrics, the machinery changes none of them."""

import json
import logging
import sys

import pytest
import sqlalchemy as sa

from shared.telemetry.logs import log
from tests.shared.lab import SENDER
from tests.support import ROOT, run

HOST = """
import json, logging, sys
import prometheus_client, sqlalchemy
from sqlalchemy import orm

names = {family.name for family in prometheus_client.REGISTRY.collect()}
logging.basicConfig(format="%(name)s: %(message)s")
logging.getLogger("shared").setLevel("INFO")

import shared.runtime, shared.web.middleware
from shared import outbox
from tests.shared.lab import Counter, Note

assert names == {family.name for family in prometheus_client.REGISTRY.collect()}
assert not {"opentelemetry.sdk", "structlog"} & sys.modules.keys()
assert len(logging.root.handlers) == 1 and not logging.getLogger("aiormq").level

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(TracerProvider())
with trace.get_tracer("host").start_as_current_span("request") as span:
    with orm.Session(sqlalchemy.create_engine(sys.argv[1])) as session, session.begin():
        outbox.add(session, Counter("one"), Note(name="a"))
        outbox.add(session, Counter("two"), Note(name="b"))
print(json.dumps(trace.format_trace_id(span.get_span_context().trace_id)))
"""


@pytest.fixture
def url(database_server):
    database_server.reset_database(SENDER)
    return database_server.database_url(SENDER).replace("://", "+psycopg://")


def test_host_gets_a_line_for_each_event_and_events_join_its_trace(url):
    done = run(sys.executable, "-c", HOST, url, cwd=ROOT)
    for line, subject in zip(done.stderr.splitlines(), ("one", "two"), strict=True):
        assert line.startswith("shared: event committed {")
        assert f"'subject': '{subject}'" in line
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        parents = connection.scalars(sa.text("SELECT traceparent FROM outbox_messages")).all()
    assert [parent.split("-")[1] for parent in parents] == [json.loads(done.stdout)] * 2


def test_hosts_own_formatter_prints_no_parameter_and_no_row(url, caplog):
    value = "ann-4111"
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        connection.execute(sa.text("CREATE TEMP TABLE people (email text CHECK (email = ''))"))
        with pytest.raises(sa.exc.IntegrityError, match=rf"parameters: .*{value}") as raised:
            connection.execute(sa.text("INSERT INTO people VALUES (:email)"), {"email": value})
    log.error("job failed", raised.value)
    assert "Traceback" in caplog.text
    assert "people_email_check" in caplog.text
    assert value not in caplog.text


def test_lines_that_nobody_wants_are_not_made(caplog):
    members = iter([{"number": 1}])
    with caplog.at_level(logging.WARNING, log.logger.name):
        log.info("event processed", for_each=members)
    assert list(members) == [{"number": 1}]
