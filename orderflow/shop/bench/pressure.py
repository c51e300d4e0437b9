"""Handlers where more lanes or more processor time cannot help: one busy aggregate, and a backlog of slow calls."""

from functools import partial
from itertools import count, islice

from orderflow.shop.bench import workload
from orderflow.shop.bench.specimen import NOTED, NOTED_SLOWLY, SLOW_SECONDS, SPECIMEN
from orderflow.shop.bench.stand import Stand
from orderflow.shop.bench.watching import watch_rows
from shared.ids import new_id
from shared.testing.postgres import query
from shared.testing.waiting import until

# Of a slow handler, in one turn: what each replica is timed for, and what is added so that the backlog never ends.
SLOW_CALLS = 150
SLOW_BACKLOG = 1500

_ADD_TO_ONE_AGGREGATE = f"""
INSERT INTO outbox_messages (id, type, subject, sequence, payload)
SELECT uuidv7(), '{NOTED}', %s::text, n, jsonb_build_object('number', n) FROM generate_series(1, %s) AS n
"""
_RATES_WHILE_RELAYED = """
SELECT sent / seconds, (SELECT count(*) FROM entries WHERE written_at <= ended) / seconds FROM (
    SELECT count(*), max(published_at), extract(epoch FROM max(published_at) - min(published_at))::float8
    FROM outbox_messages WHERE subject = %s
) AS relayed (sent, ended, seconds)
"""


def busy_aggregate(stand: Stand) -> None:
    """Both rates are those from the relay's first event to its last."""
    stand.use_specimen()
    url, events = stand.new_database(SPECIMEN.name, SPECIMEN), stand.share(50)
    relayed = stand.row("its relay", "events/s")
    relay, replica = (stand.spawn(SPECIMEN.name, command, database_url=url) for command in ("relay", "serve"))

    def handle() -> float:
        subject = str(new_id())
        query(url, "TRUNCATE entries")
        query(url, _ADD_TO_ONE_AGGREGATE, subject, events)
        watch_rows(url, "entries", events, replica)
        [(sent, handled)] = query(url, _RATES_WHILE_RELAYED, subject)
        relayed.record(sent)
        return float(handled)

    relay.ready()
    replica.ready()
    stand.compare({stand.row("one aggregate's handler", "events/s", relayed): handle})


def slow_handlers(stand: Stand) -> None:
    """One replica has stored the whole backlog by the time that the others start."""
    stand.use_specimen()
    url, numbers = stand.new_database(SPECIMEN.name, SPECIMEN), count()
    stand.empty_queue(SPECIMEN)
    [first] = stand.start(SPECIMEN.name, database_url=url)

    def work_off(replicas: int) -> float:
        added = list(islice(numbers, SLOW_BACKLOG))
        events = [workload.envelope(NOTED_SLOWLY, str(new_id()), {"number": number}) for number in added]
        stand.servers.broker.publish(NOTED_SLOWLY, events)
        until("the backlog", lambda: query(url, "SELECT count(*) FROM inbox_messages")[0][0] > added[-1])
        others = stand.start(*[SPECIMEN.name] * (replicas - 1), database_url=url)
        query(url, "TRUNCATE entries")
        flow = watch_rows(url, "entries", SLOW_CALLS * replicas, first)
        for replica in others:
            replica.stop()
        return flow.per_second

    one = stand.row("one replica", "events/s")
    three = stand.row(f"handlers of {SLOW_SECONDS} s, three replicas", "events/s", one)
    stand.compare({one: partial(work_off, 1), three: partial(work_off, 3)})
