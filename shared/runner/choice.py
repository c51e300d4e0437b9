"""Which inbox messages or jobs a repair in bulk is for. Both tables have the columns that it asks about."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, NamedTuple

# What failures have in common, which a viewer may read. The first word of the error stays, as it names the exception.
# PostgreSQL's DETAIL goes, as it quotes the row, and so does a value in quotes after a second colon.
_WITHOUT_VALUES = r"""regexp_replace(split_part(last_error, ' DETAIL: ', 1), '(: .*?): ["''].*$', '\1: #')"""
# A # takes the place of each URL, which may hold a secret, and of each word that has a digit or an @ in it.
_VARYING = r"""(?<=[^\w.@+-])([a-z+]+://[^\s''"]*|[\w.+-]*[\d@]([\w.,:@+-]*\w)?)"""
CAUSE = f"left(regexp_replace({_WITHOUT_VALUES}, '{_VARYING}', '#', 'g'), 200)"

# A job that is running again after a failure still counts as retrying, or it would come and go with each attempt.
_IS_RETRYING = "(state = 'retrying' OR state = 'running' AND last_error IS NOT NULL)"
# Each names only the states of its own table, so that the index of unfinished rows can serve.
IS_FAILING = {
    "inbox": "(state = 'failed' OR state = 'retrying' AND last_error IS NOT NULL)",
    "jobs": "(state = 'failed' OR state IN ('retrying', 'running') AND last_error IS NOT NULL)",
}


@dataclass(frozen=True)
class Choice:
    state: str = "failed"
    type: str | None = None
    since: datetime | None = None
    cause: str | None = None

    @property
    def condition(self) -> str:
        """SQL that takes `parameters`."""
        return f"""
            {_IS_RETRYING if self.state == "retrying" else "state = %(state)s"}
            AND (%(type)s::text IS NULL OR type = %(type)s)
            AND (%(since)s::timestamptz IS NULL OR created_at >= %(since)s)
            AND (%(cause)s::text IS NULL OR {CAUSE} = %(cause)s)
        """

    @property
    def parameters(self) -> dict[str, Any]:
        return asdict(self)


class Retried(NamedTuple):
    rows: int
    # Each of the rows has this as its `retried_at`, by which their results can be counted later.
    at: datetime
