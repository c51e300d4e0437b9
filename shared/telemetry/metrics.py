"""What this process has done. The state of the tables and queues is read at each scrape: see ops/scrape.py."""

from functools import partial

import prometheus_client

# Not the default registry, which is the application's and may have these names already.
REGISTRY = prometheus_client.CollectorRegistry()
counter = partial(prometheus_client.Counter, registry=REGISTRY)
gauge = partial(prometheus_client.Gauge, registry=REGISTRY)
histogram = partial(prometheus_client.Histogram, registry=REGISTRY)

PUBLISHED = counter("outbox_published", "Events that the broker confirmed")
PUBLISH_FAILURES = counter("outbox_publish_failures", "Unconfirmed events, and failed broker connections")
LEASE_TAKEOVERS = counter("outbox_lease_takeovers", "Events claimed after an earlier lease ran out")
PUBLISH_DELAY = histogram(
    "outbox_publish_delay_seconds",
    "From writing an event to the broker's confirm",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600),
)

PROCESSED = counter("inbox_processed", "Events applied")
DUPLICATES = counter("inbox_duplicates", "Deliveries of an event that was already known")
HANDLER_FAILURES = counter("inbox_handler_failures", "Attempts that a handler used up")
DEAD_LETTERED = counter("inbox_dead_lettered", "Deliveries that could not be stored")
STALLED = gauge("inbox_stalled_seconds", "How long this consumer has had deliveries and stored none")

JOBS_DONE = counter("jobs_done", "Jobs completed")
JOB_FAILURES = counter("jobs_failures", "Attempts that a job used up")

_CALL_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
HANDLER_DURATION = histogram(
    "inbox_handler_duration_seconds", "Calls of handlers", ["type", "outcome"], buckets=_CALL_BUCKETS
)
JOB_DURATION = histogram("jobs_duration_seconds", "Calls of jobs", ["type", "outcome"], buckets=_CALL_BUCKETS)

RETENTION_REMOVED = counter("retention_removed_rows", "Finished rows removed", ["table"])
