"""What the example's tests share."""

import pytest

from orderflow.shop.drills.scene import Options, Scene
from shared.contracts.orders import Line, OrderCreated


@pytest.fixture
def scene(servers, tmp_path):
    """A deployment that can also place orders, cause faults and check that all has settled."""
    servers.reset()
    with Scene(servers, tmp_path, Options()) as empty:
        yield empty


def order_created(order_id, **quantities):
    lines = [Line(sku=sku, quantity=count, unit_price_minor=0) for sku, count in (quantities or {"MUG": 1}).items()]
    return OrderCreated(order_id=order_id, customer_id="c-1", currency="USD", total_minor=0, lines=lines)
