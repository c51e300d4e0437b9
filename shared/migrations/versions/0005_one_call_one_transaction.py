"""The lease of an inbox message, the count of setbacks, and the function that ends a call."""

from alembic import op

revision = "0005"
down_revision = "0004"
repeatable = True


def upgrade() -> None:
    setbacks = "ADD IF NOT EXISTS setbacks integer NOT NULL DEFAULT 0"
    # Each commits by itself, so that no table stays locked while another is waited for or searched.
    with op.get_context().autocommit_block():
        op.execute(f"ALTER TABLE inbox_messages ADD IF NOT EXISTS lease_token uuid, {setbacks}")
        op.execute(f"ALTER TABLE worker_jobs {setbacks}")
    # This commits with the record of the revision, so it cannot run twice.
    op.execute("""
        -- A replay by format 1 was for all subscribers, but left the queues of the replay before it in the row.
        UPDATE outbox_messages SET replay_to = NULL
        WHERE state IN ('pending', 'failed') AND replay_to IS NOT NULL AND replay_to_number IS DISTINCT FROM replays;

        -- The last statement of every handler's and job's transaction: see shared/runner/call.py. The record must be
        -- planned after the clean-up, as the code may have changed the role or the search path. A function does both
        -- in one round trip. It returns how many rows the record has finished.
        CREATE FUNCTION end_call(is_guarded boolean, settings json, record text, ids uuid[], token uuid, details json)
        RETURNS bigint LANGUAGE plpgsql AS $$
        DECLARE
            finished bigint;
        BEGIN
            -- Deferred triggers run now, while the code's own settings still hold.
            SET CONSTRAINTS ALL IMMEDIATE;
            IF is_guarded THEN
                EXECUTE 'CLOSE commit_guard';
            END IF;

            -- Nothing that the code has left on the connection reaches the next transaction.
            RESET ALL;
            DISCARD TEMP;
            PERFORM pg_advisory_unlock_all();
            PERFORM set_config(each ->> 0, each ->> 1, (each ->> 2)::boolean)
            FROM json_array_elements(settings) AS each;

            EXECUTE record USING ids, token, details;
            GET DIAGNOSTICS finished = ROW_COUNT;
            RETURN finished;
        END $$;
    """)
