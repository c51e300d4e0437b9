"""What `orderflow revision` writes for a change to a model, run on a table with rows."""

import re
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial
from uuid import uuid4

import psycopg
import pytest
import sqlalchemy as sa
import typer
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import registry
from sqlmodel import Field, Session, SQLModel, select

from orderflow.revision import plan, write_with
from shared.columns import column
from shared.migrations import schema
from shared.testing.postgres import query
from tests.shared.lab import SENDER
from tests.shared.migrations.support import layout, migrate_with_a_cut_after_each_step

pytestmark = pytest.mark.filterwarnings("ignore:This declarative base already contains")

BREAKS = "breaks running replicas"


class Project:
    """A history, a database for `revision` to try it on, and one with rows."""

    def __init__(self, servers, folder, capsys):
        self.servers, self.folder, self.capsys = servers, folder, capsys
        self.service = replace(SENDER, migrations=folder)
        (folder / "first.py").write_text("revision = 'ae1027a6acf0'\ndown_revision = None\ndef upgrade(): pass")
        self.url = new_database(servers, "sender")

    def revise(self, define, **options):
        """Returns what it printed and what it wrote. With the new migration, the history agrees with the models."""
        self.scratch = scratch = new_database(self.servers, "scratch")
        write_with(scratch, self.service, models(define), "Change", **options)
        said = self.capsys.readouterr().out
        with schema.connect(scratch) as connection:
            others = set(sa.inspect(connection).get_table_names()) - {"ticket", "team", "label"}
            assert plan(connection, models(define), others).code() == ""
        return said, max(self.folder.glob("0*.py")).read_text()

    def migrate(self):
        schema.migrate(self.service, self.url)

    def migrate_with_cuts(self, monkeypatch):
        assert migrate_with_a_cut_after_each_step(self.service, self.url, monkeypatch) > 0
        assert layout(self.url) == layout(self.scratch)

    def sql(self, statement):
        return query(self.url, statement)


def new_database(servers, name):
    """With the machinery's tables alone. Copying them costs far less than migrating them each time."""
    postgres = servers.postgres
    if not query(postgres.url(), "SELECT FROM pg_database WHERE datname = 'machinery'"):
        postgres.ensure_database("machinery", owner="sender")
        schema.migrate_shared(SENDER, postgres.url("machinery", user="sender"))
    postgres.copy_database("machinery", name, owner="sender")
    return postgres.url(name, user="sender")


def models(define):
    class Base(SQLModel, registry=registry()):
        id: int = Field(primary_key=True)

        def __init_subclass__(cls, **_):
            # As a module would keep it.
            cls.metadata.info.setdefault("classes", []).append(cls)

    define(Base)
    return Base.metadata


@pytest.fixture
def project(database_server, tmp_path, capsys):
    return Project(database_server, tmp_path, capsys)


def test_new_columns_with_defaults_fill_old_rows_and_those_of_old_replicas(project, monkeypatch):
    def before(base):
        class Ticket(base, table=True):
            pass

    def after(base, is_urgent=False, members=("low", "high")):
        level = StrEnum("Level", members)

        class Ticket(base, table=True):
            urgent: bool = is_urgent
            priority: level = level[members[0]]
            note: str = column(sa.Text, default="it's :a 100%")
            tags: list = Field(default_factory=list, sa_type=JSONB)
            extra: dict = Field(default={"a": is_urgent}, sa_type=sa.JSON)
            maybe: int | None = None

    project.revise(before)
    project.migrate()
    project.sql("INSERT INTO ticket VALUES (1)")
    assert BREAKS not in project.revise(after)[0]
    project.migrate_with_cuts(monkeypatch)
    project.sql("INSERT INTO ticket (id) VALUES (2)")
    first = (False, "low", "it's :a 100%", [], {"a": False}, None)

    said, _ = project.revise(lambda base: after(base, True, ("none", "low", "high", "top")))
    assert BREAKS not in said
    assert "cannot read a row with none, top" in said
    project.migrate()
    project.sql("INSERT INTO ticket (id) VALUES (3)")
    rows = "SELECT urgent, priority, note, tags, extra, maybe FROM ticket ORDER BY id"
    assert project.sql(rows) == [first, first, (True, "none", "it's :a 100%", [], {"a": True}, None)]

    project.sql("DELETE FROM ticket WHERE id = 3")
    said, _ = project.revise(lambda base: after(base, True, ("least", "low", "high")))
    assert f"{BREAKS}: they may still write none, top" in said
    project.migrate_with_cuts(monkeypatch)
    project.sql("INSERT INTO ticket (id) VALUES (3)")
    assert project.sql("SELECT priority FROM ticket ORDER BY id") == [("low",), ("low",), ("least",)]


def test_constraints_and_indexes_are_added_changed_and_dropped_without_locking_the_rows(project):
    def ticket(base, *rules):
        class Team(base, table=True):
            size: int = Field(sa_column=sa.Column(sa.Integer, sa.CheckConstraint("size > 0")))

        class Ticket(base, table=True):
            __table_args__ = rules
            title: str = Field(max_length=20)
            size: int
            team: int | None = Field(default=None, **team_options)

    team_options = {}

    def ruled(limit, *unique):
        return lambda base: ticket(
            base,
            sa.CheckConstraint(f"size < {limit}", name="small"),
            sa.CheckConstraint(r"title NOT IN (' \:x', '5%')"),
            sa.Index("by_size", "size", postgresql_where=sa.text(f"title IN ('a', 'b{limit}')")),
            sa.UniqueConstraint(*unique, name="once"),
        )

    assert "CONCURRENTLY" not in project.revise(ticket)[1]
    project.migrate()
    project.sql("INSERT INTO ticket VALUES (1, 'a', 1)")
    team_options = {"foreign_key": "team.id", "index": True}
    for define, validated, built in [(ruled(10, "title"), 3, 3), (ruled(5, "title", "size"), 1, 2)]:
        said, code = project.revise(define)
        assert BREAKS not in said
        assert max(map(len, code.splitlines())) <= 120
        code = re.sub(r'"\s+"', "", code)
        assert code.count("NOT VALID") == code.count("VALIDATE CONSTRAINT") == validated
        assert code.count("CREATE ") == code.count("INDEX CONCURRENTLY") - code.count("DROP INDEX") == built
        assert "def upgrade() -> None:\n    with op.get_context().autocommit_block():" in code
        project.migrate()
    project.sql("INSERT INTO ticket VALUES (2, 'a', 2)")
    refused = ["(3, 'b', 7, NULL)", "(4, ' :x', 1, NULL)", "(5, 'a', 1, NULL)", "(6, 'c', 1, 9)"]
    for insert in ["team VALUES (1, 0)", *(f"ticket VALUES {row}" for row in refused)]:
        with pytest.raises(psycopg.IntegrityError):
            project.sql(f"INSERT INTO {insert}")

    team_options = {}
    project.revise(ticket)
    project.migrate()
    project.sql(f"INSERT INTO ticket VALUES {', '.join(refused)}")


def test_each_change_that_breaks_running_replicas_is_named_with_its_two_steps(project):
    def before(base):
        class Label(base, table=True):
            pass

        class Team(base, table=True):
            name: str
            motto: str

        class Ticket(base, table=True):
            title: str
            code: str = Field(max_length=5)
            amount: str = "1"
            count: int
            owner: str | None
            gone: str

    def after(base):
        class Team(base, table=True):
            heading: str | None
            motto: str = Field(sa_type=sa.Text)

        class Ticket(base, table=True):
            title: str = Field(max_length=3)
            code: str = Field(max_length=9)
            amount: int = 1
            count: int = Field(sa_type=sa.BigInteger)
            owner: str

        class Label(base, table=True):
            token: str = Field(default_factory=lambda: str(uuid4()))

    project.revise(before)
    project.migrate()
    project.sql("INSERT INTO ticket VALUES (1, 'long', 'c', '12', 1, 'me', 'x')")
    said, _ = project.revise(after, allow_drop=True)
    breaks = [part for part in said.split("\n\n") if BREAKS in part]
    names = ["label.token", "ticket.title", "ticket.amount", "ticket.owner", "team.name", "ticket.gone"]
    assert sorted(name for name in names for part in breaks if name in part) == sorted(names)
    assert len(breaks) == len(names)
    assert all("two releases" in part and "1. " in part and "2. " in part for part in breaks)
    assert "This locks ticket" in said
    assert "This locks team" not in said

    with pytest.raises(sa.exc.DataError, match="too long"):
        project.migrate()
    project.sql("UPDATE ticket SET title = 'ok'")
    project.migrate()
    assert project.sql("TABLE ticket") == [(1, "ok", "c", 12, 1, "me")]
    assert project.revise(lambda _: None)[0].count(f"{BREAKS}: they still use the table") == 3


def test_what_it_writes_finishes_by_itself_after_a_kill_at_any_step(project, monkeypatch):
    def before(base):
        class Team(base, table=True):
            __table_args__ = (sa.Index("moves", "size"), sa.CheckConstraint("size > 0", name="first_name"))
            size: int
            twice: int | None = Field(sa_column=sa.Column(sa.Integer, sa.Computed("size * 2", persisted=True)))

        class Ticket(base, table=True):
            __table_args__ = (sa.Index("once", "title"), sa.Index("by_title", "title", "id"))
            title: str | None
            gone: str | None

    def after(base):
        class Team(base, table=True):
            __table_args__ = (sa.CheckConstraint("size > 0", name="second_name"),)
            size: int = Field(primary_key=True)
            twice: int | None

        class Ticket(base, table=True):
            __table_args__ = (sa.UniqueConstraint("title", name="once"), sa.Index("moves", "id", "title"))
            title: str

        class Label(base, table=True):
            __table_args__ = (sa.ForeignKeyConstraint(["team", "size"], ["team.id", "team.size"]),)
            team: int = Field(unique=True)
            size: int = Field(index=True)

    project.revise(before)
    project.migrate()
    assert "\nrepeatable = True\n" in project.revise(after, allow_drop=True)[1]
    project.migrate_with_cuts(monkeypatch)


@pytest.mark.parametrize("change", ["check", "stricter check", "required", "foreign key"])
def test_constraint_that_an_old_row_breaks_is_gone_again(project, change):
    def ticket(base, change=None):
        rules = [sa.CheckConstraint(f"size < {5 if change == 'stricter check' else 10}", name="small")]
        rules += {"check": [sa.CheckConstraint("size < 5")], "foreign key": [points_to_itself()]}.get(change, [])

        class Ticket(base, table=True):
            __table_args__ = tuple(rules)
            size: int
            owner: str | None = Field(nullable=change != "required")

    def points_to_itself():
        return sa.ForeignKeyConstraint(["size"], ["ticket.id"])

    project.revise(ticket)
    project.migrate()
    project.sql("INSERT INTO ticket VALUES (1, 7, NULL)")
    before = layout(project.url)
    project.revise(lambda base: ticket(base, change))
    with pytest.raises(sa.exc.IntegrityError):
        project.migrate()
    project.sql("UPDATE ticket SET size = 8")
    assert [each for each in layout(project.url) if "version_unfinished" not in each[0]] == before
    project.sql("UPDATE ticket SET size = 1, owner = 'me'")
    project.migrate()


def test_wider_key_gets_a_wider_sequence(project):
    def ticket(base, kind=sa.Integer):
        class Ticket(base, table=True):
            id: int = Field(primary_key=True, sa_type=kind)

    project.revise(ticket)
    project.migrate()
    project.sql("SELECT setval('ticket_id_seq', 2147483647)")
    project.revise(lambda base: ticket(base, sa.BigInteger))
    project.migrate()
    assert project.sql("INSERT INTO ticket DEFAULT VALUES RETURNING id") == [(2147483648,)]


def test_what_may_be_a_rename_is_not_written_unless_the_drop_is_allowed(project):
    def define(base, table="ticket", column="title"):
        class Ticket(base, table=True):
            __tablename__ = table
            __table_args__ = (sa.Column(column, sa.Text),)

    project.revise(define)
    for renamed in ({"column": "heading"}, {"table": "label"}):
        with pytest.raises(typer.Exit) as refusal:
            project.revise(partial(define, **renamed))
        assert refusal.value.exit_code == 1
        assert re.search(r"(?s)drops .*ticket.title.*To rename.*--allow-drop", project.capsys.readouterr().err)
        assert len(list(project.folder.glob("0*.py"))) == 1
    assert "DROP IF EXISTS title" in project.revise(partial(define, column="heading"), allow_drop=True)[1]


def test_longer_string_is_said_to_lock_its_table_if_an_index_is_rebuilt_or_a_check_is_run_again(project):
    def ticket(base, length=5):
        class Ticket(base, table=True):
            __table_args__ = (sa.Index("by_lower", sa.text("lower(title)")), sa.CheckConstraint("code <> ''", "full"))
            title: str = Field(max_length=length)
            code: str = Field(max_length=length)
            plain: str = Field(max_length=length, index=True)

    project.revise(ticket)
    said, _ = project.revise(partial(ticket, length=9))
    assert "index by_lower when ticket.title changes. This locks ticket" in said
    assert "constraint full on table ticket when ticket.code" in said
    assert "ticket.plain" not in said


def test_new_expression_is_said_to_need_a_newer_server(project):
    def ticket(base, factor=2):
        class Ticket(base, table=True):
            more: int | None = Field(sa_column=sa.Column(sa.Integer, sa.Computed(f"id * {factor}")))

    project.revise(ticket)
    # On an older server it says the same, and then writes nothing.
    with suppress(typer.Exit):
        scratch = new_database(project.servers, "scratch")
        write_with(scratch, project.service, models(partial(ticket, factor=3)), "Change")
    assert "needs PostgreSQL 17" in project.capsys.readouterr().out


def test_column_that_is_dropped_in_two_releases_is_not_missed_by_the_first(project):
    def first(base):
        class Ticket(base, table=True):
            __table_args__ = (sa.Column("note", sa.Text),)
            __mapper_args__ = {"exclude_properties": ["note"]}  # noqa: RUF012

    def second(base):
        class Ticket(base, table=True):
            pass

    [ticket] = models(first).info["classes"]
    assert '"note"' in project.revise(first)[1]
    project.revise(second)
    project.migrate()
    with schema.connect(project.url) as connection, Session(connection) as session:
        session.add(ticket(id=1))
        assert [each.id for each in session.exec(select(ticket))] == [1]
