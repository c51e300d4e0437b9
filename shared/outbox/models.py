"""The outbox's tables. The migrations in shared/migrations/versions have their types and indexes.

`outbox_messages` has a row for each event:

    lane                Rows in one lane go out one at a time, in order. An event with no sequence has its own.
    state               Generated from `published_at`, `discarded_at` and `failed_at`.
    available_at        No relay may claim the row before this: it is the end of a lease, or of a back-off.
    attempts            Times the broker refused it. They lengthen the back-off and never run out.
    replays             Times an operator sent it again. A confirm from before a replay must not mark the row.
    first_published_at  Null until the first replay. `published_at` is then that of the latest sending.
    replay_to           The queues that the replay is for, or null for all.

`outbox_positions` has an aggregate's last event on each topic, among those that retention has removed.
"""

from typing import Literal

from ..columns import columns_of

OutboxState = Literal["pending", "published", "failed", "discarded"]

OutboxMessage = columns_of(
    "outbox_messages",
    "sequence payload payload_bytes origin first_published_at published_at replayed_at replay_to discarded_at",
)


def lane_of(event_id: object, subject: str, sequence: object) -> str:
    """The value of the `lane` column."""
    return f"#{event_id}" if sequence is None else subject
