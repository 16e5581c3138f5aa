"""Watches and stops what the user's code does with a SQLite connection that it was lent."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from queue_service.backends.sql.dialects.base import NO_TRANSACTION_CONTROL
from queue_service.backends.sql.links import Link
from queue_service.errors import UsageError

#: Seconds for which we interrupt a call. Only one that is stuck in a Python callback goes on.
_INTERRUPT_FOR = 1.0

# The driver runs one statement in each call, so its first word tells what it does.
_BLANK = r"(?:[\s;\ufeff]|--[^\n]*|/\*.*?\*/)*+"
_COMMITS = re.compile(rf"{_BLANK}(commit|end)\b", re.IGNORECASE | re.DOTALL)
_ALTERS_CONNECTION = re.compile(
    rf"{_BLANK}(attach|detach|explain|create\b.*\btemp(orary)?\b"
    r"|pragma\b(?! (\w+\.)?(table_x?info|index_list|index_x?info|foreign_key_list)\())",
    re.IGNORECASE | re.DOTALL,
)
_HARMLESS_METHODS = ("cursor", "execute", "fetch")


def check_call(link: Link, method: str, sql: str) -> None:
    # A ROLLBACK needs no refusal, because the next call finds that the transaction is gone.
    if method == "executescript":
        raise UsageError("executescript would commit. Send one statement at a time.")
    if _COMMITS.match(sql):
        raise UsageError(NO_TRANSACTION_CONTROL)
    if not method.startswith(_HARMLESS_METHODS) or _ALTERS_CONNECTION.match(sql):
        link.is_spoiled = True


def close_cursors(link: Link) -> None:
    """One with unread rows would keep its lock on the file, even after the transaction."""
    if link.cursors:
        with link.call_lock:
            for cursor in link.cursors:
                cursor.close()
            link.cursors.clear()


@contextmanager
def interrupted(link: Link) -> Iterator[None]:
    """End the borrower's current call, and keep it from making another. May raise TimeoutError."""
    deadline = monotonic() + _INTERRUPT_FOR
    while not link.call_lock.acquire(timeout=0.01):
        link.raw.interrupt()
        if monotonic() > deadline:
            raise TimeoutError
    try:
        yield
    finally:
        link.call_lock.release()
