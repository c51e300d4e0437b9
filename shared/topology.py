"""What a service is, and who must receive whose events."""

import os
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from .events import Event

EXCHANGE = "events"
PROJECT_SERVICES = f"{__package__}.contracts.services:SERVICES"
SERVICES_VARIABLE = "ORDERFLOW_SERVICES"


def topic_of(event_type: str) -> str:
    """The first word of a type: `invoice` for `invoice.paid.v1`."""
    return event_type.partition(".")[0]


@dataclass(frozen=True)
class Service:
    """One deployable with one database, and one queue if it subscribes to anything."""

    name: str
    # The commands need these two. With no package it is an application that uses the library, or is written elsewhere.
    package: str = ""
    port: int = 0
    publishes: tuple[type[Event], ...] = ()
    # Whole topics, never single types: a subscriber that missed one type would wait on gaps.
    subscribes_to: tuple[str, ...] = ()
    # With "now", events from before it first bound its queue are never applied and never waited for.
    starts: Literal["beginning", "now"] = "beginning"
    # The folder of its migrations, if that is not `migrations/NAME`.
    migrations: Path | None = None
    # What the tokens of the local stack and of the tests have, besides the service's name and `ops`.
    extra_scopes: tuple[str, ...] = ()
    # Pairs of another program's exchange and a routing key, which are also bound to its queue.
    bindings: tuple[tuple[str, str], ...] = ()
    # Set by the Topology that lists it. This is how the machinery knows who must receive an event.
    topology: "Topology" = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.starts not in ("beginning", "now"):
            raise ValueError(f'the service {self.name} must start at the "beginning" or "now"')
        if any(isinstance(each, str) for each in (self.subscribes_to, *self.bindings)):
            raise ValueError('write subscribes_to=("a-topic",) and bindings=(("an-exchange", "a.key"),)')
        # Until it is listed with others, it is the only subscriber that its own events wait for.
        Topology(self)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def has_queue(self) -> bool:
        return bool(self.subscribes_to or self.bindings)

    @property
    def source(self) -> str:
        return f"/{self.name}"

    @property
    def queue(self) -> str:
        return f"{self.name}.events"

    @property
    def dead_letter_queue(self) -> str:
        return f"{self.queue}.dead"

    @property
    def local_scope(self) -> str:
        return " ".join([self.name, *self.extra_scopes, "ops"])

    @property
    def env_prefix(self) -> str:
        return f"{self.name.upper()}_"

    def receives(self, event_type: str) -> bool:
        return topic_of(event_type) in self.subscribes_to


class Topology:
    """The services of one system."""

    def __init__(self, *services: Service) -> None:
        self._by_name = {service.name: service for service in services}
        for service in services:
            object.__setattr__(service, "topology", self)

    def __iter__(self) -> Iterator[Service]:
        return iter(self._by_name.values())

    def __getitem__(self, name: str) -> Service:
        return self._by_name[name]

    @property
    def ours(self) -> list[Service]:
        """Those that this project runs. The others are written elsewhere, and the commands pass over them."""
        return [service for service in self if service.package]

    def subscribers(self, event_type: str) -> list[Service]:
        return [service for service in self if service.receives(event_type)]


def listed_services() -> Topology:
    """For the commands and the test tooling: the Topology that ORDERFLOW_SERVICES names, or else the project's."""
    name = os.getenv(SERVICES_VARIABLE)
    # The library comes with no list.
    if not name and not find_spec(f"{__package__}.contracts"):
        return Topology()
    found: Topology = pkgutil.resolve_name(name or PROJECT_SERVICES)
    return found
