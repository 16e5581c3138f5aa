"""Deadlines, repeats, cancelling, progress and results, and what groups and chunks need.

It only adds tables, and columns that may be null, so code that stops at 0003 can work beside it.
"""

import sqlalchemy as sa
from alembic import op

from queue_service.storage.columns import Bytes, Id, Name
from queue_service.storage.revisions import add_columns, create_index, create_table, numbers

revision = "0004"
down_revision = "0003"

_ITEM_NUMBERS = ("mark", "deadline", "chunk_limit", "batch_id")


def _has_partial_indexes() -> bool:
    return op.get_bind().dialect.name in ("sqlite", "postgresql")


def upgrade() -> None:
    add_columns(
        "qs_items",
        *(sa.Column(name, sa.BigInteger) for name in _ITEM_NUMBERS),
        sa.Column("item_group", Name),
        sa.Column("series", Bytes),
        sa.Column("progress", Bytes),
    )
    add_columns(
        "qs_failures",
        sa.Column("due", sa.BigInteger),
        sa.Column("batch_id", sa.BigInteger),
        sa.Column("item_group", Name),
        sa.Column("progress", Bytes),
    )
    create_table(
        "qs_ended",
        sa.Column("id", Id, primary_key=True, autoincrement=False),
        sa.Column("queue", Name, nullable=False),
        *numbers("state", "kept_until", "ended", "precedence", "created", "due", "attempts"),
        sa.Column("item_key", Name),
        sa.Column("item_group", Name),
        sa.Column("progress", Bytes),
        sa.Column("errors", Bytes),
        sa.Column("data", Bytes, nullable=False),
    )
    create_table(
        "qs_results",
        sa.Column("id", Id, primary_key=True, autoincrement=False),
        sa.Column("data", Bytes, nullable=False),
    )
    create_table(
        "qs_ended_counts",
        sa.Column("id", Id, primary_key=True),
        sa.Column("queue", Name, nullable=False),
        *numbers("state", "amount"),
    )
    create_table(
        "qs_group_wakeups",
        sa.Column("id", Id, primary_key=True),
        sa.Column("queue", Name, nullable=False),
        sa.Column("item_group", Name, nullable=False),
        *numbers("due", "precedence"),
    )

    grouped, keyed = "item_group IS NOT NULL", "item_key IS NOT NULL"
    if _has_partial_indexes():  # Elsewhere, this index would slow down items that have no group.
        create_index("qs_items_group", "qs_items", "item_group", "queue", "position", where=grouped)
    for table in ("qs_failures", "qs_ended"):
        create_index(f"{table}_key", table, "item_key", "queue", "id", where=keyed)
        create_index(f"{table}_group", table, "item_group", "queue", "id", where=grouped)
    create_index("qs_ended_queue", "qs_ended", "queue", "state", "id")
    create_index("qs_ended_kept_until", "qs_ended", "kept_until")
    create_index("qs_group_wakeups_order", "qs_group_wakeups", "queue", "due", "precedence")
    create_index("qs_group_wakeups_group", "qs_group_wakeups", "item_group", "queue")


def downgrade() -> None:
    for name in ("group_wakeups", "ended_counts", "results", "ended"):
        op.drop_table(f"qs_{name}")
    if _has_partial_indexes():
        op.drop_index("qs_items_group", "qs_items")
    for name in ("key", "group"):
        op.drop_index(f"qs_failures_{name}", "qs_failures")
    for name in (*_ITEM_NUMBERS, "item_group", "series", "progress"):
        op.drop_column("qs_items", name)
    for name in ("due", "batch_id", "item_group", "progress"):
        op.drop_column("qs_failures", name)
