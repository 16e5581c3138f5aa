"""The session and the connection that a worker gets, in a transaction that only we can commit."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

from sqlalchemy import Connection, Dialect, Engine, NullPool
from sqlalchemy.exc import InvalidRequestError, UnboundExecutionError

from queue_service.backends.sql.connector import Connector, Work
from queue_service.backends.sql.worker.guard import NOT_YOURS, GuardedTransaction
from queue_service.backends.sql.worker.proxies import ConnectionProxy
from queue_service.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")

CURRENT: ContextVar["SQLWorkerTransaction | None"] = ContextVar("worker_transaction", default=None)
_CONNECTING: ContextVar[Any] = ContextVar("connection_proxy", default=None)


def engine_for_workers(theirs: Engine, dialect: Dialect | None = None) -> Engine:
    """Return an engine like the app's, whose only connection is the running worker's."""

    def connect() -> Any:
        if proxy := _CONNECTING.get():
            return proxy
        raise UsageError(  # Closing a second connection would roll back the first one's work.
            "A worker has one connection. Use the session or connection that it was given,"
            " as in inspect(connection), rather than their engine."
        )

    options = dict(theirs.get_execution_options())
    options.pop("isolation_level", None)
    return Engine(
        NullPool(connect, reset_on_return=None),
        dialect or theirs.dialect,
        theirs.url,
        logging_name=theirs.logging_name,
        echo=theirs.echo,
        execution_options=options,
        hide_parameters=theirs.hide_parameters,
    )


class SQLWorkerTransaction(GuardedTransaction):
    """It rolls back on leaving, unless `commit` was called."""

    def __init__(
        self, connector: Connector, engine: Engine, session_factory: Any, timeout: float, label: int
    ) -> None:
        super().__init__(connector, timeout, label)
        self._engine, self._session_factory = engine, session_factory
        self._finish: Callable[[], None] | None = None
        #: The async session and connection that stand for ours.
        self._given: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self._reset = CURRENT.set(self)
        return self

    def __exit__(self, *details: Any) -> None:
        self.ended = True
        CURRENT.reset(self._reset)
        if self.is_inherited:
            return
        try:
            for name in ("session", "connection"):
                if name in self.__dict__:
                    self.__dict__[name].close()
        finally:
            # They refer back to us, and would be left to the garbage collector.
            self._finish, self._given = None, {}
            for name in ("session", "connection"):
                self.__dict__.pop(name, None)
            self._release(details[1])

    @cached_property
    def connection(self) -> Connection:
        if not self.is_open:
            raise UsageError(NOT_YOURS)
        reset = _CONNECTING.set(self._new_proxy())
        try:
            return self._engine.connect()
        finally:
            _CONNECTING.reset(reset)

    @cached_property
    def session(self) -> "Session":
        """It is of the app's own kind, but all of its models are bound to `connection`."""
        from sqlalchemy.orm import Session

        factory = self._session_factory
        # A scoped_session would hand out the one session that the app goes on using.
        session: Session = getattr(factory, "session_factory", factory or Session)()
        if hasattr(session, "sync_session"):
            self._given["session"], session = session, session.sync_session
        their_bind = session.get_bind if factory else None

        def get_bind(*arguments: Any, **options: Any) -> Connection:
            if their_bind:
                with suppress(UnboundExecutionError):
                    self.connector.require_same(their_bind(*arguments, **options).engine)
            return self.connection

        session.get_bind = get_bind  # type: ignore[method-assign]
        session.join_transaction_mode = "control_fully"
        session.twophase = False  # There is one connection, and we commit it.
        return session

    @property
    def used_session(self) -> "Session | None":
        """The session, if anything has asked for it."""
        return self.__dict__.get("session")

    def argument(self, name: str) -> Any:
        return getattr(self, name)

    def flush(self) -> None:
        """Send the writes that are waiting, and raise if any cannot be stored."""
        if self.used_session:
            self.session.flush()

    def owns(self, connection: Connection) -> bool:
        return connection.engine is self._engine

    def run(self, work: Work[T]) -> T:
        """Run our own statements in this transaction, where the user's rollback() covers them."""
        if not self.connection.in_transaction():
            self.connection.begin()
        if self.used_session:
            self.session.connection()
        return self._run(work)

    def commit(self, last_write: Work[object], *, only_if_written: bool = False) -> bool:
        """Flush, and commit together with `last_write`, which raises if the lease is lost.

        Return False if `only_if_written` spared us that.
        """
        committed = False

        def finish() -> None:
            nonlocal committed
            self._raise_if_failed()
            if only_if_written and self._commit_if_only_read():
                return
            if not only_if_written or self._may_have_written():
                self._run(last_write)
                committed = True
            self._commit()

        # The session's commit sets off the real one, so that its events come before and after.
        self._finish = finish
        if self.used_session:
            try:
                self.session.commit()
            except InvalidRequestError as error:
                # The user has committed the connection under the session, which is flushed by now.
                if not str(error).startswith("This transaction is inactive"):
                    raise
        if not self.ended:
            finish()
        return committed

    def _new_proxy(self) -> ConnectionProxy:
        return ConnectionProxy(self, self._on_commit)

    def _on_commit(self) -> None:
        if self.ended:
            return
        if self._finish:
            self._finish()
        elif self.begun:
            self._set_savepoint()
