"""What `revision` says of a change that has no safe form in one release. docs/migrations.md has the same steps."""

_BREAKS = "This breaks running replicas: "
_RETIRE = "stop using it, and move it from the fields to `__table_args__` with `exclude_properties`"


def _in_two_releases(problem: str, first: str, second: str) -> str:
    return f"{_BREAKS}{problem}. Do it in two releases.\n  1. {first}.\n  2. {second}."


def required(column: str) -> str:
    return _in_two_releases(
        f"they may leave out {column}, which is now required. The migration also fails on rows that lack it",
        "Let it be None, and have the code always fill it. (A new column with a constant default needs no second step)",
        "Fill it in the older rows, and make it required",
    )


def dropped_column(column: str) -> str:
    return _in_two_releases(
        f"they still read {column}, and its data is dropped", f"Let it be None, {_RETIRE}", "Remove it from there"
    )


def renamed_column(column: str, new_columns: str) -> str:
    return _in_two_releases(
        f"they still read {column}. If this is a rename to {new_columns}, it drops the data and copies none."
        " To rename only the field, keep the column's name with `sa_column_kwargs={'name': ...}`",
        "Add the new column, and write both",
        "Copy the older rows and read the new one. Then drop the old one as you would any column",
    )


def dropped_table(table: str) -> str:
    return _in_two_releases(
        f"they still use the table {table}, and its data is dropped. A rename of a table looks the same",
        "Stop using it, but keep its model",
        "Remove the model",
    )


def other_type(column: str, old: str, new: str) -> str:
    return _in_two_releases(
        f"they write {column} as {old}, which {new} may not take",
        "Add a column of the new type, and write both",
        "Copy the older rows and read the new one. Then drop the old one as you would any column",
    )


def dropped_default(column: str) -> str:
    return _in_two_releases(
        f"they may rely on the default of {column}", "Have the code always fill it", "Remove the default"
    )


def dropped_members(enum: str, members: str) -> str:
    return _in_two_releases(
        f"they may still write {members} of the enum {enum}",
        "Stop writing it, but keep the member",
        "Change the rows that have it, and remove it",
    )


def added_members(enum: str, members: str) -> str:
    return f"Older replicas cannot read a row with {members} of the enum {enum}. Write it only once they are gone."


def new_constraint(name: str) -> str:
    return (
        f"{name} also binds the rows that are there, and what older replicas write. Release code that obeys it first."
    )


def locked(table: str) -> str:
    return (
        f"This locks {table} while it goes through all its rows. If the table is large and in use, `migrate` gives way"
        " and fails. Then add a new column and copy in batches, or stop the replicas for it."
    )
