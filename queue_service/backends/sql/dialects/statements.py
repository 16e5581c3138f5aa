"""Reads just enough of a worker's SQL to tell what it may do to its transaction and connection."""

import re
from functools import lru_cache

#: These match comments, quoted names and literals. PostgreSQL's comments may be nested, and MySQL
#: runs those that begin with an exclamation mark.
POSTGRESQL = re.compile(
    r"--[^\n]*|/\*(?:/\*.*?\*/|.)*?\*/"
    r"""|'(?<=\We')(?:[^'\\]+|\\.|'')*+'|'[^']*'|"[^"]*"|\$(\w*)(?<!\d)\$.*?\$\1\$""",
    re.DOTALL,
)
MYSQL = re.compile(
    r"""(?:--|#)[^\n]*|/\*m?!\d*|/\*.*?\*/|'(?:[^'\\]+|\\.)*+'|"(?:[^"\\]+|\\.)*+"|`[^`]*`""",
    re.DOTALL,
)

_HAS_BODY = re.compile(
    r"(create|alter)\b[^(]*\b(function|procedure|trigger|event)\b.*\bbegin\b|begin\s+not\s+atomic",
    re.DOTALL,
)
_ORDINARY = re.compile(
    r"(select|insert|update|delete|with|replace|merge|values|copy|explain|show|describe|notify"
    r"|savepoint|release|rollback(\s+work|\s+transaction)?\s+to|create|alter|drop|truncate)\b|\("
)
_LEAVES_STATE = re.compile(
    r"set_config|advisory_lock|get_lock|temporary\s|temp\s+(?:table|view)|into\s+temp\s|pg_temp"
    r"|:=|into\s+@"
)
#: A query that only calls a function, other than a built-in one, is run for its effects.
_ONLY_CALLS = re.compile(
    r"select\s+(\*\s+from\s+)?(?!pg_|now|nextval|last_insert_id|exists)[\w.]+\((?!.*\bfrom\b)",
    re.DOTALL,
)


def split(sql: str, quoted: re.Pattern[str]) -> list[tuple[str, bool]]:
    """Return each statement, in lower case and without what `quoted` matches.

    With it comes whether it may end the transaction, or leave something on the connection.
    """
    return (_cached_split if len(sql) < 4096 else _split)(sql, quoted)


def _split(sql: str, quoted: re.Pattern[str]) -> list[tuple[str, bool]]:
    statements = []
    for part in quoted.sub(" ", sql.lower()).split(";"):
        if statement := part.strip():
            statements.append(statement)
            if _HAS_BODY.match(statement):  # The rest is the body of a routine.
                break
    return [
        (s, not _ORDINARY.match(s) or bool(_LEAVES_STATE.search(s) or _ONLY_CALLS.match(s)))
        for s in statements or [""]
    ]


_cached_split = lru_cache(maxsize=512)(_split)
