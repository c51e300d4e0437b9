"""The outbox and the inbox, which a database of format 1 already has."""

from alembic import op
from sqlalchemy import inspect

revision = "0001"
down_revision = None

_TABLES = """
CREATE TABLE outbox_messages (
    id uuid PRIMARY KEY,
    type text NOT NULL,
    subject text COLLATE "C" NOT NULL,
    sequence bigint CONSTRAINT outbox_sequence_starts_at_one CHECK (sequence > 0),
    payload jsonb NOT NULL,
    traceparent text,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    available_at timestamptz NOT NULL DEFAULT now(),
    lease_token uuid,
    attempts integer NOT NULL DEFAULT 0,
    replays integer NOT NULL DEFAULT 0,
    last_error text,
    published_at timestamptz,
    failed_at timestamptz,
    discarded_at timestamptz,
    discarded_by text,
    state text NOT NULL GENERATED ALWAYS AS (
        CASE WHEN published_at IS NOT NULL THEN 'published' WHEN discarded_at IS NOT NULL THEN 'discarded'
             WHEN failed_at IS NOT NULL THEN 'failed' ELSE 'pending' END) STORED,
    lane text COLLATE "C" NOT NULL GENERATED ALWAYS AS (
        CASE WHEN sequence IS NULL THEN '#' || id::text ELSE subject END) STORED,
    payload_bytes integer NOT NULL GENERATED ALWAYS AS (octet_length(payload::text)) STORED
) WITH (
    -- Room for a claim to rewrite its row in place, without touching any index.
    fillfactor = 50,
    -- A queue is vacuumed by how much has passed through it, not by how much it keeps.
    autovacuum_vacuum_scale_factor = 0.01,
    autovacuum_vacuum_threshold = 20000,
    -- A backlog is all inserts. Once they are vacuumed, a scrape counts them from the index alone.
    autovacuum_vacuum_insert_scale_factor = 0.01,
    autovacuum_vacuum_insert_threshold = 20000
);
CREATE UNIQUE INDEX outbox_by_subject ON outbox_messages (subject, sequence);
CREATE INDEX outbox_by_age ON outbox_messages (created_at, id);
CREATE INDEX outbox_unpublished ON outbox_messages (lane, sequence) INCLUDE (state, created_at)
    WHERE state IN ('pending', 'failed');

CREATE TABLE inbox_positions (
    lane text COLLATE "C",
    source text COLLATE "C",
    applied bigint NOT NULL DEFAULT 0,
    skipped_through bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (lane, source)
) WITH (fillfactor = 50);

CREATE TABLE inbox_messages (
    id uuid PRIMARY KEY,
    source text COLLATE "C" NOT NULL,
    event_id text NOT NULL,
    type text NOT NULL,
    subject text COLLATE "C",
    sequence bigint,
    body text NOT NULL,
    state text NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    last_error text,
    next_attempt_at timestamptz,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at timestamptz,
    discarded_by text
) WITH (
    autovacuum_vacuum_scale_factor = 0.01,
    autovacuum_vacuum_threshold = 20000,
    autovacuum_vacuum_insert_scale_factor = 0.01,
    autovacuum_vacuum_insert_threshold = 20000
);
CREATE INDEX inbox_by_subject ON inbox_messages (subject, sequence);
CREATE INDEX inbox_by_age ON inbox_messages (created_at, id);
CREATE INDEX inbox_unfinished ON inbox_messages (subject, source, sequence, created_at)
    WHERE state IN ('waiting', 'retrying', 'failed');
CREATE INDEX inbox_due ON inbox_messages (next_attempt_at) WHERE next_attempt_at IS NOT NULL;
"""


def upgrade() -> None:
    # An application may have an `outbox_messages` of its own. This then fails, and leaves that table alone.
    if not inspect(op.get_bind()).has_table("inbox_positions"):
        op.get_bind().exec_driver_sql(_TABLES)
