"""Reads just enough of a worker's SQL to tell what it may do to its transaction and connection."""

import re

_COMMENTS = r"--[^\n]*|/\*.*?\*/"
#: Comments, quoted names and literals, in each kind of SQL.
POSTGRESQL = re.compile(
    rf"""{_COMMENTS}|'(?<=\We')(?:[^'\\]+|\\.|'')*+'|'[^']*'|"[^"]*"|\$(\w*)(?<!\d)\$.*?\$\1\$""",
    re.DOTALL,
)
MYSQL = re.compile(
    rf"""{_COMMENTS}|#[^\n]*|'(?:[^'\\]+|\\.)*+'|"(?:[^"\\]+|\\.)*+"|`[^`]*`""", re.DOTALL
)

_HAS_BODY = re.compile(r"(create|alter)\b.*\bbegin\b|begin\s+not\s+atomic", re.DOTALL)
_ORDINARY = re.compile(
    r"(select|insert|update|delete|with|replace|merge|values|copy|explain|show|describe|notify"
    r"|savepoint|release|rollback|create|alter|drop|truncate)\b|\("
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


def split(sql: str, quoted: re.Pattern[str]) -> list[str]:
    """The statements in lower case, without what `quoted` matches or the bodies of routines."""
    statements = []
    for part in quoted.sub(" ", sql.lower()).split(";"):
        if statement := part.strip():
            statements.append(statement)
            if _HAS_BODY.match(statement):
                break
    return statements or [""]


def may_outlast_transaction(statement: str) -> bool:
    """Whether it may leave something on the connection, such as a setting, a lock or a table."""
    return bool(
        not _ORDINARY.match(statement)
        or _LEAVES_STATE.search(statement)
        or _ONLY_CALLS.match(statement)
    )
