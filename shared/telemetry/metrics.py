"""What this process has done. The state of the tables and queues is read at each scrape: see ops/scrape.py."""

from prometheus_client import Counter, Gauge, Histogram

PUBLISHED = Counter("outbox_published", "Events that the broker confirmed")
PUBLISH_FAILURES = Counter("outbox_publish_failures", "Unconfirmed events, and failed broker connections")
LEASE_TAKEOVERS = Counter("outbox_lease_takeovers", "Events claimed after an earlier lease ran out")
PUBLISH_DELAY = Histogram(
    "outbox_publish_delay_seconds",
    "From writing an event to the broker's confirm",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600),
)

PROCESSED = Counter("inbox_processed", "Events applied")
DUPLICATES = Counter("inbox_duplicates", "Deliveries of an event that was already known")
HANDLER_FAILURES = Counter("inbox_handler_failures", "Attempts that a handler used up")
DEAD_LETTERED = Counter("inbox_dead_lettered", "Deliveries that could not be stored")
STALLED = Gauge("inbox_stalled_seconds", "How long this consumer has had deliveries and stored none")

JOBS_DONE = Counter("jobs_done", "Jobs completed")
JOB_FAILURES = Counter("jobs_failures", "Attempts that a job used up")

_CALL_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
HANDLER_DURATION = Histogram(
    "inbox_handler_duration_seconds", "Calls of handlers", ["type", "outcome"], buckets=_CALL_BUCKETS
)
JOB_DURATION = Histogram("jobs_duration_seconds", "Calls of jobs", ["type", "outcome"], buckets=_CALL_BUCKETS)

RETENTION_REMOVED = Counter("retention_removed_rows", "Finished rows removed", ["table"])

HTTP_DURATION = Histogram("http_request_duration_seconds", "HTTP requests", ["method", "route", "status"])
