"""`orderflow contracts`: each service's events and jobs against the schemas in its `contracts.json`."""

import json
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from orderflow.console import SERVICES, fail, out
from orderflow.contracts.compatibility import Schema, misreadings
from shared.telemetry.errors import describe
from shared.topology import Service

# The schema by which a payload is "read", and that of what is "written" if an alias or a serializer makes it differ.
Contract = dict[str, Schema]
# By names such as "job give_up.v1".
Record = dict[str, Contract]

FILE = "contracts.json"
_ADVICE = f"""
Stored payloads and running replicas still have the recorded shape. Keep that class as it was, and add one with the next
version: see docs/versioning.md. If a type was never released, or none of it is left anywhere, delete it from {FILE}."""


class Unreadable(Exception):
    pass


def run(*, record: bool, strict: bool) -> int:
    """Returns the exit code. Nothing is recorded unless every change is compatible."""
    updates: dict[Path, Record] = {}
    count, is_broken = 0, False
    for service in SERVICES.ours:
        path, current = _load(service)
        recorded = _read(path)
        count += len(current)
        for name in sorted(recorded.keys() | current.keys()):
            old, new = recorded.get(name), current.get(name)
            if old and (faults := breaks(name, old, new)):
                is_broken = True
                out.print(f"{service.name}: the {name} breaks:", *(f"  {fault}" for fault in faults), sep="\n")
            elif new and (not old or _misreadings(new, old)):
                updates.setdefault(path, dict(recorded))[name] = new
                out.print(f"{service.name}: the {name} {'has changed compatibly' if old else 'is new'}")
    if is_broken:
        out.print(_ADVICE)
        return 1
    if updates and not record:
        out.print("Run `orderflow contracts --record` and commit the result, so that these are guarded too.")
        return int(strict)
    for path, contracts in updates.items():
        _write(path, contracts)
    out.print(f"Every event and job is as recorded: {count} in all.")
    return 0


def contract_of(payload: type[BaseModel]) -> Contract:
    read, written = payload.model_json_schema(), payload.model_json_schema(mode="serialization")
    return {"read": read} if read == written else {"read": read, "written": written}


def breaks(name: str, old: Contract, new: Contract | None) -> list[str]:
    """A job may come to allow more, as an old replica leaves what it cannot read to a new one. An event may not."""
    if new is None:
        return ["it is gone, and some may still be stored"]
    faults = [f"for the new code, {each}" for each in _misreadings(old, new)]
    if name.startswith("event "):
        faults += [f"for an old reader, {each}" for each in _misreadings(new, old, may_ignore_fields=True)]
    return faults


def _misreadings(writer: Contract, reader: Contract, *, may_ignore_fields: bool = False) -> list[str]:
    pairs = [(writer.get(side, writer["read"]), reader.get(side, reader["read"])) for side in ("read", "written")]
    faults = (fault for left, right in pairs for fault in misreadings(left, right, may_ignore_fields=may_ignore_fields))
    return list(dict.fromkeys(faults))


def _load(service: Service) -> tuple[Path, Record]:
    """In a process of its own, because all imported tables share one registry and two may have the same name."""
    # What every service needs is imported once, before the fork.
    import_module("shared.app")
    with ProcessPoolExecutor(1) as process:
        try:
            return process.submit(_current, service.name).result()
        except Unreadable as error:
            fail(f"the contracts of {service.name} cannot be read. {error}", code=2)


def _current(name: str) -> tuple[Path, Record]:
    service = SERVICES[name]
    try:
        main = import_module(f"{service.package}.main")
        worker = main.app.state.wiring.worker
        jobs = [each.contract for each in worker.types.values() if each.contract] if worker else []
        payloads: dict[str, Any] = {f"event {each.type}": each for each in service.publishes}
        payloads |= {f"job {each.type}": each for each in jobs}
        return Path(str(main.__file__)).with_name(FILE), {key: contract_of(each) for key, each in payloads.items()}
    except Exception as error:
        raise Unreadable(describe(error)) from None


def _read(path: Path) -> Record:
    try:
        record = TypeAdapter(Record).validate_json(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    except (ValidationError, UnicodeDecodeError, OSError) as error:
        fail(f"{path} cannot be read. {describe(error)}", code=2)
    if damaged := [name for name, contract in record.items() if "read" not in contract]:
        fail(f"{path} has no schema for the {damaged[0]}. Restore it, or delete its whole entry.", code=2)
    return record


def _write(path: Path, record: Record) -> None:
    """One line for each type, so that one is easily deleted."""
    lines = (f"{json.dumps(name)}: {json.dumps(record[name])}" for name in sorted(record))
    try:
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    except OSError as error:
        fail(f"{path} was not written. {describe(error)}", code=2)
    out.print(f"Wrote {path}")
