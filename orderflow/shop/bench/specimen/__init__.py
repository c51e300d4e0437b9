"""A service with default settings, which runs the handler and the job of `bodies`, alone and in lists."""

from pathlib import Path

from shared.topology import Service, Topology

CREDITED, CREDITED_IN_LIST, WRITE_ENTRY = "account.credited.v1", "account.credited_in_list.v1", "write_entry.v1"
WRITE_IN_LOOP, WRITE_LIST = "write_in_loop.v1", "write_list.v1"
NOTED, NOTED_SLOWLY, SLOW_SECONDS = "account.noted.v1", "account.noted_slowly.v1", 0.2
PACED_ENTRY, PER_SECOND = "paced_entry.v1", 5

SPECIMEN = Service("specimen", __name__, 8200, (), ("account",), migrations=Path(__file__).parent / "migrations")
SERVICES = Topology(SPECIMEN)
