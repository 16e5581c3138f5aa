"""Checks deferred constraints ahead of the commit. MySQL has none."""

from collections import Counter
from collections.abc import Callable

from sqlalchemy import Connection

from queue_service.errors import DatabaseError


def checker(connection: Connection) -> Callable[[], None]:
    """Return a function that raises for a constraint that was broken since this call.

    On PostgreSQL it defers every constraint that it can, so roll the transaction back afterwards.
    """

    def check_postgresql() -> None:
        connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        connection.exec_driver_sql("SET CONSTRAINTS ALL DEFERRED")

    def orphans() -> Counter[tuple[str, int, str, int]]:
        return Counter(map(tuple, connection.exec_driver_sql("PRAGMA foreign_key_check")))

    def check_sqlite() -> None:
        for table, rowid, parent, _ in orphans() - earlier:
            raise DatabaseError(
                f"FOREIGN KEY constraint failed: rowid {rowid} of {table} refers to a row that"
                f" {parent} does not have."
            )

    if connection.dialect.name == "sqlite":
        earlier = orphans()
        return check_sqlite
    if connection.dialect.name == "postgresql":
        check_postgresql()
        return check_postgresql
    return lambda: None
