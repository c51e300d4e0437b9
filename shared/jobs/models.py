"""The tables of jobs. The migrations in shared/migrations/versions have their types and indexes.

`worker_jobs` has a row for each job:

    subject         The aggregate that it is about, if that is known.
    progress        What its last checkpoint has saved.
    per_value       If its type has limits `per` some field: a hash of that field's value, while the job is due.
    run_at          When it is next due: its own time, or the end of a back-off.
    open_runs       Claims that came to no verdict, as when the process died. See SUSPECT in runner/claims.py.
    setbacks        How many calls in a row have met a locked row or lost their connection.
    retrying_since  When a call first failed, since the job was added or last got further.
    finished_at     Null until it is done, cancelled or discarded. A failed job is unfinished, and keeps its key.
    retried_at      When an operator last retried it. The rows of one retry in bulk have the same time.

`worker_limits` says where the limits of a type stand, for one value of its `per` field. See limits.py.
"""

from typing import Literal

from ..columns import columns_of

JobState = Literal["scheduled", "running", "retrying", "done", "failed", "cancelled", "discarded"]

StoredJob = columns_of("worker_jobs", "key payload origin progress run_at finished_at")
