"""The steps of a shutdown, in order, with the seconds that each may take."""

# Requests finish.
HTTP_DRAIN_SECONDS = 7
# The background loops finish. The relay and the executors each give their work less than this, and then hand it back.
TASK_DRAIN_SECONDS = 4
# The loops that have not finished are cancelled.
TASK_ABORT_SECONDS = 1
# The pools close.
CLOSE_SECONDS = 1
# The remaining traces leave.
TRACE_FLUSH_SECONDS = 1

# What a supervisor is asked to allow after SIGTERM.
SHUTDOWN_SECONDS = 15
_STEPS = HTTP_DRAIN_SECONDS, TASK_DRAIN_SECONDS, TASK_ABORT_SECONDS, CLOSE_SECONDS, TRACE_FLUSH_SECONDS
assert sum(_STEPS) < SHUTDOWN_SECONDS
