"""Whether code with one JSON Schema can read what code with another has written."""

import json
import operator
from collections.abc import Iterator
from math import ceil, floor
from typing import Any

Schema = dict[str, Any]

# These say nothing of which values are allowed.
_REMARKS = {"title", "description", "examples", "default", "deprecated", "readOnly", "discriminator", "$defs"}
_NESTED = ("items", "additionalProperties", "propertyNames")
# A number's bounds: the sign that makes each a lower one, and whether it leaves out the bound itself.
_LIMITS = {"minimum": (1, False), "exclusiveMinimum": (1, True), "maximum": (-1, False), "exclusiveMaximum": (-1, True)}
# For each bound of a size, whether the reader's is at least as wide as the writer's.
_BOUNDS = {
    **dict.fromkeys(("minLength", "minItems", "minProperties"), operator.le),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), operator.ge),
}


def misreadings(writer: Schema, reader: Schema, *, may_ignore_fields: bool = False) -> list[str]:
    """What the reader might refuse or drop, such as `lines[].sku is required`. Class names and order do not count."""
    return list(dict.fromkeys(_Comparison(writer, reader, may_ignore_fields).of(writer, reader, "")))


def _alternatives(schema: Schema | bool, document: Schema) -> list[Schema]:
    """The members of a union, with references followed and remarks left out."""
    if isinstance(schema, bool):
        return [{}] if schema else []
    rest = {key: value for key, value in schema.items() if key not in _REMARKS and not key.startswith("x-")}
    if "const" in rest:
        rest["enum"] = [rest.pop("const")]
    if reference := rest.pop("$ref", None):
        members = [document["$defs"][reference.rpartition("/")[2]]]
    elif not (members := rest.pop("anyOf", None) or rest.pop("oneOf", None)):
        return [rest]
    return [each | rest for member in members for each in _alternatives(member, document)]


def _stays_within(written: Schema, key: str, limit: float) -> bool:
    """Whether every number that may be written keeps to this bound of the reader's."""
    sign, is_exclusive = _LIMITS[key]
    on_this_side = [name for name in written.keys() & _LIMITS if _LIMITS[name][0] == sign]
    bounds = [(sign * written[name], _LIMITS[name][1]) for name in on_this_side]
    if written.get("type") == "integer":
        bounds = [(floor(bound) + 1 if strict else ceil(bound), False) for bound, strict in bounds]
    return any(bound >= (sign * limit, is_exclusive) for bound in bounds)


class _Comparison:
    def __init__(self, writer: Schema, reader: Schema, may_ignore_fields: bool) -> None:
        self._writer, self._reader, self._may_ignore_fields = writer, reader, may_ignore_fields
        # The pairs that are being compared. A model may contain itself.
        self._open: set[tuple[int, int]] = set()

    def of(self, written: Schema | bool, read: Schema | bool, path: str) -> list[str]:
        if (pair := (id(written), id(read))) in self._open:
            return []
        self._open.add(pair)
        faults, choices = [], _alternatives(read, self._reader)
        for value in _alternatives(written, self._writer):
            kinds = (None, value.get("type"), "number" if value.get("type") == "integer" else None)
            tried = [list(self._of_one_type(value, each, path)) for each in choices if each.get("type") in kinds]
            refusal = f"{path or 'it'} does not take {value.get('type', 'any value')}"
            faults.extend(min(tried or [[refusal]], key=lambda found: len(found)))
        self._open.remove(pair)
        return faults

    def _of_one_type(self, written: Schema, read: Schema, path: str) -> Iterator[str]:
        for key, rule in read.items():
            if key in _LIMITS and _stays_within(written, key, rule):
                continue
            if key == "properties" and key in written:
                yield from self._of_fields(written, read, f"{path}." if path else "")
            elif key in ("type", "required") or (key == "additionalProperties" and rule is False):
                continue
            elif key in _NESTED:
                yield from self.of(written.get(key, True), rule, f"{path}[]")
            elif key == "prefixItems" and len(rule) == len(written.get(key, ())):
                for number, pair in enumerate(zip(written[key], rule, strict=True)):
                    yield from self.of(*pair, f"{path}[{number}]")
            elif key == "enum" and key in written:
                yield from (f"{path} does not take {json.dumps(each)}" for each in written[key] if each not in rule)
            elif not (key in written and _BOUNDS.get(key, operator.eq)(rule, written[key])):
                yield f"{path or 'it'} has {key} {json.dumps(list(rule) if key == 'properties' else rule)}"

    def _of_fields(self, written: Schema, read: Schema, prefix: str) -> Iterator[str]:
        for name, field in written["properties"].items():
            if name in read["properties"]:
                yield from self.of(field, read["properties"][name], prefix + name)
            elif not self._may_ignore_fields or read.get("additionalProperties") is False:
                yield f"{prefix}{name} is unknown"
        for name in read.get("required", ()):
            if name not in written.get("required", ()):
                yield f"{prefix}{name} is required"
