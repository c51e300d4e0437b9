from orderflow.shop.demo_prices import PRICES, list_in_a_new_shop
from shared.contracts.services import SERVICES
from tests.orders.placing import place_order


def test_demo_prices_are_listed_only_on_request_and_in_a_shop_that_is_not_in_use(harness, database_server):
    orders, url = harness("orders"), database_server.database_url(SERVICES["orders"])
    assert orders.sql("SELECT FROM prices") == []
    assert list_in_a_new_shop(url)
    assert dict(orders.sql("SELECT sku, unit_price_minor FROM prices")) == PRICES
    orders.sql("DELETE FROM prices WHERE sku = 'MUG-1'")
    assert not list_in_a_new_shop(url)
    orders.sql("DELETE FROM prices")
    orders.call(place_order)
    assert not list_in_a_new_shop(url)
