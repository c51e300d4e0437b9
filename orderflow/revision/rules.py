"""The steps for constraints and indexes. On a table in use, none holds a lock while it reads the rows."""

import re

from orderflow.revision import cautions
from orderflow.revision.draft import Draft
from orderflow.revision.shapes import Rule


class RuleChanges:
    """Rules are matched by what they mean. A name counts only if it is `given`, as PostgreSQL makes up the rest."""

    def __init__(self, draft: Draft, present: list[Rule], wanted: list[Rule], given: set[str]) -> None:
        self._draft, self._quote = draft, draft.quote
        self._added: list[Rule] = []
        self._obsolete = list(present)
        kept = set()
        for rule in wanted:
            alike = [old for old in self._obsolete if old.meaning == rule.meaning]
            if not (old := min(alike, key=lambda old: old.name != rule.name, default=None)):
                self._added.append(rule)
                continue
            self._obsolete.remove(old)
            kept.add((rule.table, rule.name if rule.name in given else old.name))
            if rule.name in given and old.name != rule.name:
                self._rename(old, rule.name)
        for number, rule in enumerate(self._added):
            while (rule.table, rule.name) in kept:
                rule = self._added[number] = rule._replace(name=_other_name(rule.name))

    def drop_obsolete(self, *, with_index: bool) -> None:
        for rule in self._obsolete:
            if bool(rule.index_body) == with_index and not any(_is_replaced(rule, new) for new in self._added):
                self._drop(rule)

    def add_new(self) -> None:
        # A foreign key comes after the unique index that it points to.
        for rule in sorted(self._added, key=lambda rule: not rule.index_body):
            self._add(rule, next((old for old in self._obsolete if _is_replaced(old, rule)), None))

    def require(self, table: str, name: str) -> None:
        """With a valid check that says the same, PostgreSQL need not search the table while it is locked."""
        check = Rule(table, _other_name(f"{name}_is_filled"), "CHECK", f"CHECK ({self._quote(name)} IS NOT NULL)", None)
        self._add_and_validate(check, [])
        self._draft.alter(table, f"ALTER {self._quote(name)} SET NOT NULL", alone=True)
        self._drop(check)

    def _rename(self, rule: Rule, name: str, *, alone: bool = False) -> None:
        old, new = self._quote(rule.name), self._quote(name)
        if rule.is_index:
            self._draft.add(f"ALTER INDEX {old} RENAME TO {new}", alone=alone)
        else:
            self._draft.alter(rule.table, f"RENAME CONSTRAINT {old} TO {new}", alone=alone)

    def _add(self, rule: Rule, old: Rule | None) -> None:
        """The rule that it replaces holds until this one does."""
        name = self._quote(rule.name)
        if rule.table not in self._draft.old_tables:
            if rule.is_index:
                self._draft.add(f"CREATE {rule.kind} {name} {rule.definition}")
            elif rule.kind != "PRIMARY KEY":
                self._draft.alter(rule.table, f"ADD CONSTRAINT {name} {rule.definition}")
            return
        if rule.kind != "INDEX":
            self._draft.cautions.append(cautions.new_constraint(rule.name))
        drop = [f"DROP CONSTRAINT {self._quote(old.name)}"] if old and not old.is_index else []
        if rule.kind in ("CHECK", "FOREIGN KEY"):
            self._add_and_validate(rule, drop)
        elif rule.kind == "EXCLUDE":
            self._draft.alter(rule.table, *drop, f"ADD CONSTRAINT {name} {rule.definition}", alone=True)
            self._draft.cautions.append(cautions.locked(rule.table))
        else:
            self._build_index(rule, old, drop)

    def _add_and_validate(self, rule: Rule, drop: list[str]) -> None:
        name = self._quote(rule.name)
        self._draft.alter(rule.table, *drop, f"ADD CONSTRAINT {name} {rule.definition} NOT VALID", alone=True)
        self._draft.alter(rule.table, f"VALIDATE CONSTRAINT {name}", alone=True)

    def _build_index(self, rule: Rule, old: Rule | None, drop: list[str]) -> None:
        built = rule._replace(name=_other_name(rule.name)) if old else rule
        kind = rule.kind if rule.is_index else "UNIQUE INDEX"
        self._draft.add(f"CREATE {kind} CONCURRENTLY {self._quote(built.name)} {rule.index_body}", alone=True)
        if old and (old.is_index or rule.is_index):
            self._drop(old)
            drop = []
        if not rule.is_index:
            deferral = "".join(re.findall(r" DEFERRABLE.*", rule.definition))
            constraint = f"{self._quote(rule.name)} {rule.kind} USING INDEX {self._quote(built.name)}{deferral}"
            self._draft.alter(rule.table, *drop, f"ADD CONSTRAINT {constraint}", alone=True)
        elif old:
            self._rename(built, rule.name, alone=True)

    def _drop(self, rule: Rule) -> None:
        if rule.is_index:
            self._draft.add(f"DROP INDEX CONCURRENTLY {self._quote(rule.name)}", alone=True)
        else:
            self._draft.alter(rule.table, f"DROP CONSTRAINT {self._quote(rule.name)}", alone=True)


def _is_replaced(old: Rule, new: Rule) -> bool:
    is_successor = old.table == new.table and (old.name == new.name or old.kind == new.kind == "PRIMARY KEY")
    # A foreign key is dropped early, as the table that it points to may be dropped too.
    return is_successor and old.kind != "FOREIGN KEY"


def _other_name(name: str) -> str:
    """Within the 63 bytes that PostgreSQL keeps."""
    return f"new_{name}".encode()[:63].decode(errors="ignore")
