"""The baselines' queues. Each is bound by its own name."""

ORDERS, REPLIES, CREDITS = "textbook.orders", "textbook.replies", "textbook.credits"
FASTSTREAM = "faststream.credits"
ALL = (ORDERS, REPLIES, CREDITS, FASTSTREAM)
