import json
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, computed_field, create_model

from orderflow.contracts import breaks, contract_of
from shared.topology import SERVICES_VARIABLE
from tests.support import orderflow


def model(name="Payload", **fields):
    return create_model(name, **fields)


def tree(name, kind):
    return model(name, value=kind, children=(list[name], []))


class Totalled(BaseModel):
    a: int

    @computed_field
    def total(self) -> int:
        return self.a


CLOSED = ConfigDict(extra="forbid")
CAT, DOG = model("Cat", kind=Literal["cat"]), model("Dog", kind=Literal["dog"])
NEITHER, ONLY_EVENTS, BOTH = (False, False), (True, False), (True, True)

CHANGES = {
    "optional field": (model(a=int), model(a=int, b=(str | None, None)), NEITHER),
    "nested optional field": (model(a=list[model(b=int)]), model(a=list[model(b=int, c=(int, 0))]), NEITHER),
    "renamed class": (model(a=model("Old", b=Decimal)), model(a=model("New", b=Decimal)), NEITHER),
    "renamed recursive class": (tree("Old", int), tree("New", int), NEITHER),
    "description": (model(a=int), model(a=(int, Field(description="Its size", examples=[1]))), NEITHER),
    "order": (model(a=Literal["x", "y"], b=CAT | DOG), model(b=DOG | CAT, a=Literal["y", "x"]), NEITHER),
    "literal to enum": (model(a=Literal["x"]), model(a=StrEnum("Letter", ["x"])), NEITHER),
    "rename behind an alias": (model(a=int), model(b=(int, Field(alias="a"))), NEITHER),
    "new member": (model(a=Literal["x"]), model(a=Literal["x", "y"]), ONLY_EVENTS),
    "new member of a union": (model(a=CAT), model(a=(CAT | DOG, Field(discriminator="kind"))), ONLY_EVENTS),
    "may be null": (model(a=int), model(a=int | None), ONLY_EVENTS),
    "wider type": (model(a=tuple[int, UUID]), model(a=tuple[float, str]), ONLY_EVENTS),
    "wider bound": (model(a=(int, Field(le=5))), model(a=(int, Field(le=6))), ONLY_EVENTS),
    "same integers": (model(a=(int, Field(gt=0, le=9))), model(a=(int, Field(ge=1, lt=10))), NEITHER),
    "bound now included": (model(a=(float, Field(gt=0, lt=1))), model(a=(float, Field(ge=0, le=1))), ONLY_EVENTS),
    "zero now included": (model(a=(int, Field(gt=0))), model(a=(int, Field(ge=0))), ONLY_EVENTS),
    "bound now left out": (model(a=(int, Field(le=9))), model(a=(int, Field(lt=9))), BOTH),
    "fractions now left out": (model(a=(float, Field(gt=0))), model(a=(float, Field(ge=1))), BOTH),
    "new bound": (model(a=(int, Field(le=9))), model(a=(int, Field(ge=0, le=9))), BOTH),
    "field that a reader forbids": (model(__config__=CLOSED), model(__config__=CLOSED, a=(int, 0)), ONLY_EVENTS),
    "rename": (model(a=int), model(b=int), BOTH),
    "rename of an optional field": (model(title=(int, 0)), model(description=(int, 0)), BOTH),
    "rename on the wire alone": (model(a=int), model(b=(int, Field(validation_alias="a"))), BOTH),
    "required field": (model(a=int), model(a=int, b=int), BOTH),
    "no longer optional": (model(a=(int, 0)), model(a=int), BOTH),
    "other type": (model(a=dict[str, int]), model(a=dict[str, str]), BOTH),
    "other type, deep down": (tree("Old", int), tree("New", str), BOTH),
    "narrower type": (model(a=str), model(a=UUID), BOTH),
    "narrower bound": (model(a=(str, Field(max_length=6))), model(a=(str, Field(max_length=5))), BOTH),
    "lost member": (model(a=Literal["x", "y"]), model(a=Literal["x"]), BOTH),
    "mapping to model": (model(a=dict[str, Any]), model(a=model("Inner", b=(int, 0))), BOTH),
    "lost computed field": (Totalled, model(a=int), BOTH),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_breaks_only_what_could_no_longer_be_read(change):
    old, new, expected = CHANGES[change]
    assert tuple(bool(breaks(f"{kind} x", contract_of(old), contract_of(new))) for kind in ("event", "job")) == expected


SERVICES = """
from shared.events import Event
from shared.topology import Service, Topology

class Sent(Event):
    type = "mail.sent.v1"
    to: str

SERVICES = Topology(Service("mail", "mail", 8000, publishes=(Sent,)), Service("post", "post", 8001))
"""
MAIN = """
from sqlmodel import Field, SQLModel
from listed import SERVICES
from shared.app import create_app
from shared.inbox import Inbox
from shared.jobs import Job, Worker

class Letter(SQLModel, table=True):
    id: int = Field(primary_key=True)

class Send(Job):
    type = "send.v1"
    address: str

worker = Worker()
worker.on(Send)(print)
worker.every("0 3 * * *")(print)
app = create_app(SERVICES[__package__], [], Inbox(), worker=worker)
"""


def test_command_records_the_events_and_jobs_of_any_service_and_refuses_a_renamed_field(tmp_path):
    (tmp_path / "listed.py").write_text(SERVICES)
    for package in ("mail", "post"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "main.py").write_text(MAIN)
    main, record = tmp_path / "mail/main.py", tmp_path / "mail/contracts.json"

    def contracts(*options):
        env = {SERVICES_VARIABLE: "listed:SERVICES", "PYTHONPATH": str(tmp_path)}
        done = orderflow("contracts", *options, cwd=tmp_path, env=env)
        return done.returncode, done.stdout + done.stderr

    assert contracts("--record")[0] == 0
    assert list(json.loads(recorded := record.read_text())) == ["event mail.sent.v1", "job send.v1"]

    main.write_text(MAIN.replace("address: str", "address: str\n    urgent: bool = False"))
    code, said = contracts()
    assert (code, said.splitlines()[0]) == (0, "mail: the job send.v1 has changed compatibly")
    assert contracts("--strict")[0] == 1

    main.write_text(MAIN.replace("address:", "recipient:"))
    (tmp_path / "listed.py").write_text(SERVICES.replace("sent.v1", "posted.v1"))
    code, said = contracts("--record")
    assert code == 1
    for cause in ("address is unknown", "recipient is required", "mail.sent.v1 breaks:\n  it is gone"):
        assert cause in said
    assert record.read_text() == recorded

    record.write_text("<<<<<<< HEAD")
    code, said = contracts()
    assert (code, said.count("\n")) == (2, 1)
    assert "contracts.json cannot be read" in said
