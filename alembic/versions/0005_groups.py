"""The turns and heads of groups, and what a batch keeps about the items that it fans out.

Code that stops at 0003 can work beside it, and leaves items that have a group alone.
"""

import sqlalchemy as sa
from alembic import op

from queue_service.storage.columns import Bytes, Id, Name
from queue_service.storage.revisions import add_columns, create_index, create_table, numbers

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    add_columns("qs_items", sa.Column("group_hash", sa.BigInteger), sa.Column("batch_row", Bytes))
    create_table(
        "qs_group_turns",
        sa.Column("id", Id, primary_key=True),
        sa.Column("queue", Name, nullable=False),
        *numbers("group_hash", "precedence", "position"),
        sqlite_autoincrement=True,
    )
    create_table(
        "qs_group_heads",
        sa.Column("id", Id, primary_key=True, autoincrement=False),
        sa.Column("queue", Name, nullable=False),
        *numbers("group_hash"),
    )
    create_table(
        "qs_unfinished",
        sa.Column("id", Id, primary_key=True),
        *numbers("item_id", "batch_id", "cause", "reported"),
        sa.Column("batch_row", Bytes),
        sa.Column("errors", Bytes),
        sa.Column("data", Bytes, nullable=False),
    )
    create_index("qs_unfinished_batch", "qs_unfinished", "batch_id", "reported", "cause", "id")
    create_index("qs_group_turns_order", "qs_group_turns", "queue", "precedence", "position", "id")
    create_index("qs_group_turns_group", "qs_group_turns", "group_hash")
    create_index("qs_group_heads_group", "qs_group_heads", "group_hash")
    op.drop_table("qs_group_wakeups", if_exists=True)  # Nothing has ever written to it.


def downgrade() -> None:
    op.execute("UPDATE qs_items SET expire = 0 WHERE expire < 0")
    create_table(
        "qs_group_wakeups",
        sa.Column("id", Id, primary_key=True),
        sa.Column("queue", Name, nullable=False),
        sa.Column("item_group", Name, nullable=False),
        *numbers("due", "precedence"),
    )
    op.drop_table("qs_unfinished")
    op.drop_table("qs_group_heads")
    op.drop_table("qs_group_turns")
    op.drop_column("qs_items", "batch_row")
    op.drop_column("qs_items", "group_hash")
