"""Follows the tutorial and the how-tos, block by block, in a copy of the repository."""

import os
import re
import signal
from contextlib import suppress

import httpx
import pytest

from orderflow.scaffold import write_all
from shared.testing.deployment import clean_environment
from shared.testing.processes import Process
from shared.testing.waiting import until
from tests.support import ROOT
from tests.system.test_upgrade import checked_out
from tests.tools.fork import BIN, Fork, only_in_the_original, page

GUIDE_RELEASE = "4f9d392e949a5187278d95fba33cadd934678007"


@pytest.fixture
def fork(tmp_path):
    return Fork(tmp_path)


@pytest.mark.slow
@only_in_the_original
def test_services_from_the_last_releases_guide_still_work(fork, tmp_path):
    guide = (checked_out(GUIDE_RELEASE, tmp_path / "release") / "docs/forking.md").read_text()
    sections = {part.partition("\n")[0]: part for part in guide.split("\n## ")}
    fork.follow(sections["Add a service"])
    [migration] = fork.root.glob("migrations/payments/0002_add_payments.py")
    assert re.findall(r'op\.(\w+)\(\s*"(\w+)"', migration.read_text()) == [("create_table", "payment")]

    jobs = fork.root / "payments_service/jobs.py"
    recorded = jobs.read_text()
    jobs.write_text(recorded.replace("order_id: UUID", "payment_id: UUID"))
    refused = fork.orderflow("contracts")
    assert (refused.returncode, refused.stdout.splitlines()[0]) == (1, "payments: the job give_up.v1 breaks:")
    jobs.write_text(recorded)
    fork.follow(sections["Change an event or a job"])
    fork.follow(sections["Routes, schedules and replicas"])
    fork.pytest(
        "tests/test_tickets.py",
        "tests/tools/tickets_checks.py",
        "tests/test_payments_service.py",
        "tests/tools/payments_checks.py",
        "tests/test_models.py::test_models_and_migrations_agree[payments]",
        "tests/tools/test_deploy_files.py::test_compose_passes_on_optional_settings_and_names_each_peer",
        "tests/tools/test_deploy_files.py::test_manifests_build_into_the_same_commands_as_compose",
        "tests/tools/test_deploy_files.py::test_manifests_name_each_peer",
    )
    fork.lint()


@pytest.mark.slow
def test_new_service_that_cannot_be_made_gets_one_line_and_changes_nothing(fork):
    (fork.root / "deploy/prometheus/prometheus.yml").write_text("{}")
    (fork.root / "migrations/audits").write_text("")
    before = fork.files()
    for arguments, cause in (
        (["../up"], "letters"),
        ([" Orders "], "taken"),
        (["order"], "order_service exists"),
        (["audits"], "migrations/audits exists"),
        (["postgres"], "means something else"),
        (["ledger", "--subscribes-to=orders"], "The topics are: order,"),
        (["ledger", "--subscribes-to=warehouse"], "The topics are: order,"),
        (["ledger", "--subscribes-to=invoice.paid.v1"], "first word"),
        (["ledger"], "prometheus.yml"),
    ):
        done = fork.orderflow("new-service", *arguments)
        [line] = done.stderr.splitlines()
        assert done.returncode
        assert cause in line
    assert fork.files() == before


def test_new_service_undoes_its_files_when_one_cannot_be_written(tmp_path):
    (tmp_path / "list").write_bytes(b"as it was\r\n")
    with pytest.raises(NotADirectoryError):
        write_all({tmp_path / "new/file": "", tmp_path / "list": "changed", tmp_path / "list/impossible": ""})
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("list", b"as it was\r\n")]


@pytest.fixture
def bare_fork(fork):
    fork.remove_example()
    return fork


@pytest.mark.slow
@only_in_the_original
def test_manual_works_and_what_is_left_passes_without_the_example(bare_fork):
    """Every test that is left is imported and finds its fixtures. Of tests/shared, which has just run in the repository
    itself, only a sample runs again, unless ALL_OF_SHARED is set, as `make test-removal` does."""
    for name in ("tutorial", "routes", "timers", "testing", "versioning", "joining"):
        bare_fork.follow(page(name))
    (bare_fork.root / "tests/test_manual.py").write_text((ROOT / "tests/tools/manual_checks.py").read_text())
    bare_fork.pytest("--setup-plan", "-m", "")
    sample = ["tests/shared/runtime/test_round_trip.py", "tests/shared/test_public_names.py"]
    core = ["--numprocesses=2", "-m", "not (slow or console)", "tests/shared"] if os.getenv("ALL_OF_SHARED") else sample
    bare_fork.pytest(*core, *map(str, bare_fork.root.glob("tests/test_*.py")))
    bare_fork.lint()


def test_tests_of_shared_never_name_the_example():
    """Not in a late import or a child process's script either, which setting them up would not notice."""
    example = r"(order|warehouse)_service|shared\.contracts|orderflow\.shop|tests\.(orders|warehouse|system|tools)\b"
    paths = ROOT.glob("tests/shared/**/*.py")
    assert [path for path in paths if re.search(example, path.read_text())] == []


@pytest.mark.slow
@only_in_the_original
def test_reload_follows_code_settings_and_migrations_and_outlives_a_syntax_error(bare_fork, request):
    fork, log = bare_fork, bare_fork.root / "up.log"
    assert fork.orderflow("new-service", "tickets", "--subscribes-to=invoice").returncode == 0
    routes, models = (fork.root / f"tickets_service/{name}.py" for name in ("routes", "models"))
    sound = routes.read_text()
    routes.write_text("def (")
    up = Process([BIN / "orderflow", "up", "--reload", "--port=0"], log, clean_environment() | fork.env)
    request.addfinalizer(up.kill)
    up.spawn()
    up.wait_until("the error", lambda: re.search(r"(?s)tickets +SyntaxError.*tickets +is down", log.read_text()))
    url = re.search(r"tickets: (http.*)", log.read_text())[1]

    def colour():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/webhooks/colour", trust_env=False).json()

    (fork.root / ".env").write_text("TICKETS_COLOUR=red\nTICKETS_DATABASE_URL=postgresql://127.0.0.1:1/other")
    routes.write_text(sound + COLOUR_ROUTE)
    up.wait_until("the new route", lambda: colour() == "red")
    (fork.root / ".env").write_text("TICKETS_COLOUR=blue")
    up.wait_until("the new setting", lambda: colour() == "blue")
    up.wait_until("a readable entry", lambda: r"warning asked  text=a\x1b[2J" in log.read_text())

    assert "nothing was written" in fork.orderflow("revision", "tickets", "-m", "Nothing").stdout
    models.write_text(models.read_text() + TICKET_TABLE)
    assert "0002_say" in fork.orderflow("revision", "tickets", "-m", 'Say """\\').stdout
    until("the table", lambda: fork.orderflow("psql", "tickets", "-c", "TABLE ticket").returncode == 0)
    assert up.stop(60, signal.SIGINT) == 0


COLOUR_ROUTE = """
import os, structlog

@hooks.get("/colour")
async def colour() -> str:
    structlog.get_logger().warning("asked", text="a\\x1b[2J")
    return os.environ["TICKETS_COLOUR"]
"""

TICKET_TABLE = """
from datetime import datetime
from sqlalchemy.dialects.postgresql import JSONB

class Ticket(AggregateRow, table=True):
    title: str = Field(max_length=80, index=True)
    opened_at: datetime
    extras: dict = Field(sa_type=JSONB)
"""
