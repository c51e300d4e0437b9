"""A revision that has failed after one of its commits, and is run again."""

import pytest

from shared.migrations import schema
from shared.migrations.progress import CannotResume
from shared.testing.postgres import query
from tests.shared.migrations.test_live import release as release
from tests.shared.migrations.test_live import sizes
from tests.shared.migrations.test_live import url as url

# Commits what came before, and fails until there is a table of that name.
GATE = "\nwith op.get_context().autocommit_block():\n    op.execute('SELECT * FROM gate')\n"
TENFOLD = "op.execute('SET LOCAL work_mem = 10000; UPDATE things SET size = size * 10')" + GATE


def fail_at_the_gate(url, service):
    with pytest.raises(Exception, match="gate"):
        schema.migrate(service, url)
    query(url, "CREATE TABLE gate ()")


def test_write_among_several_statements_happens_once_even_if_another_revision_is_put_first(url, release):
    fail_at_the_gate(url, release(("b", "0001", TENFOLD)))
    said = []
    schema.migrate(release(("a", "0001", "op.execute('CREATE TABLE other ()')"), ("b", "a", TENFOLD)), url, said.append)
    assert sizes(url) == [10, 20, 30]
    assert [line.partition(",")[0] for line in said] == ["Passed over"]


def test_loop_over_batches_also_fills_the_rows_that_came_in_between(url, release):
    loop = """with op.get_context().autocommit_block():
    while op.get_bind().exec_driver_sql('UPDATE things SET size = size + 10 WHERE size < 10').rowcount:
        pass"""
    fail_at_the_gate(url, service := release(("2", "0001", loop + GATE)))
    query(url, "INSERT INTO things VALUES (4)")
    schema.migrate(service, url)
    assert sizes(url) == [11, 12, 13, 14]


@pytest.mark.parametrize(
    "statement",
    ["INSERT INTO things VALUES (4) RETURNING size", "CREATE TEMP TABLE todo (n int); INSERT INTO things VALUES (4)"],
)
def test_statement_whose_result_is_gone_is_neither_repeated_nor_passed_over(url, release, statement):
    fail_at_the_gate(url, service := release(("2", "0001", f"op.execute({statement!r})" + GATE)))
    with pytest.raises(CannotResume, match="An earlier run has committed"):
        schema.migrate(service, url)
    assert sizes(url) == [1, 2, 3, 4]
