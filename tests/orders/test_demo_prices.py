from orderflow.shop.demo_prices import PRICES, list_missing
from shared.contracts.services import SERVICES
from tests.orders.placing import place_order


def test_demo_prices_are_listed_only_on_request_and_in_a_shop_that_is_not_in_use(harness, database_server):
    orders, url = harness("orders"), database_server.database_url(SERVICES["orders"])
    assert orders.sql("SELECT FROM prices") == []
    assert list_missing(url, only_in_a_new_shop=True)
    assert dict(orders.sql("SELECT sku, unit_price_minor FROM prices")) == PRICES
    orders.sql("DELETE FROM prices WHERE sku = 'MUG-1'")
    assert not list_missing(url, only_in_a_new_shop=True)
    orders.sql("DELETE FROM prices")
    orders.call(place_order)
    assert not list_missing(url, only_in_a_new_shop=True)


def test_local_stack_lists_missing_prices_and_keeps_a_changed_one(harness, database_server):
    orders = harness("orders")
    orders.sql("INSERT INTO prices (currency, sku, unit_price_minor) VALUES ('USD', 'MUG-1', 1)")
    list_missing(database_server.database_url(SERVICES["orders"]))
    assert dict(orders.sql("SELECT sku, unit_price_minor FROM prices")) == PRICES | {"MUG-1": 1}
