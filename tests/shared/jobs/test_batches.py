"""`worker.on_batch`."""

from shared import jobs
from shared.jobs import Worker
from tests.shared.jobs.test_jobs import HOUR, add
from tests.shared.lab.receiver import acts
from tests.shared.lab.receiver.handlers import Chore
from tests.shared.runner.test_fork_handlers import effects

NAMES = [f"{number:02}" for number in range(25)]


def batching(harness, then=None):
    worker, lists = Worker(), []

    @worker.on_batch(Chore, size=10, attempts=1)
    async def write_all(session, batch):
        lists.append([jobs.current(session, chore).id for chore in batch])
        for chore in batch:
            await acts.write(session, chore.name)
            assert chore.name != "bad"
            if then:
                await then(session, chore)

    return harness("receiver", worker=worker), lists


def test_each_list_is_one_transaction_of_at_most_its_size(harness):
    service, lists = batching(harness)
    add(service, *NAMES)
    service.advance()
    assert (sorted(map(len, lists)), effects(service)) == ([5, 10, 10], NAMES)
    assert sorted(id for each in lists for id in each) == sorted(
        id for (id,) in service.sql("SELECT id FROM worker_jobs")
    )
    assert service.sql("SELECT count(DISTINCT finished_at) FROM worker_jobs") == [(3,)]


def test_only_the_culprit_and_a_broken_payload_fail(harness):
    service, _ = batching(harness)
    add(service, *NAMES[:3], "bad", "broken", *NAMES[3:])
    service.sql("UPDATE worker_jobs SET payload = '{}' WHERE payload ->> 'name' = 'broken'")
    service.advance()
    assert (effects(service), service.job_states()) == (NAMES, ["done"] * 3 + ["failed"] * 2 + ["done"] * 22)


def test_member_that_is_cancelled_during_the_call_has_no_effect_and_the_others_have_one(harness):
    async def cancel_from_outside(_, chore):
        async with service.database.session() as other, other.begin():
            await jobs.cancel(other, "k")

    service, lists = batching(harness, cancel_from_outside)
    add(service, "cancelled", key="k")
    add(service, *NAMES[:4])
    service.advance()
    assert (effects(service), list(map(len, lists))) == (NAMES[:4], [5, 4])


def test_each_member_can_add_its_own_key_again(harness):
    async def add_successor(session, chore):
        jobs.add(session, chore, key=chore.name, after=HOUR)

    service, _ = batching(harness, add_successor)
    for name in "ab":
        add(service, name, key=name)
    service.advance()
    assert service.job_states() == ["done", "done", "scheduled", "scheduled"]
