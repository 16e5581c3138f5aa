"""What a worker gets in place of the driver's connection and its cursors.

Whatever calls `commit()` or `rollback()` reaches only a savepoint. SQLAlchemy's `create_savepoint`
mode does that for a session, but not for a connection or for the driver's own methods, which
tests/backends/sql/test_ended_transactions.py uses.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, Self

from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.worker.guard import GuardedTransaction


class ConnectionProxy:
    def __init__(self, guard: GuardedTransaction, commit: Callable[[], None]) -> None:
        self._guard, self.commit, self.rollback = guard, commit, guard.rollback

    @property
    def worker_label(self) -> int:
        return self._guard.label

    def close(self) -> None:
        """Only we close the real one."""

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        return self._call("cursor", *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name in ("closed", "broken"):  # These are read after an error, when `use` would raise.
            return getattr(self._guard.raw, name, False)
        found = getattr(self._guard.use().raw, name)
        return partial(self._call, name) if hasattr(found, "__self__") else found

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        own = self._guard.use()
        result = self._guard.call(own, own.raw, name, *arguments, **options)
        if not hasattr(result, "fetchone"):
            return result
        own.adopt_cursor(result)
        return CursorProxy(self, self._guard, own, result)


class CursorProxy:
    # Every statement uses these and `execute`, which would be slow through `__getattr__`.
    description, rowcount, lastrowid = (
        property(attrgetter(f"_cursor.{name}")) for name in ("description", "rowcount", "lastrowid")
    )

    def __init__(
        self, proxy: ConnectionProxy, guard: GuardedTransaction, own: OwnConnection, cursor: Any
    ) -> None:
        vars(self).update(connection=proxy, _guard=guard, _own=own, _cursor=cursor)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return partial(self._call, name) if hasattr(found, "__self__") else found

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

    def execute(self, *arguments: Any, **options: Any) -> Any:
        result = self._guard.call(self._own, self._cursor, "execute", *arguments, **options)
        return self if result is self._cursor else result

    def close(self) -> None:
        if self._guard.is_using(self._own) and not self._guard.would_block:
            self._guard.wait_for(self._close)

    def _close(self) -> None:
        with self._own.call_lock:
            if self._guard.is_using(self._own):  # If not, the connection may be another worker's.
                self._cursor.close()

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        cursor, guard = self._cursor, self._guard
        was_rolled_back = not guard.begun and guard.is_open
        if was_rolled_back and name.startswith("fetch") and not getattr(cursor, "name", None):
            return getattr(cursor, name)(*arguments, **options)
        result = guard.call(self._own, cursor, name, *arguments, **options)
        return self if result is cursor else result
