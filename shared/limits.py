"""Every time limit of `shared`, in seconds, with its reason. Those that must stay in order are derived."""

from dataclasses import dataclass

# PostgreSQL


@dataclass(frozen=True)
class DatabaseLimits:
    """Each is longer than the one before, so the error that arrives names the real cause."""

    statement: float

    @property
    def silence(self) -> float:
        """A server that has not even reported the statement's time-out is gone, and we hang up."""
        return self.statement + 1

    @property
    def idle_in_transaction(self) -> float:
        """The server ends a frozen process's transaction, and frees its locks."""
        return max(self.statement + 2, 10)


# For requests and for our own statements. Handlers and jobs get limits that follow their own seconds.
DATABASE = DatabaseLimits(statement=5)
# A request's wait for a locked row: longer than any turn of the inbox.
LOCK_WAIT = 2.0
# With the silence limit, either keeps a request's 503 within ten seconds.
POOL_WAIT = 3
DATABASE_CONNECT = 3
# How often the server checks that a busy connection's client is still there.
CLIENT_CHECK = 1
# For repairs, which may touch millions of rows.
REPAIR_LOCK_WAIT = 5
REPAIR_STATEMENT = 600
# Every query queues behind a migration that waits for its table. Under PostgreSQL's deadlock_timeout of a second,
# so that it is the migration that gives way and not a handler.
MIGRATION_LOCK_WAIT = 0.5
# How long it goes on trying: well past any transaction of a service's own.
MIGRATION_PATIENCE = 120

# RabbitMQ

BROKER_DIAL = 3
# Two missed heartbeats show a dead socket before BROKER_ANSWER blames the broker.
BROKER_HEARTBEAT = 4
# A broker under a memory alarm keeps its heartbeat and answers nothing.
BROKER_ANSWER = 15
# A polite close hangs on a blocked broker.
BROKER_CLOSE = 1
# A scrape must answer within a second, with or without the broker's figures. A busy process allows it more.
BROKER_STATUS = 0.8
# But no more than this, or Prometheus would give up on the whole scrape after its usual ten.
BUSY_BROKER_STATUS = 5

# The relay

# The longest that an event waits when no commit or stream has named its lane.
RELAY_POLL = 1.0
# The same while a CDC stream names every insert.
RELAY_STREAMING_SWEEP = 30.0
# A streamed row may not be visible yet.
RELAY_AFTER_MISS = 0.1
# Between tries of an event that the broker refuses.
RELAY_MAX_BACKOFF = 8
# The CDC reader reports this often, and each end drops the other after this much silence.
STREAM_REPORT = 1.0
STREAM_SILENCE = 10
# Waking for each few rows of a burst would cost both ends more than the rows do.
STREAM_BURST_PAUSE = 0.005
# How soon a standby takes over the stream.
STREAM_STANDBY = 1
# The reader may be cut off from the broker, and then only a standby can publish.
STREAM_STANDBY_SWEEP = 10
# How soon a corrected server setting is noticed.
STREAM_MISCONFIGURED = 10

# Handlers and jobs. The time for a run is a setting, or an option of the job's type.

# How often a run's time is checked.
RUN_WATCH = 0.25
# How soon a stored message or a job is noticed, if nothing in this process has announced it.
DUE_POLL = 0.5
# Before a run is tried again, with no attempt used: one that met a locked row, and one that lost its connection.
AFTER_CONTENTION = 0.5
AFTER_OUTAGE = 10

# A turn starts no more runs after this, and so frees its locks.
INBOX_TURN = 0.5
# A turn's first run waits this long for a row, which is enough for another turn to end.
INBOX_LOCK_WAIT = 1.5 * INBOX_TURN
# Later runs hardly wait: the turn holds locks of its own by then, which others may be waiting for.
HELD_LOCK_WAIT = 0.005
# A handler that keeps others waiting for longer becomes a suspect. Waiting for a row does not make it one.
INBOX_PATIENCE = 2 * INBOX_TURN
# Other replicas leave a claimed message alone for this long, and after that while its lane is locked.
INBOX_CLAIM = 2
# Before another try at a lane that some other transaction holds.
INBOX_HELD_PAUSE = 0.05
# The pause between a message's attempts doubles from a second up to this.
HANDLER_MAX_BACKOFF = 300
# How long a service that starts "now" puts off answering, so as to bind its queue first.
SUBSCRIBE_WAIT = 10

# How long a dead worker's jobs wait. A live one renews its leases, and can miss several renewals.
JOB_LEASE = 10
JOB_UPKEEP = JOB_LEASE / 5
# Jobs that take less than this are claimed ahead. Slower ones are left for whichever replica has room.
JOB_QUICK = 0.025
# The pause between a job's attempts triples from a second up to this: outside systems stay down for hours.
JOB_MAX_BACKOFF = 6 * 3600

# Background tasks

# Between restarts of a task whose server is away.
MAX_RESTART_PAUSE = 5.0
# A lasting fault is logged again this often.
REPEAT_WARNING = 300
# Between sweeps for rows that retention may remove.
MAX_RETENTION_PAUSE = 30

# HTTP

# For a whole body to arrive: 1 MiB at 50 kB a second.
BODY = 20
# For a request's head, then for its body, and for a client to take any of an answer. The 408 for a body comes first.
STALL = BODY + 5
STALL_CHECK = 2
# How often the queue for the pool is checked for late requests, and its places for holders that do not use them.
ADMISSION_CHECK = 0.05
# Above the usual balancer's 60, so that it never sends a request down a connection that we are closing.
KEEP_ALIVE = 75

# The operator's routes

# Well within the console's own limit, so that a silent peer is never taken for a silent service.
PEER_ANSWER = 4
# A look or a requeue waits this long for the one before it.
DEAD_LETTERS_WAIT = 20
# Counting takes as long as there are jobs, so a count that is large is taken only this often.
LARGE_COUNT_FRESH = 30

# Tokens

KEY_SET_FRESH = 300
# Tokens with made-up key ids must not turn into a flood of requests to the provider.
KEY_SET_MIN_PAUSE = 2
KEY_SET_FETCH = 3
# A provider's clock may be ahead of ours. An expiry gets no such allowance.
NOT_BEFORE_LEEWAY = 30

# Shutdown: requests finish, then background tasks, which are then aborted, and last the traces leave.

SHUTDOWN = 15
HTTP_DRAIN = 7
TASK_DRAIN = 4
TASK_ABORT = 2
TRACE_FLUSH = 1
# Half of the drain is for the confirms, and half for handing back the leases of what was not confirmed.
RELAY_DRAIN = TASK_DRAIN / 2
# Likewise, the rest is for handing back the jobs that have not finished.
JOB_DRAIN = TASK_DRAIN - 1

assert DATABASE.statement > LOCK_WAIT
assert INBOX_TURN + INBOX_PATIENCE < LOCK_WAIT
assert max(POOL_WAIT, DATABASE_CONNECT) + DATABASE.silence < 10
assert 3 * BROKER_HEARTBEAT < BROKER_ANSWER
assert HTTP_DRAIN + TASK_DRAIN + TASK_ABORT + TRACE_FLUSH < SHUTDOWN
