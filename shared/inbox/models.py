"""The inbox's tables. The migrations in shared/migrations/versions have their types and indexes.

`inbox_messages` has a row for each message:

    id               A hash of `source` and `event_id`, so the primary key is what makes an event unique.
    waits_for        The sequence that must be applied first, or 0 for none. Null means the one just before.
    body             The message as it arrived. Text rather than jsonb, which refuses some valid JSON.
    open_runs        Claims that came to no verdict, as when the process died. See SUSPECT in runner/claims.py.
    setbacks         How many calls in a row have met a locked row or lost their connection.
    next_attempt_at  The end of its pause or of its lease. Null while it waits for an earlier message, or an operator.
    retried_at       When an operator last retried it. The rows of one retry in bulk have the same time.

`inbox_positions` says how far each lane has got. It outlives the messages, so a late duplicate is still known:

    applied          The last sequence that is finished.
    skipped_through  Events up to this sequence do not wait for predecessors: an operator skipped the gaps.
    fingerprints     A short hash of the id of each of its first events, which tells a duplicate from a reused subject.

`inbox_starts` says when a service that starts "now" first bound its queue to each topic.
"""

from typing import Literal

from ..columns import columns_of

InboxState = Literal["processed", "ignored", "waiting", "retrying", "failed", "discarded"]
UNFINISHED: tuple[InboxState, ...] = ("waiting", "retrying", "failed")

InboxMessage = columns_of("inbox_messages", "source event_id sequence body next_attempt_at finished_at")
