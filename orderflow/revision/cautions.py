"""What `revision` says of a change that has no safe form in one release. docs/migrations.md has the same steps."""


def _in_two_releases(problem: str, first: str, second: str) -> str:
    return f"This breaks running replicas: {problem}. Do it in two releases.\n  1. {first}.\n  2. {second}."


REQUIRED = _in_two_releases(
    "they may leave out {column}, which is now required. The migration also fails on rows that lack it",
    "Let it be None, and have the code always fill it. (A new column with a constant default needs no second step)",
    "Fill it in the older rows, and make it required",
)
DROPPED_COLUMN = _in_two_releases(
    "they still read {column}, and its data is dropped",
    "Let it be None, stop using it, and move it from the fields to `__table_args__` with `exclude_properties`",
    "Remove it from there",
)
DROPPED_TABLE = _in_two_releases(
    "they still use the table {table}, and its data is dropped", "Stop using it, but keep its model", "Remove the model"
)
OTHER_TYPE = _in_two_releases(
    "they write {column} as {old}, which {new} may not take",
    "Add a column of the new type, and write both",
    "Copy the older rows and read the new one. Then drop the old one as you would any column",
)
DROPPED_DEFAULT = _in_two_releases(
    "they may rely on the default of {column}", "Have the code always fill it", "Remove the default"
)
DROPPED_MEMBERS = _in_two_releases(
    "they may still write {members} of the enum {enum}",
    "Stop writing it, but keep the member",
    "Change the rows that have it, and remove it",
)
ADDED_MEMBERS = "Older replicas cannot read a row with {members} of the enum {enum}. Write it only once they are gone."
NEW_CONSTRAINT = "{name} also binds old rows, and what older replicas write. Release code that obeys it first."
NEW_EXPRESSION = "The new expression of {column} needs PostgreSQL 17. On an older server, add a new column instead."
LOCKED = (
    "This locks {table} while it goes through all its rows. If the table is large and in use, `migrate` gives way"
    " and fails. Then add a new column and copy in batches, or stop the replicas for it."
)
REBUILT = "PostgreSQL rebuilds or rechecks {dependents} when {column} changes. " + LOCKED
LIKE_A_RENAME = (
    "this drops {dropped} and adds {added}, which would lose the data of a rename. So nothing was written.\n"
    "To rename only in Python, keep the old name with `sa_column_kwargs={{'name': ...}}` or `__tablename__`.\n"
    "To rename in the database, add the new one and write both. Then copy the older rows, and drop the old one.\n"
    "If the data is meant to go, run this again with --allow-drop."
)
