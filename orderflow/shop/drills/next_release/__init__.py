"""The warehouse's next release, for the drill `rollout`. It has a new column, handler and schedule, and a bug."""

import shutil
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from shared.events import Event
from shared.migrations.history import history_of
from shared.topology import Service

HISTORY_VARIABLE = "NEXT_RELEASE_HISTORY"

_MIGRATION = """
from alembic import op

revision = "3f9c2a71b0de"
down_revision = "{previous}"
repeatable = True


def upgrade() -> None:
    op.execute("ALTER TABLE reservations ADD IF NOT EXISTS wrappings integer NOT NULL DEFAULT 0")
    with op.get_context().autocommit_block():
        op.execute("CREATE INDEX CONCURRENTLY IF NOT EXISTS wrapped ON reservations (order_id) WHERE wrappings > 0")
"""


class WrappingRequested(Event):
    type = "order.wrapping_requested.v1"
    order_id: UUID


def write_history(warehouse: Service, folder: Path) -> None:
    history = history_of(warehouse)
    shutil.copytree(history.folder, folder)
    (folder / "wrappings.py").write_text(_MIGRATION.format(previous=history.read().get_current_head()))


def of(warehouse: Service, history: Path) -> Service:
    return replace(warehouse, package=__name__, migrations=history)
