from orderflow.drills.scene import WAREHOUSE
from shared.ids import new_id
from shared.testing.harness import cloud_event
from shared.testing.waiting import until
from tests.support import insert_event, order_created, problem


def rows(replica, box, count, **query):
    def listed():
        items = replica.get(f"/ops/{box}", **query)["items"]
        return len(items) == count and items

    return until(f"{count} rows of {query} in the {box}", listed)


def test_discarded_outbox_message_needs_its_gap_skipped(scene):
    orders, warehouse = scene.start("orders", "warehouse")
    subject = str(new_id())
    stuck = insert_event(scene, subject, 1, {"note": "x" * 2**20})
    follower = insert_event(scene, subject, 2)
    [failed] = rows(orders, "outbox", 1, state="failed", subject=f" {subject.upper()} ")
    assert (failed["id"], failed["payload"]) == (stuck, None)
    assert orders.get("/ops/status")["outbox"].items() >= {"pending": 1, "failed": 1}.items()

    assert problem(orders.http.post(f"/ops/outbox/{follower}/discard"), 409)["type"] == "/problems/not-first"
    assert orders.post(f"/ops/outbox/{stuck}/discard").items() >= {"state": "discarded", "discarded_by": "demo"}.items()
    problem(orders.http.post(f"/ops/outbox/{stuck}/retry"), 409)
    [waiting] = rows(warehouse, "inbox", 1, state="waiting")
    problem(warehouse.http.post(f"/ops/inbox/{waiting['id']}/discard"), 409)

    assert warehouse.post("/ops/inbox/skip-gaps", {"source": "/orders", "subject": "other"}) == {"count": 0}
    assert warehouse.post("/ops/inbox/skip-gaps", {"source": "/orders", "subject": subject.upper()}) == {"count": 1}
    rows(warehouse, "inbox", 1, state="ignored")
    scene.servers.broker.publish("order.created.v1", [cloud_event(order_created(subject), subject, 1)])
    rows(warehouse, "inbox", 1, state="discarded")
    assert not scene.count("warehouse", "reservations")


def test_published_message_is_sent_again_and_a_processed_one_is_left_alone(scene):
    scene.stock(MUG=10)
    orders, warehouse = scene.start("orders", "warehouse")
    scene.place(orders)
    [sent], [applied] = rows(orders, "outbox", 1, state="published"), rows(warehouse, "inbox", 1, state="processed")
    assert (applied["event_id"], applied["source"], applied["payload"]) == (sent["id"], "/orders", sent["payload"])
    assert orders.http.post(f"/ops/outbox/{sent['id']}/retry").status_code == 202
    scene.await_duplicates()
    for action in ("retry", "discard"):
        problem(warehouse.http.post(f"/ops/inbox/{applied['id']}/{action}"), 409)
        for box in ("inbox", "outbox"):
            problem(warehouse.http.post(f"/ops/{box}/{new_id()}/{action}"), 404)
    scene.settle()


def test_discarding_a_failed_inbox_message_lets_its_followers_go(scene):
    [warehouse] = scene.start("warehouse")
    scene.await_consumers("warehouse")
    order_id = new_id()
    broken, good = (
        cloud_event(order_created(order_id), order_id, n, **more) for n, more in ((1, {"data": 0}), (2, {}))
    )
    scene.servers.broker.publish("order.created.v1", [broken, good])
    [failed], [waiting] = (rows(warehouse, "inbox", 1, state=state) for state in ("failed", "waiting"))
    assert warehouse.post("/ops/inbox/retry", {"type": "order.other.v1"}) == {"count": 0}
    assert warehouse.post("/ops/inbox/retry", {"since": "2999-01-01T00:00:00Z"}) == {"count": 0}
    problem(warehouse.http.post(f"/ops/inbox/{waiting['id']}/discard"), 409)
    assert warehouse.post(f"/ops/inbox/{failed['id']}/discard")["discarded_by"] == "demo"
    assert rows(warehouse, "inbox", 1, state="processed")[0]["id"] == waiting["id"]


def test_dead_letters_outlast_being_looked_at_and_can_be_sent_back(scene):
    [warehouse] = scene.start("warehouse")
    scene.await_consumers("warehouse")
    broker = scene.servers.broker
    broker.publish("order.created.v1", [b"not json"])
    # More looks than the broker's default delivery limit.
    for _ in range(25):
        assert rows(warehouse, "dead-letters", 1)[0]["body"] == "not json"

    scene.stock(MUG=1)
    good = cloud_event(order_created(order_id := new_id()), order_id)
    broker.call(lambda link: link.channel.basic_publish(good, routing_key=WAREHOUSE.dead_letter_queue))
    until("both to be there", lambda: warehouse.get("/ops/status")["broker"]["dead"] == 2)
    assert warehouse.post("/ops/dead-letters/requeue") == {"count": 2}
    scene.await_rows("warehouse", "reservations")
    assert rows(warehouse, "dead-letters", 1)[0]["body"] == "not json"
