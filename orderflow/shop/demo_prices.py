"""The prices with which the README's calls and the examples in /docs work. No service lists any by itself."""

import psycopg

from shared.database import as_json

PRICES = {"MUG-1": 1250, "TEE-1": 1900, "CAP-1": 1500}

_LIST_IN_A_NEW_SHOP = """
INSERT INTO prices (currency, sku, unit_price_minor)
SELECT 'USD', key, value::bigint FROM json_each_text(%s::json)
WHERE NOT EXISTS (SELECT FROM prices) AND NOT EXISTS (SELECT FROM orders)
ON CONFLICT DO NOTHING
"""


def list_in_a_new_shop(database_url: str) -> bool:
    """Returns whether it listed them. A shop that has a price or an order is left as it is."""
    with psycopg.connect(database_url) as connection:
        return connection.execute(_LIST_IN_A_NEW_SHOP, [as_json(PRICES)]).rowcount > 0
