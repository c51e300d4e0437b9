"""The warehouse's decisions, on values in memory. No input or output happens here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from uuid import UUID

from warehouse_service.models import ReservationStatus

MAX_ON_HAND = 10**12


@dataclass(slots=True)
class Level:
    sku: str
    on_hand: int
    reserved: int

    @property
    def available(self) -> int:
        return self.on_hand - self.reserved


@dataclass(slots=True)
class Hold:
    """A reservation while a transaction works on it."""

    order_id: UUID
    status: ReservationStatus
    quantities: dict[str, int]
    reason: str | None = None
    event_count: int = 0

    @property
    def subject(self) -> str:
        return str(self.order_id)

    @property
    def lines(self) -> list[dict[str, object]]:
        return [{"sku": sku, "quantity": quantity} for sku, quantity in self.quantities.items()]


def sum_by_sku(amounts: Iterable[tuple[str, int]]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for sku, amount in amounts:
        totals[sku] = totals.get(sku, 0) + amount
    return totals


def shortage(quantities: Mapping[str, int], levels: Mapping[str, Level]) -> str | None:
    """Why the order cannot be reserved whole, or None if it can."""
    faults = [
        f"{sku} is unknown" if sku not in levels else f"{sku} is short ({levels[sku].available} of {quantity})"
        for sku, quantity in quantities.items()
        if sku not in levels or levels[sku].available < quantity
    ]
    return "; ".join(faults) or None


def reserve(order_id: UUID, quantities: dict[str, int], levels: Mapping[str, Level]) -> Hold:
    if reason := shortage(quantities, levels):
        return Hold(order_id, "rejected", quantities, reason)
    for sku, quantity in quantities.items():
        levels[sku].reserved += quantity
    return Hold(order_id, "reserved", quantities)


def release(hold: Hold, levels: Mapping[str, Level]) -> None:
    hold.status = "released"
    for sku, quantity in hold.quantities.items():
        levels[sku].reserved -= quantity


def ship(hold: Hold, levels: Mapping[str, Level]) -> None:
    hold.status = "shipped"
    for sku, quantity in hold.quantities.items():
        levels[sku].reserved -= quantity
        levels[sku].on_hand -= quantity
