"""What a database must tell us about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

from sqlalchemy import URL, Connection, Table

from queue_service.backends.sql.errors import ErrorKind

if TYPE_CHECKING:
    from queue_service.backends.sql.links import Link
    from queue_service.backends.sql.transaction import Result, Row, Transaction

CONNECT_TIMEOUT = 4
#: Seconds after which a server ends one of our own transactions if we freeze or vanish.
ABANDONED_AFTER = 30
#: Seconds for which one of them waits for a row lock before it starts over.
LOCK_TIMEOUT = 2
NO_TRANSACTION_CONTROL = (
    "Do not send BEGIN, COMMIT or ROLLBACK as SQL, or turn autocommit on: call commit() or"
    " rollback()."
)


class Dialect(ABC):
    """One instance serves one database. The defaults are those of a server."""

    default_driver: ClassVar[str]
    extra: ClassVar[str] = ""
    single_writer: ClassVar[bool] = False
    #: Whether checking a unique index can lock the entries around it.
    locks_gaps: ClassVar[bool] = False
    #: Whether the driver tells the id of an inserted row unasked.
    has_last_id: ClassVar[bool] = True
    #: Whether a savepoint takes the place of an earlier one of the same name.
    replaces_savepoints: ClassVar[bool] = False
    #: The longest that an idle daemon goes without looking for items, in seconds.
    poll_interval: ClassVar[float]
    #: A query whose answer is the same on two connections only if they share our tables.
    identity: ClassVar[str]
    #: A query for the number of tables called qs_alembic_version within reach.
    has_schema: ClassVar[str]

    def __init__(self, url: URL, *, own_engine: bool) -> None:
        self.own_engine = own_engine

    # Connections

    def connect_args(self, driver: str) -> dict[str, Any]:
        return {"connect_timeout": CONNECT_TIMEOUT}

    def cursor(self, raw: Any) -> Any:
        return raw.cursor()

    def fetch(self, cursor: Any) -> list[Row]:
        return list(cursor.fetchall()) if cursor.description else []

    @abstractmethod
    def fileno(self, raw: Any) -> int | None:
        """The connection's socket."""

    def has_moved(self) -> bool:
        """Whether the URL now names another database, whose schema must be checked again."""
        return False

    def before_connect(self) -> None:
        return None

    @abstractmethod
    def prepare(self, link: Link) -> None:
        """Set up a new connection."""

    def checkout(self, link: Link, idle_for: float) -> bool:
        """Whether an idle connection may be used again. If not, it is closed."""
        return link.is_alive(idle_for)

    def checkin(self, link: Link) -> None:
        """A connection that was in use is about to become idle, or to be closed."""
        return

    def close(self, link: Link) -> None:
        link.raw.close()

    @abstractmethod
    def classify(self, error: Exception) -> ErrorKind: ...

    def expect_app(self) -> None:
        """The app writes to this database too, even if its tables are not there yet."""
        return

    def after_fork(self) -> None:
        return None

    # Transactions

    def take_turn(self, link: Link, timeout: float) -> None:
        """Wait for the right to write."""
        return

    def end_turn(self, link: Link) -> None:
        return None

    def make_way(self, expected: float = 0) -> None:
        """Between two background writes, let the app's writers in. The next is `expected` long."""
        return

    def just_stalled(self) -> bool:
        """Whether writers, and so lease renewals, were shut out until a moment ago."""
        return False

    def can_autocommit(self, link: Link) -> bool:
        """Whether a single write may go without BEGIN and COMMIT."""
        return True

    def commit(self, link: Link) -> None:
        link.execute("COMMIT")

    def after_commit(self, link: Link) -> None:
        """Called after every write of ours, still within the turn. It may raise."""
        return

    def stand_alone(self, link: Link) -> None:
        """Get ready for statements that commit by themselves."""
        return

    @abstractmethod
    def begin(self, link: Link) -> None:
        """Begin one of our own short transactions."""

    @abstractmethod
    def begin_lent(self, link: Link, longest: float) -> None:
        """Begin a transaction for the user's code, which may take `longest` seconds.

        A server is told `link.label`, by which `terminate` finds the transaction.
        """

    def terminate(self, tx: Transaction, label: int) -> None:
        """End the server's session whose lent transaction has this label."""
        return

    def lend_cursor(self, cursor: Any) -> None:
        """Set up a cursor that the borrower has just made."""
        return

    def ends_transaction(self, error: Exception) -> bool:
        """Whether the database rolled the whole transaction back with this error."""
        return False

    def awaits_rollback(self, error: Exception) -> bool:
        """Whether this error says only that an earlier one has not been rolled back."""
        return False

    def move_home(self, link: Link) -> Callable[[], object]:
        """Go back to our own role and schema. Return a function that goes back to the user's."""
        return lambda: None

    def check_call(self, link: Link, method: str, sql: str) -> None:
        """The borrower is about to call this method of the connection or of a cursor.

        `sql` is its first argument, if it sends SQL. A `UsageError` ends the transaction.
        """
        return

    def end_lent(self, link: Link, *, commit: bool) -> bool:
        """Commit or roll back. Return whether the connection is clean enough to lend again."""
        if commit:
            self.commit(link)
        elif self.is_intact(link):
            link.execute("ROLLBACK")
        return True

    def cut(self, link: Link) -> None:
        """From another thread, stop the lent transaction's query."""
        link.cut()

    def may_have_written(self, link: Link) -> bool:
        """False if the lent transaction is sure to have only read, so that it needs no commit."""
        return True

    def is_intact(self, link: Link) -> bool:
        """False if the database has ended the transaction and would now commit each write."""
        return True

    def is_same(self, theirs: Transaction) -> bool:
        """Whether a caller's transaction reaches our tables."""
        ours = theirs.database.read(lambda tx: tx.send(self.identity).rows)
        return ours == theirs.send(self.identity).rows

    def can_join(self, connection: Connection) -> bool:
        """Whether the caller's connection has a transaction, rather than autocommit."""
        raw: Any = connection.connection.dbapi_connection
        return not connection.dialect.detect_autocommit_setting(raw)

    def join(self, connection: Connection) -> bool:
        """Get ready to write there. True if all that it sees of our schema is committed."""
        return True

    @abstractmethod
    def schema_lock(self, connection: Connection) -> AbstractContextManager[object]:
        """Keep other upgrades out."""

    # Statements

    @abstractmethod
    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        """The statement and its parameters as the driver is to get them, lists above all."""

    @abstractmethod
    def load(
        self,
        tx: Transaction,
        table: Table,
        shared: Mapping[str, Any],
        columns: Mapping[str, Sequence[Any]],
        merge: bool,
    ) -> Result:
        """See `Transaction.load`."""

    # Waking idle daemons

    def announce(self, tx: Transaction, queue: str | None = None) -> None:
        """Hint, at commit, that there are new items."""
        return

    def listen(self, link: Link) -> Iterator[list[str] | None]:
        """Yield often: None for no news, and otherwise any queues that the news names."""
        return iter(())
