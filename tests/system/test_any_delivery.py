"""Any order, batching and repetition of deliveries, against a small model of the orders and the stock."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from order_service import service
from shared.contracts import reservations
from shared.contracts.orders import OrderCancelRequested
from shared.ids import new_id
from shared.testing.harness import cloud_event
from tests.orders.placing import place_order
from tests.system.shop import order_created

seeded = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
EMPTY = "DELETE FROM inbox_messages; DELETE FROM inbox_positions; DELETE FROM outbox_messages;"
UNITS = {"MUG": 5, "TEE": 3}


def deliveries(data, events):
    """Every event at least once, shuffled and cut into batches."""
    queue = data.draw(st.permutations(events + data.draw(st.lists(st.sampled_from(events), max_size=6))))
    while queue:
        size = data.draw(st.integers(1, len(queue)))
        yield queue[:size]
        queue = queue[size:]


def test_warehouse_conserves_stock_and_answers_each_event_once(harness):
    warehouse = harness("warehouse")
    baskets = st.dictionaries(st.sampled_from(list(UNITS)), st.integers(1, 4), min_size=1)

    @seeded
    @given(st.lists(st.tuples(baskets, st.booleans()), min_size=1, max_size=4), st.data())
    def check(customers, data):
        warehouse.sql(EMPTY + "DELETE FROM reservations; DELETE FROM stock")
        warehouse.sql("INSERT INTO stock VALUES ('MUG', 5, 0), ('TEE', 3, 0)")
        orders = {str(new_id()): customer for customer in customers}
        events = [cloud_event(order_created(key, **basket), key, 1) for key, (basket, _) in orders.items()]
        events += [cloud_event(OrderCancelRequested(order_id=key), key, 2) for key in orders if orders[key][1]]
        for batch in deliveries(data, events):
            warehouse.deliver(*batch)

        # The replies show which order the warehouse chose among the aggregates. The model checks each decision.
        free, answers = dict(UNITS), {key: [] for key in orders}
        for reply in warehouse.outbox():
            basket, outcome = orders[reply.subject][0], reply.type.split(".")[1]
            if outcome != "released":
                assert (outcome == "confirmed") == all(free[sku] >= count for sku, count in basket.items())
            for sku, count in basket.items():
                free[sku] += {"confirmed": -count, "released": count, "rejected": 0}[outcome]
            answers[reply.subject].append(outcome)
        for key, (_, cancels) in orders.items():
            assert answers[key] in (["rejected"], ["confirmed", "released"] if cancels else ["confirmed"])
        assert dict(warehouse.sql("SELECT sku, on_hand - reserved FROM stock")) == free
        assert warehouse.inbox_states() == ["processed"] * len(events)

    check()


def test_order_follows_the_state_table(harness):
    orders = harness("orders")
    leads_to = {
        reservations.ReservationConfirmed: "reserved",
        reservations.ReservationRejected: "rejected",
        reservations.ReservationReleased: "cancelled",
        reservations.ReservationShipped: "shipped",
    }

    @seeded
    @given(st.booleans(), st.lists(st.sampled_from(list(leads_to)), min_size=1, max_size=4), st.data())
    def check(cancelled_first, history, data):
        order = orders.call(place_order)
        expected = "created"
        if cancelled_first:
            orders.call(lambda session: service.cancel_order(session, order.id, None))
            expected = "cancelling"
        for status in map(leads_to.get, history):
            if expected == "created" or (expected in ("reserved", "cancelling") and status != "reserved"):
                expected = status

        events = [cloud_event(kind(order_id=order.id, reason="x"), order.id, n) for n, kind in enumerate(history, 1)]
        for batch in deliveries(data, events):
            orders.deliver(*batch)
        assert orders.sql("SELECT status FROM orders WHERE id = %s", order.id) == [(expected,)]

    check()
