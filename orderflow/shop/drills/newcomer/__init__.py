"""A third service for the joining drills. It notes each event of the order service, and has no defence of its own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from shared.topology import Service, Topology

NAME = "newcomer"
Start = Literal["now", "beginning"]


def beside(others: Iterable[Service], starts: Start) -> Topology:
    tables = Path(__file__).parent / "migrations"
    return Topology(*others, Service(NAME, __name__, 8002, subscribes_to=("order",), starts=starts, migrations=tables))
