"""Which inbox messages or jobs a repair in bulk is for. Both tables have the columns that it asks about."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import NamedTuple

# What failures have in common, which a viewer may read. The first word of the error stays, as it names the exception.
# PostgreSQL's DETAIL goes, as it quotes the row, and so does a value in quotes after a second colon.
_WITHOUT_VALUES = r"""regexp_replace(split_part(last_error, ' DETAIL: ', 1), '(: .*?): ["''].*$', '\1: #')"""
# A # takes the place of each URL, which may hold a secret, and of each word that has a digit or an @ in it.
_VARYING = r"""(?<=[^\w.@+-])([a-z+]+://[^\s''"]*|[\w.+-]*[\d@]([\w.,:@+-]*\w)?)"""
CAUSE = f"left(regexp_replace({_WITHOUT_VALUES}, '{_VARYING}', '#', 'g'), 200)"

# `RetryLater` leaves this text, whatever its subclass.
ASKED_TO_WAIT = "coalesce(strpos(last_error, ': it asked to run again in ') > 0, false)"


@dataclass(frozen=True)
class Choice:
    state: str = "failed"
    type: str | None = None
    since: datetime | None = None
    cause: str | None = None
    digest: str | None = None
    up_to: datetime | None = None
    held: bool | None = None

    @property
    def condition(self) -> str:
        """SQL that takes `parameters`. A job that is running again after a failure still counts as retrying."""
        return f"""
            (state = %(state)s OR %(state)s = 'retrying' AND state = 'running' AND last_error IS NOT NULL)
            AND (%(type)s::text IS NULL OR type = %(type)s)
            AND created_at BETWEEN coalesce(%(since)s, timestamptz '-infinity') AND coalesce(%(up_to)s, created_at)
            AND (%(cause)s::text IS NULL OR {CAUSE} = %(cause)s)
            AND (%(digest)s::text IS NULL OR md5(last_error) = %(digest)s)
            AND (%(held)s::bool IS NULL OR {ASKED_TO_WAIT} = %(held)s)
        """

    parameters = property(asdict)


class Retried(NamedTuple):
    rows: int
    # Each of the rows has this as its `retried_at`, by which their results can be counted later.
    at: datetime
