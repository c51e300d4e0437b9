"""The prices with which the README's calls and the examples in /docs work. No service lists any by itself."""

import psycopg

from shared.database import as_json

PRICES = {"MUG-1": 1250, "TEE-1": 1900, "CAP-1": 1500}

_LIST = """
INSERT INTO prices (currency, sku, unit_price_minor)
SELECT 'USD', key, value::bigint FROM json_each_text(%s::json)
WHERE NOT (%s AND (EXISTS (SELECT FROM prices) OR EXISTS (SELECT FROM orders)))
ON CONFLICT DO NOTHING
"""


def list_missing(database_url: str, *, only_in_a_new_shop: bool = False) -> bool:
    """Returns whether it listed any. A price that has been changed stays. A new shop has no price and no order."""
    with psycopg.connect(database_url) as connection:
        return connection.execute(_LIST, [as_json(PRICES), only_in_a_new_shop]).rowcount > 0
