"""Jobs under a rate, on three replicas: how closely they keep to it, and what one tenant's flood costs another."""

from bisect import bisect_left
from itertools import count

from orderflow.shop.bench.specimen import PACED_ENTRY, PER_SECOND, SPECIMEN
from orderflow.shop.bench.stand import Stand
from shared.testing.postgres import query
from shared.testing.waiting import until

PACED_JOBS = 60

_ADD = f"""
INSERT INTO worker_jobs (id, type, payload, run_at)
SELECT uuidv7(), '{PACED_ENTRY}', jsonb_build_object('number', n, 'tenant', %s::text), now()
FROM generate_series(%s::int, %s::int) AS n
"""
_NOW = "SELECT extract(epoch FROM now())::float8"
_WRITTEN = "SELECT extract(epoch FROM written_at)::float8 FROM entries WHERE number BETWEEN %s AND %s ORDER BY 1"


def limits(stand: Stand) -> None:
    stand.use_specimen()
    url = stand.new_database(SPECIMEN.name, SPECIMEN)
    stand.start(*[SPECIMEN.name] * 3, database_url=url, consumer_enabled=False)

    def run(tenant: str, first: int, last: int) -> list[float]:
        """The seconds from adding the jobs to each one's write."""
        [(added,)] = query(url, _NOW)
        query(url, _ADD, tenant, first, last)
        until("the jobs", lambda: len(query(url, _WRITTEN, first, last)) > last - first, 600)
        return [written - added for (written,) in query(url, _WRITTEN, first, last)]

    starts = run("paced", 1, PACED_JOBS)
    stand.row(f"{PACED_JOBS} jobs at {PER_SECOND} a second", "s").record(starts[-1])
    busiest = max(bisect_left(starts, start + 1) - index for index, start in enumerate(starts))
    stand.row("the most in any second", "jobs", check=("at most", PER_SECOND + 1)).record(busiest)

    flood, numbers = stand.many // 10, count(-1, -1)
    query(url, _ADD, "flood", PACED_JOBS + 1, PACED_JOBS + flood)

    def other_tenant() -> float:
        number = next(numbers)
        return run(f"other {number}", number, number)[0]

    stand.compare({stand.row(f"another tenant's job, behind {flood:,}", "s"): other_tenant})
