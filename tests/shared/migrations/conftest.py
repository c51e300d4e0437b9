import textwrap
from dataclasses import replace

import pytest

from shared.migrations import traffic
from shared.testing.postgres import query
from tests.shared.lab import SENDER


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(traffic, "PAUSE_SECONDS", 0.05)


@pytest.fixture
def url(database_server):
    """Of a migrated database that also has three things."""
    database_server.reset_database(SENDER)
    url = database_server.database_url(SENDER)
    query(url, "CREATE TABLE things AS SELECT generate_series(1, 3) AS size")
    return url


@pytest.fixture
def empty_url(database_server):
    database_server.postgres.drop_database("sender")
    database_server.postgres.ensure_database("sender", owner="sender")
    return database_server.database_url(SENDER)


@pytest.fixture
def release(tmp_path):
    """The service with further revisions, each given as its id, what it follows and its code."""

    def create(*revisions, repeatable=False):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for number, (revision, previous, code) in enumerate([("0001", None, "pass"), *revisions]):
            (folder / f"{number}.py").write_text(
                f"import time\nimport sqlalchemy as sa\nfrom alembic import op\nrevision = {revision!r}\n"
                f"down_revision = {previous!r}\n{'repeatable = True' * repeatable}\n"
                f"def upgrade():\n{textwrap.indent(textwrap.dedent(code), '    ')}"
            )
        return replace(SENDER, migrations=folder)

    return create
