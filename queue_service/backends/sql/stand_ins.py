"""What a worker gets in place of the driver's connection and its cursors.

Every call goes through the worker's transaction, which refuses it once that has ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from queue_service.backends.sql.links import Link
    from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction


class StandInConnection:
    def __init__(self, lent: SQLWorkerTransaction) -> None:
        self.commit = lent.save
        self.rollback = lent.rollback
        self._lent = lent

    def close(self) -> None:
        """Only we close the real one."""

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        return self._call("cursor", *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name in ("closed", "broken"):  # asked after an error, when `link` would raise another
            return getattr(self._lent.raw, name, False)
        found = getattr(self._lent.link().raw, name)
        return partial(self._call, name) if _is_method(found) else found

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        link = self._lent.link()
        result = self._lent.call(link, link.raw, name, *arguments, **options)
        if not hasattr(result, "fetchone"):
            return result
        link.cursors.add(result)
        self._lent.database.dialect.lend_cursor(result)
        return StandInCursor(self, self._lent, link, result)


class StandInCursor:
    def __init__(
        self, connection: StandInConnection, lent: SQLWorkerTransaction, link: Link, cursor: Any
    ) -> None:
        vars(self).update(connection=connection, _lent=lent, _link=link, _cursor=cursor)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return partial(self._call, name) if _is_method(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __next__(self) -> Any:
        return next(iter(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._link.call_lock:
            if self._lent.is_using(self._link):  # if not, the connection may be another worker's
                self._cursor.close()

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        cursor = self._cursor
        has_its_rows = name.startswith("fetch") and not getattr(cursor, "name", None)
        if has_its_rows and self._lent.is_open and self._lent.raw is None:  # after a rollback
            return getattr(cursor, name)(*arguments, **options)
        result = self._lent.call(self._link, cursor, name, *arguments, **options)
        return self if result is cursor else result


def _is_method(found: object) -> bool:
    return hasattr(found, "__self__")
