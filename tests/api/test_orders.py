import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.conftest import basket
from tests.support import problem


def test_one_key_at_the_same_moment_places_one_order(orders, new_customer):
    headers = new_customer() | {"Idempotency-Key": "k-1"}
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda _: orders.http.post("/orders", json=basket(), headers=headers), range(12)))
    assert {answer.status_code for answer in answers} == {201}
    [order_id] = {answer.json()["id"] for answer in answers}
    assert [answer.headers.get("idempotent-replayed") for answer in answers].count("true") == 11
    assert len(orders.get("/ops/outbox", subject=order_id)["items"]) == 1


def test_key_is_the_customers_own_and_is_bound_to_the_content(orders, new_customer):
    first, second = (new_customer() | {"Idempotency-Key": "k-1"} for _ in range(2))
    ids = {orders.http.post("/orders", json=basket(), headers=each).json()["id"] for each in (first, second)}
    assert len(ids) == 2
    refusal = problem(orders.http.post("/orders", json=basket(("MUG", 2)), headers=first), 422)
    assert refusal["type"] == "/problems/idempotency-key-reused"


def test_retry_as_people_really_send_it_is_the_same_order(orders, new_customer):
    customer = new_customer()
    first = orders.http.post("/orders", json=basket(("MUG-1", 1)), headers=customer | {"Idempotency-Key": "k"}).json()
    messy = {"lines": [{"unit_price_minor": 1250, "quantity": 1, "sku": " mug-1 "}], "currency": "usd"}
    body = b"\xef\xbb\xbf" + json.dumps(messy, indent=2).replace("\n", "\r\n").encode()
    headers = customer | {"Idempotency-Key": '"k"', "Content-Type": "application/json; charset=utf-8"}
    assert orders.http.post("/orders", content=body, headers=headers).json()["id"] == first["id"]
    assert orders.http.get(f"/orders/{first['id'].upper()}", headers=customer).json()["id"] == first["id"]


@pytest.mark.parametrize("name", ["顧客-ü-🙂", "'; DROP TABLE orders; --", "a\\'b %s %(rows)s 100% $$ $1 \\"])
def test_customers_name_stays_text(system, orders, new_customer, new_sku, name):
    customer = new_customer(name=name)
    order = orders.http.post("/orders", json=basket((new_sku(), 1)), headers=customer).json()
    assert [each["customer_id"] for each in orders.http.get("/orders", headers=customer).json()["items"]] == [name]
    assert orders.get("/ops/outbox", subject=order["id"])["items"][0]["payload"]["customer_id"] == name


def test_another_customers_order_does_not_exist(orders, new_customer):
    path = f"/orders/{orders.post('/orders', basket())['id']}"
    stranger = new_customer()
    problem(orders.http.get(path, headers=stranger), 404)
    problem(orders.http.post(f"{path}/cancel", headers=stranger), 404)
    assert orders.http.get("/orders", headers=stranger).json() == {"items": [], "next_cursor": None}


def test_only_a_back_end_may_name_a_customer(orders, new_customer):
    body, query = basket(customer_id="c-named"), {"customer_id": "c-named"}
    problem(orders.http.post("/orders", json=body), 403)
    problem(orders.http.get("/orders", params=query), 403)
    back_end = new_customer("orders:any")
    order = orders.http.post("/orders", json=body, headers=back_end).json()
    assert [each["id"] for each in orders.http.get("/orders", params=query, headers=back_end).json()["items"]] == [
        order["id"]
    ]
    assert orders.http.get(f"/orders/{order['id']}", headers=new_customer(name="c-named")).is_success


def test_pages_are_newest_first_and_a_new_order_shifts_nothing(orders, new_customer):
    customer = new_customer()

    def place():
        return orders.http.post("/orders", json=basket(), headers=customer).json()["id"]

    placed, seen, query = [place() for _ in range(5)], [], {"limit": 2}
    while query.get("cursor", "first"):
        page = orders.http.get("/orders", params=query, headers=customer).json()
        seen += [order["id"] for order in page["items"]]
        query["cursor"] = page["next_cursor"]
        place()
    assert seen == placed[::-1]
    assert not orders.http.get("/orders?status=shipped", headers=customer).json()["items"]
