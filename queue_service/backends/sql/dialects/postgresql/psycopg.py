"""What only psycopg can do: send statements together, listen, and wait on an event loop."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from queue_service.backends import greenlets
from queue_service.backends.sql.dialects.connection import Row
from queue_service.backends.sql.dialects.postgresql.connection import (
    BEGIN,
    PLAN_EACH_TIME,
    SET_OWN,
    UNLESS_WRITTEN,
    WRITE_CHECK,
    PostgreSQLConnection,
)


class PsycopgConnection(PostgreSQLConnection):
    #: Within one of our own transactions, the statements that will go with the next one.
    _unsent: list[tuple[str, Any]] | None = None

    def prepare(self) -> None:
        self._psycopg: Any = self.engine.dialect.loaded_dbapi
        self.cursor = self._psycopg.Cursor(self.raw)  # The app may have chosen another kind.
        super().prepare()
        if self._is_direct:
            self.execute(PLAN_EACH_TIME)
        else:
            self.raw.prepare_threshold = None

    def begin_worker(self, timeout: float, label: int) -> None:
        if "wait" not in vars(self.raw):
            self.raw.wait = partial(_wait, self.raw.wait, self.raw.fileno())
        super().begin_worker(timeout, label)

    def _begin(self, lock_timeout: str) -> None:
        if self._is_direct and self._psycopg.Pipeline.is_supported():
            self._unsent = [(BEGIN, None), (SET_OWN, [lock_timeout])]
        else:
            super()._begin(lock_timeout)

    def commit(self, in_transaction: bool = True) -> None:
        super().commit(in_transaction)
        self._unsent = None

    def rollback(self) -> None:
        self._unsent = None
        super().rollback()

    def execute_soon(self, sql: str, parameters: Any) -> None:
        if self._unsent is None:
            self.execute(sql, parameters)
        else:
            self._unsent.append((sql, parameters))

    def _execute(self, sql: str, parameters: Any) -> list[Row]:
        if self._unsent:
            statements, self._unsent = [*self._unsent, (sql, parameters)], []
            self._send_together(statements)
        elif parameters is None and sql.startswith(
            ("BEGIN", "COMMIT", "CLOSE ALL", WRITE_CHECK, UNLESS_WRITTEN)
        ):
            return self._execute_as_text(sql)
        else:
            self._send(sql, parameters)
        return [] if self.cursor.rownumber is None else self.cursor.fetchall()

    def _send_together(self, statements: list[tuple[str, Any]]) -> None:
        """If an error left the pipeline's block, psycopg would log a warning about the next."""
        first: Exception | None = None
        try:
            with self.raw.pipeline():
                try:
                    for each in statements:
                        self._send(*each)
                except self._psycopg.Error as error:
                    first = error
        except self._psycopg.Error as error:
            first = first or error
        if first:
            raise first

    def _send(self, sql: str, parameters: Any) -> None:
        if parameters is None:  # It may be several statements, which cannot be prepared.
            self.cursor.execute(sql, prepare=False)
        else:  # In binary, payloads do not travel as hexadecimal text.
            self.cursor.execute(sql, parameters, binary=True)

    def _execute_as_text(self, sql: str) -> list[Row]:
        """For what every transaction sends, over which a cursor takes longer than the server."""
        raw, psycopg = self.raw, self._psycopg
        encoding = raw.info.encoding
        with raw.lock:
            raw.pgconn.send_query(sql.encode(encoding))
            last = raw.wait(psycopg.generators.execute(raw.pgconn))[-1]
        if last.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(last, encoding)
        values = [last.get_value(0, column) for column in range(last.nfields)]
        return [tuple(None if value is None else value.decode(encoding) for value in values)]

    def in_transaction(self) -> bool:
        return bool(self.raw.pgconn.transaction_status)

    def listen(self) -> Iterator[list[str] | None]:
        if not self._is_direct:
            return
        self.execute("LISTEN qs_items")
        yield []
        while True:
            notices = list(self.raw.notifies(timeout=0)) if self._poller.poll(500) else []
            yield [bytes.fromhex(notice.payload).decode() for notice in notices] or None


def _wait(blocking: Callable[..., Any], fileno: int, steps: Any, *args: Any, **kw: Any) -> Any:
    """psycopg does each exchange as a generator, which yields what it needs of the socket."""
    if not greenlets.can_await():
        return blocking(steps, *args, **kw)
    try:
        wanted = next(steps)
        while True:
            wanted = steps.send(greenlets.wait_for_socket(fileno, wanted))
    except StopIteration as end:
        return end.value
