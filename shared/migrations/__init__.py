"""The history of the machinery's tables, and the code that runs it ahead of a service's own."""

TABLES = (
    *("outbox_messages", "outbox_positions", "inbox_messages", "inbox_positions", "inbox_starts"),
    *("worker_jobs", "worker_limits", "work_types", "shared_version", "shared_version_unfinished"),
)


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For `context.configure` in an application's `env.py`, so that autogenerate passes over the machinery's tables."""
    return type_ != "table" or name not in TABLES
