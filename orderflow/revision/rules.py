"""The steps for constraints and indexes. On a table in use, none holds a lock while it reads the rows."""

import re
from zlib import crc32

from orderflow.revision import cautions
from orderflow.revision.draft import Draft
from orderflow.revision.shapes import Rule

# RENAME has no IF EXISTS. In a second run the old name is gone, or the new one is taken.
_UNLESS_RENAMED = (
    "DO $$ BEGIN {}; EXCEPTION WHEN undefined_object OR undefined_table OR duplicate_object OR duplicate_table"
    " THEN NULL; END $$"
)
_TARGET = re.compile(r" REFERENCES .*?\)")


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
                draft.add(_UNLESS_RENAMED.format(self._renaming(old, rule.name)), rule.table)
        self._added = [_under_another_name(rule) if (rule.table, rule.name) in kept else rule for rule in self._added]

    def drop_obsolete(self, *, with_index: bool) -> None:
        for rule in self._obsolete:
            # The name of an index is not its table's own, so one whose name is needed cannot stay.
            can_stay = bool(rule.index_body) and all(new.name != rule.name for new in self._added)
            if can_stay == with_index and not any(_is_replaced(rule, new) for new in self._added):
                self._drop(rule)

    def add_new(self) -> None:
        replaced = {new: old for new in self._added for old in self._obsolete if _is_replaced(old, new)}
        # A second run builds these anew, after the first may have pointed a foreign key at one.
        old_tables = self._draft.old_tables
        keys = [new for new in self._added if new.kind == "UNIQUE" or (new.index_body and new.table in old_tables)]
        for rule in (each for each in self._added if each not in replaced):
            if any(f" REFERENCES {key.table}(" in rule.definition.replace('"', "") for key in keys):
                self._drop(rule)
        # A foreign key comes after the unique index that it points to.
        for rule in sorted(self._added, key=lambda rule: not rule.index_body):
            if rule.table in old_tables:
                self._add_under_traffic(rule, replaced.get(rule))
            else:
                self._add_to_new_table(rule)

    def require(self, table: str, name: str) -> None:
        """With a valid check that says the same, PostgreSQL need not search the table while it is locked."""
        check = Rule(table, f"{name}_is_filled", "CHECK", f"CHECK ({self._quote(name)} IS NOT NULL)", None)
        self._add_and_validate(check := _under_another_name(check))
        self._draft.alter(table, f"ALTER {self._quote(name)} SET NOT NULL", alone=True)
        self._drop(check)

    def _renaming(self, rule: Rule, name: str) -> str:
        table, old, new = map(self._quote, (rule.table, rule.name, name))
        if rule.is_index:
            return f"ALTER INDEX {old} RENAME TO {new}"
        return f"ALTER TABLE {table} RENAME CONSTRAINT {old} TO {new}"

    def _add_to_new_table(self, rule: Rule) -> None:
        name = self._quote(rule.name)
        if rule.is_index:
            self._draft.add(f"CREATE {rule.kind} IF NOT EXISTS {name} {rule.definition}")
        elif rule.kind != "PRIMARY KEY":
            self._draft.alter(rule.table, self._dropping(rule), f"ADD CONSTRAINT {name} {rule.definition}")

    def _add_under_traffic(self, rule: Rule, old: Rule | None) -> None:
        """The rule that it replaces holds until this one does, so this one is built under another name."""
        is_key = rule.kind in ("UNIQUE", "PRIMARY KEY")
        built = _under_another_name(rule) if old or is_key else rule
        name = self._quote(built.name)
        if rule.kind != "INDEX":
            self._draft.cautions.append(cautions.NEW_CONSTRAINT.format(name=rule.name))
        if rule.kind in ("CHECK", "FOREIGN KEY"):
            self._add_and_validate(built)
        elif rule.kind == "EXCLUDE":
            self._draft.alter(rule.table, self._dropping(built), f"ADD CONSTRAINT {name} {rule.definition}", alone=True)
            self._draft.cautions.append(cautions.LOCKED.format(table=rule.table))
        else:
            kind = rule.kind if rule.is_index else "UNIQUE INDEX"
            self._draft.add(f"CREATE {kind} CONCURRENTLY IF NOT EXISTS {name} {rule.index_body}", alone=True)
        if old and old.is_index != rule.is_index:
            # In a second run the name is the new rule's. DROP INDEX would refuse a constraint's index.
            self._drop(old if rule.is_index else rule)
            self._drop(rule if rule.is_index else old)
        elif old and not is_key:
            self._drop(old)
        if is_key:
            deferral = "".join(re.findall(r" DEFERRABLE.*", rule.definition))
            constraint = f"ADD CONSTRAINT {self._quote(rule.name)} {rule.kind} USING INDEX {name}{deferral}"
            drops = sorted({self._dropping(rule), self._dropping(old or rule)})
            self._draft.alter(rule.table, *drops, constraint, alone=True)
        elif old:
            self._draft.add(self._renaming(built, rule.name), alone=True)

    def _add_and_validate(self, rule: Rule) -> None:
        name, drop = self._quote(rule.name), self._dropping(rule)
        self._draft.alter(rule.table, drop, f"ADD CONSTRAINT {name} {rule.definition} NOT VALID", alone=True)
        self._draft.alter(rule.table, f"VALIDATE CONSTRAINT {name}", alone=True)
        # Even as NOT VALID it would refuse every update of a row that breaks it.
        self._draft.on_failure(f"ALTER TABLE {self._quote(rule.table)} {drop}")

    def _drop(self, rule: Rule) -> None:
        if rule.is_index:
            self._draft.add(f"DROP INDEX CONCURRENTLY IF EXISTS {self._quote(rule.name)}", alone=True)
        else:
            self._draft.alter(rule.table, self._dropping(rule), alone=True)

    def _dropping(self, constraint: Rule) -> str:
        return f"DROP CONSTRAINT IF EXISTS {self._quote(constraint.name)}"


def _is_replaced(old: Rule, new: Rule) -> bool:
    is_successor = old.table == new.table and (old.name == new.name or old.kind == new.kind == "PRIMARY KEY")
    # A foreign key that points elsewhere now is dropped early, as what it pointed to may be dropped too.
    return is_successor and _TARGET.findall(old.definition) == _TARGET.findall(new.definition)


def _under_another_name(rule: Rule) -> Rule:
    """One that no other rule has, within the 63 bytes that PostgreSQL keeps."""
    name = f"new_{crc32(repr(rule).encode()):08x}_{rule.name}"
    return rule._replace(name=name.encode()[:63].decode(errors="ignore"))
