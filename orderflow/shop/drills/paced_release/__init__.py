"""A release of the order service whose webhook has limits, for the drill `chaos`."""

MAX_RUNNING, MAX_PER_SECOND = 8, 120
