import sys

import pytest

from shared.contracts.services import SERVICES
from tests.support import ROOT, run

# In a process of its own, because all imported models share one registry.
COMPARE = """
import sys
from orderflow.revision import models_of, plan
from shared.migrations import TABLES, schema

models = models_of(sys.argv[1])
with schema.connect(sys.argv[2]) as connection:
    # A difference of the test's own, to show that one is seen.
    connection.exec_driver_sql("CREATE TABLE stray (id int)")
    print(plan(connection, models, TABLES).code())
"""


@pytest.mark.parametrize("service", SERVICES.ours, ids=lambda service: service.name)
def test_models_and_migrations_agree(database_server, service):
    """If this fails, `orderflow revision` writes the migration that is missing."""
    database_server.reset_database(service)
    missing = run(sys.executable, "-c", COMPARE, service.package, database_server.database_url(service), cwd=ROOT)
    assert missing.stdout.splitlines() == ["op.execute('DROP TABLE IF EXISTS stray')"]
