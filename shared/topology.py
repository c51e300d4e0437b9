"""What a service is, and who must receive whose events."""

from collections.abc import Iterator
from dataclasses import dataclass

from shared.events import Event

EXCHANGE = "events"


def topic_of(event_type: str) -> str:
    """The first word of a type: `invoice` for `invoice.paid.v1`."""
    return event_type.partition(".")[0]


@dataclass(frozen=True)
class Service:
    name: str
    package: str
    port: int
    publishes: tuple[type[Event], ...] = ()
    # Whole topics, never single types: a subscriber that missed one type would wait on gaps.
    subscribes_to: tuple[str, ...] = ()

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
    def env_prefix(self) -> str:
        return f"{self.name.upper()}_"

    def receives(self, event_type: str) -> bool:
        return topic_of(event_type) in self.subscribes_to


class Topology:
    def __init__(self, *services: Service) -> None:
        self._by_name = {service.name: service for service in services}

    def __iter__(self) -> Iterator[Service]:
        return iter(self._by_name.values())

    def __getitem__(self, name: str) -> Service:
        return self._by_name[name]

    def subscribers(self, event_type: str) -> list[Service]:
        return [service for service in self if service.receives(event_type)]
