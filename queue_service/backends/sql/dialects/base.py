"""What differs between databases, apart from the state of a connection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from sqlalchemy import URL, Connection, Engine, Table

from queue_service.backends.sql.dialects.connection import OwnConnection, Row
from queue_service.backends.sql.errors import ErrorKind

#: A server ends one of our own transactions after so many seconds if we freeze or vanish.
ABANDONED_AFTER = 30
#: One of them waits so many seconds for a row lock before it starts over.
LOCK_TIMEOUT = 2


class NewRows(NamedTuple):
    """The arguments of `Transaction.load`."""

    table: Table
    shared: Mapping[str, Any]
    columns: Mapping[str, Sequence[Any]]
    merge: bool

    @property
    def insert_into(self) -> str:
        return f"INSERT INTO {self.table.name} ({', '.join([*self.shared, *self.columns])})"


class Dialect(ABC):
    """One instance serves one database. The defaults are those of a server."""

    default_driver: ClassVar[str]
    single_writer: ClassVar[bool] = False
    #: Whether checking a unique index can lock the entries around it.
    locks_gaps: ClassVar[bool] = False
    #: Whether changing the schema commits the open transaction.
    ddl_commits: ClassVar[bool] = False
    #: Whether one statement can lock, delete and insert rows, through subqueries.
    has_writable_cte: ClassVar[bool] = False
    #: Whether it has UPDATE with RETURNING.
    updates_return_rows: ClassVar[bool] = False
    #: Whether the driver tells the id of an inserted row unasked.
    has_last_id: ClassVar[bool] = True
    connect_timeout: ClassVar[int] = 4
    #: The longest that an idle daemon goes without looking for items, in seconds.
    poll_interval: ClassVar[float]
    #: A query whose answer is the same on two connections only if they share our tables.
    #: On a server, it begins with the name of their schema.
    identity: ClassVar[str]
    #: A query for the number of tables called qs_alembic_version within reach.
    has_schema: ClassVar[str]

    def __init__(self, url: URL, *, own_engine: bool) -> None:
        self.own_engine = own_engine

    def connect_args(self, driver: str) -> dict[str, Any]:
        return {}

    @abstractmethod
    def connect(self, engine: Engine) -> OwnConnection: ...

    def can_await(self, engine: Engine) -> bool:
        """Whether a worker's connection awaits its socket within `greenlets.run_sync`."""
        return False

    def is_bad_option(self, error: Exception) -> bool:
        """Whether connecting failed because the driver does not know one of the URL's options."""
        return isinstance(error, TypeError)

    @abstractmethod
    def classify(self, error: Exception) -> ErrorKind: ...

    @abstractmethod
    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        """Return the statement and its parameters as the driver needs them, lists above all."""

    @abstractmethod
    def inserts(self, new: NewRows, engine: Engine, raw: Any) -> Iterator[tuple[str, Any]]:
        """Yield statements that insert the rows, each with its parameters."""

    def allowing_join(self, delete: str) -> str:
        """Let a DELETE with a join run on the app's connection, whatever that is set to refuse."""
        return delete

    def change_at_once(self, sql: str, send: Callable[[str], int]) -> int | None:
        """Send it so that it waits for no row lock. None means that it has changed nothing,
        because a row is locked or because this database cannot do that."""
        return None

    def notification(self, queue: str | None) -> str | None:
        """Return an expression that wakes idle daemons at commit, if one is due."""
        return None

    def lock_schema(self, connection: Connection) -> None:
        """Keep other upgrades out until this worker transaction ends."""
        return

    # A caller's connection

    def is_same(self, theirs: Row, ours: Callable[[], Row]) -> bool:
        """Compare the answers to `identity`."""
        return theirs == ours()

    @abstractmethod
    def ends_transaction(self, sql: str) -> bool:
        """Whether this SQL would commit or roll back the whole transaction."""

    def can_join(self, connection: Connection) -> bool:
        """Whether it has a transaction, rather than autocommit."""
        raw: Any = connection.connection.dbapi_connection
        return not connection.dialect.detect_autocommit_setting(raw)

    def join(self, connection: Connection) -> bool:
        """Get ready to write there. Return whether all that it sees of our schema is committed."""
        return True

    # A file that the app may share or replace

    def has_moved(self) -> bool:
        """Whether the URL now names another database, whose schema must be checked again."""
        return False

    def expect_app(self) -> None:
        """Note that the app writes to this database too, even if its tables are not there yet."""
        return

    def yield_to_app(self, expected: float) -> None:
        return

    def just_stalled(self) -> bool:
        """Whether writers, and so lease renewals, were shut out until a moment ago."""
        return False
