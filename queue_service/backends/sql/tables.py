"""The tables as queries see them. The revisions in `alembic/` create them.

Every moment is a count of microseconds since 1970 on the database's clock.
"""

from typing import Any

from sqlalchemy import BigInteger, Column, Index, MetaData, SmallInteger, Table

from queue_service.backends.sql.expressions import tiebreak
from queue_service.storage.columns import Bytes, Id, Name

metadata = MetaData()


def _number(name: str, **options: Any) -> Column[int]:
    return Column(name, BigInteger, nullable=False, **options)


def _counter(name: str) -> Column[int]:
    return _number(name, server_default="0")


schema = Table("qs_schema", metadata, Column("oldest_code", Name, primary_key=True))

items = Table(
    "qs_items",
    metadata,
    Column("id", Id, primary_key=True),
    Column("queue", Name, nullable=False),
    _number("expire"),  # It is when the lease or the delay ends. If due, it is 0 or `group_hash`.
    _number("precedence"),  # It is the negated priority.
    _number("position"),  # It is when the item joined the back of its queue.
    _number("created"),
    _number("due"),  # It is when the item could first have started.
    _counter("attempts"),
    _counter("suspect"),  # It is 1 while the item runs isolated after a crash.
    Column("token", BigInteger),  # It is the holder's, and stays after a lease has lapsed.
    Column("fresh", SmallInteger),  # While it is set, the key is unique. See `keys`.
    Column("item_key", Name),
    Column("slack", Bytes),  # It is padding, until `finish` stores the runner's name there.
    Column("errors", Bytes),
    Column("data", Bytes, nullable=False),
    Column("mark", BigInteger),  # See `finish.Mark`.
    Column("deadline", BigInteger),  # No attempt starts after it.
    Column("chunk_limit", BigInteger),  # It is the largest chunk in which it may run again.
    Column("batch_id", BigInteger),  # It is the batch that has fanned the item out.
    Column("item_group", Name),
    Column("series", Bytes),  # See `series.Series`.
    Column("progress", Bytes),
    Column("group_hash", BigInteger),  # See `groups`.
    Column("batch_row", Bytes),  # It names the batch's row in an error.
    Index("qs_items_group", "item_group", "queue", "position"),  # MySQL does without it.
    Index("qs_items_claim", "queue", "expire", "precedence", "position"),  # and then the id
    # NULLs never collide, so only fresh twins do: no release or retry can break this index.
    Index("qs_items_key", "item_key", "queue", "fresh", unique=True),
)

#: The order of the items that have one `expire`, as the claim index holds it.
CLAIM_ORDER = (items.c.precedence, items.c.position, tiebreak(items.c.id))

failures = Table(
    "qs_failures",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("queue", Name, nullable=False),
    _number("precedence"),
    _number("created"),
    _number("failed"),
    _number("attempts"),
    Column("item_key", Name),
    Column("errors", Bytes),
    Column("data", Bytes, nullable=False),
    Column("due", BigInteger),
    Column("batch_id", BigInteger),
    Column("item_group", Name),
    Column("progress", Bytes),
    Index("qs_failures_queue", "queue", "id"),
    Index("qs_failures_key", "item_key", "queue", "id"),
    Index("qs_failures_group", "item_group", "queue", "id"),
)

ended = Table(
    "qs_ended",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("queue", Name, nullable=False),
    _number("state"),  # It is an index into `KEPT_STATES`.
    *map(_number, ("kept_until", "ended", "precedence", "created", "due", "attempts")),
    Column("item_key", Name),
    Column("item_group", Name),
    Column("progress", Bytes),
    Column("errors", Bytes),
    Column("data", Bytes, nullable=False),
    Index("qs_ended_queue", "queue", "state", "id"),
    Index("qs_ended_kept_until", "kept_until"),
    Index("qs_ended_key", "item_key", "queue", "id"),
    Index("qs_ended_group", "item_group", "queue", "id"),
)

#: What the workers of done items returned, unless that was None.
results = Table(
    "qs_results",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("data", Bytes, nullable=False),
)

#: The amounts of a queue and a state add up to its number of rows in `ended`.
ended_counts = Table(
    "qs_ended_counts",
    metadata,
    Column("id", Id, primary_key=True),
    Column("queue", Name, nullable=False),
    _number("state"),
    _number("amount"),
)

#: See `groups` for these two.
group_turns = Table(
    "qs_group_turns",
    metadata,
    Column("id", Id, primary_key=True),
    Column("queue", Name, nullable=False),
    *map(_number, ("group_hash", "precedence", "position")),
    Index("qs_group_turns_order", "queue", "precedence", "position", "id"),
    Index("qs_group_turns_group", "group_hash"),
)

group_heads = Table(
    "qs_group_heads",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),  # It is the item's.
    Column("queue", Name, nullable=False),
    _number("group_hash"),
    Index("qs_group_heads_group", "group_hash"),
)

#: On MySQL only: see `keys`.
key_locks = Table(
    "qs_key_locks",
    metadata,
    _number("digest", primary_key=True, autoincrement=False),
    _number("used"),
)

queues = Table(
    "qs_queues",
    metadata,
    Column("name", Name, primary_key=True),
    _counter("paused_until"),
    _counter("served"),
    _counter("longest_lease"),  # of claims under a concurrency limit
    _counter("started"),  # items ever claimed under a rate limit
)

#: One row for each recent claim under a rate limit.
starts = Table(
    "qs_starts",
    metadata,
    Column("queue", Name, primary_key=True),
    _number("moment", primary_key=True),
    _number("earlier", primary_key=True),  # the queue's `started` before this claim
)

counts = Table(
    "qs_counts",
    metadata,
    _number("minute", primary_key=True),
    Column("queue", Name, primary_key=True),
    _number("shard", primary_key=True),  # keeps runners off each other's rows
    _number("processed"),
    _number("retried"),
    _number("failed"),
)

runs = Table("qs_runs", metadata, Column("kind", Name, primary_key=True), _number("moment"))

hooks = Table(
    "qs_hooks",
    metadata,
    Column("name", Name, primary_key=True),
    Column("timetable", Name),  # a fingerprint of the schedule that `last_tick` belongs to
    _counter("last_tick"),
    _counter("last_run"),
    _counter("duration"),
    Column("error", Bytes),
)

batches = Table(
    "qs_batches",
    metadata,
    Column("id", Id, primary_key=True),
    Column("state", Name, nullable=False),
    Column("secret", Name, nullable=False),
    Column("update_name", Name),  # set if it runs an update
    _number("created"),
    _counter("ended"),  # 0 while it runs
    _counter("item_id"),  # the item whose lease is the right to run its next step
    Column("position", Bytes, nullable=False),
    Column("sandbox", Bytes),
    Column("error", Bytes),
    Index("qs_batches_ended", "ended"),
)

#: The lists of a batch that grow: its parts, their operations, its results and its row errors.
batch_entries = Table(
    "qs_batch_entries",
    metadata,
    _number("batch_id", primary_key=True),
    _number("series", primary_key=True),
    _number("place", primary_key=True),
    Column("data", Bytes, nullable=False),
)

#: See `unfinished`.
unfinished = Table(
    "qs_unfinished",
    metadata,
    Column("id", Id, primary_key=True),
    *map(_number, ("item_id", "batch_id", "cause", "reported")),
    Column("batch_row", Bytes),
    Column("errors", Bytes),
    Column("data", Bytes, nullable=False),
    Index("qs_unfinished_batch", "batch_id", "reported", "cause", "id"),
)

updates = Table(
    "qs_updates",
    metadata,
    Column("name", Name, primary_key=True),
    _counter("applied"),  # 0 while it is pending
    _counter("batch_id"),  # 0 until it is first run
)
