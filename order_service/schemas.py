from datetime import datetime
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, field_validator

from order_service.models import OrderStatus
from shared.contracts.orders import MAX_TOTAL_MINOR, Currency, Line
from shared.values import Name
from shared.web.routing import RequestBody


class NewLine(RequestBody, Line):
    pass


def total_of(lines: list[NewLine]) -> int:
    return sum(line.quantity * line.unit_price_minor for line in lines)


class NewOrder(RequestBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"currency": "USD", "lines": [{"sku": "MUG-1", "quantity": 2, "unit_price_minor": 1250}]}]
        }
    )

    currency: Currency
    lines: list[NewLine] = Field(min_length=1, max_length=500)
    customer_id: Name | None = Field(default=None, description="Needs the scope `orders:any`")

    @field_validator("lines")
    @classmethod
    def _check_total(cls, lines: list[NewLine]) -> list[NewLine]:
        if total_of(lines) > MAX_TOTAL_MINOR:
            raise ValueError(f"the total must be at most {MAX_TOTAL_MINOR} minor units")
        return lines


class OrderView(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: UUID
    customer_id: str = Field(examples=["c-1"])
    status: OrderStatus
    reason: str | None = Field(description="Why the warehouse rejected it")
    currency: str = Field(examples=["USD"])
    total_minor: int = Field(examples=[2500])
    lines: list[Line]
    created_at: datetime
    updated_at: datetime
