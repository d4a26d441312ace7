"""Lets one SQL string hold two spellings, for where MySQL lacks Freshet's syntax."""

import re

_EITHER = re.compile("\x02([^\x02\x03]*)\x1f([^\x02\x03]*)\x03")


def either(freshet: str, mysql: str) -> str:
    return f"\x02{freshet}\x1f{mysql}\x03"


def for_freshet(sql: str) -> str:
    return _resolved(sql, r"\1")


def for_mysql(sql: str) -> str:
    return _resolved(sql, r"\2")


def _resolved(sql: str, kept: str) -> str:
    replaced = 1
    while replaced:
        sql, replaced = _EITHER.subn(kept, sql)
    return sql
