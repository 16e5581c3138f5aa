"""What the Alembic revisions share.

MySQL commits each DDL statement by itself, so a killed upgrade leaves part of a revision behind.
These steps skip what already exists, and the next upgrade finishes the job.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

from queue_service.storage.columns import TABLE_OPTIONS


def numbers(*names: str, default: str | None = None) -> list[sa.Column[int]]:
    return [
        sa.Column(name, sa.BigInteger, nullable=False, server_default=default) for name in names
    ]


def create_table(name: str, *parts: Any, **options: Any) -> None:
    op.create_table(name, *parts, if_not_exists=True, **TABLE_OPTIONS, **options)


def add_columns(table: str, *columns: sa.Column[Any]) -> None:
    existing = {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
    for column in columns:
        if column.name not in existing:
            op.add_column(table, column)


def create_index(
    name: str,
    table: str,
    *columns: str | sa.TextClause,
    unique: bool = False,
    where: str | None = None,
) -> None:
    """Create an index. MySQL ignores `where`, so it must be no more than a saving."""
    if not sa.inspect(op.get_bind()).has_index(table, name):
        only = None if where is None else sa.text(where)
        op.create_index(
            name, table, list(columns), unique=unique, sqlite_where=only, postgresql_where=only
        )


def require_code(revision: str) -> None:
    """Shut out releases that know no revision as late as this one."""
    schema = sa.table("qs_schema", sa.column("oldest_code"))
    op.execute(schema.delete())
    op.execute(schema.insert().values(oldest_code=revision))
