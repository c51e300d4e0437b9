"""Two replicas, their database and their queue, with a record of what they have been given to do."""

import json
from dataclasses import dataclass

from shared import jobs, outbox
from shared.settings import Settings
from tests.shared.lab import Counter
from tests.shared.machine import work
from tests.shared.machine.replica import Replica
from tests.shared.machine.steps import Steps

_TABLES = "effects outbox_messages outbox_positions inbox_messages inbox_positions worker_jobs worker_limits work_types"

# Leases and back-offs end. What is scheduled for much later stays.
_TIME_PASSES = """
WITH outbox AS (UPDATE outbox_messages SET available_at = now() WHERE state = 'pending'),
inbox AS (UPDATE inbox_messages SET next_attempt_at = now() WHERE next_attempt_at < now() + '5 minutes')
UPDATE worker_jobs SET leased_until = leased_until - interval '1 minute',
    run_at = CASE WHEN run_at < now() + '5 minutes' THEN least(run_at, now()) ELSE run_at END
WHERE finished_at IS NULL
"""
_ROWS = """
SELECT 'outbox', payload ->> 'name', id, state, discarded_by, lease_token::text, 0 FROM outbox_messages UNION ALL
SELECT 'inbox', body::json #>> '{data,name}', id, state, discarded_by, lease_token::text, 0 FROM inbox_messages
UNION ALL SELECT 'jobs', payload ->> 'name', id, state, discarded_by, lease_token::text, 0 FROM worker_jobs UNION ALL
SELECT 'effects', name, NULL, NULL, NULL, NULL, turn FROM effects ORDER BY 7, 2
"""


@dataclass
class Row:
    id: object
    state: str
    discarded_by: str | None
    token: str | None


class World:
    """An event is named for its aggregate and sequence, as "a/2". A job's effects are named likewise, by their part."""

    def __init__(self, url, database):
        self.url, self.database = url, database
        self.settings = Settings(
            _env_file=None,
            database_url=url,
            broker_url="amqp://unused.invalid",
            handler_seconds=work.NEVER_LATE_SECONDS,
            handler_attempts=work.ATTEMPTS,
        )
        self.steps, self.replicas, self.queue = Steps(), [], []
        self.aggregates = {name: Counter(name) for name in "ab"}
        self.events, self.jobs, self.paused = [], {}, set()
        self.started_while_paused = []
        # What an operator has given up, and may or may not take effect.
        self.waived = set()
        # An event that was ignored takes effect when it is retried, and so after later ones.
        self.once_ignored = set()
        # How many effects each event or job had when it was discarded or cancelled.
        self.effects_at_end = {}

    async def open(self):
        for table in _TABLES.split():
            await self.database.query(f"DELETE FROM {table}")
        self.replicas = [await Replica(self, is_upgraded=False).start() for _ in range(2)]

    async def close(self):
        for replica in self.replicas:
            await replica.die()

    async def add_event(self, subject, kind):
        aggregate = self.aggregates[subject]
        self.events.append(name := f"{subject}/{aggregate.event_count + 1}")
        async with self.database.session() as session, session.begin():
            outbox.add(session, aggregate, kind(name=name))

    async def add_job(self, kind, after=None):
        job = kind(name=f"job{len(self.jobs)}")
        self.jobs[job.name] = job
        async with self.database.session() as session, session.begin():
            jobs.add(session, job, key=job.name, after=after)

    async def restart(self, number, *, upgrade):
        old = self.replicas[number]
        await old.die()
        self.replicas[number] = await Replica(self, is_upgraded=upgrade or old.is_upgraded).start()
        await self.spread_news()

    async def spread_news(self):
        for replica in self.replicas:
            await replica.read_types()

    async def let_time_pass(self):
        await self.database.query(_TIME_PASSES)

    def note_start(self, event_or_job):
        if event_or_job.type in self.paused:
            self.started_while_paused.append(event_or_job.name)

    async def look(self):
        """Waits until all is at rest, and reads the tables into `rows` and `effects`."""
        await self.steps.come_to_rest(self.replicas)
        self.rows, self.effects = {"outbox": {}, "inbox": {}, "jobs": {}}, []
        for table, name, *row, _ in await self.database.query(_ROWS):
            if table == "effects":
                self.effects.append(name)
            else:
                self.rows[table][name] = Row(*row)
        self.once_ignored |= self.named("inbox", "ignored")

    def named(self, table, *states):
        return {name for name, row in self.rows[table].items() if row.state in states}

    def count_effects(self, name):
        return sum(name in (each, each.partition("/")[0]) for each in self.effects)

    def at_the_broker(self):
        messages = self.queue + [message for replica in self.replicas for message in replica.unacknowledged()]
        return {json.loads(message.body)["data"]["name"] for message in messages}
