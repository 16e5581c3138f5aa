"""All that a queue, a runner and the admin code know about where items are kept."""

import asyncio
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import StrEnum
from typing import Any, Protocol, Self, TypeVar

from queue_service.backends.records import (
    Added,
    Change,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    Filter,
    Found,
    HeldGroup,
    NewItems,
    Placement,
    QueueCounts,
    Recorded,
    Retried,
    State,
    StoredItem,
    Totals,
)
from queue_service.errors import DatabaseError, SetupError
from queue_service.times import micros

T = TypeVar("T")


class Feature(StrEnum):
    """What a backend may lack, under the name by which users ask for it."""

    CONNECTION = "connection"
    SESSION = "session"
    KEY = "key"
    CONCURRENCY = "concurrency"
    RATE_LIMIT = "rate_limit"
    LISTING = "listing items that have not failed"
    GROUP = "group"
    CHUNK = "chunk_size"
    DEADLINE = "deadline"
    REPEAT = "repeat"
    REPLACE = "replace"
    KEEP = "keep"
    REPORT = "item.report"
    CANCEL = "cancel_item"
    FIND = "find_items"
    RESULT = "get_result"


class Pieces(Protocol):
    """New items, in pieces of a bounded size. They can be read more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[NewItems]: ...


class WorkerTransaction(Protocol):
    """A transaction for the user's code. It begins at first use, and rolls back on leaving."""

    #: The error with which the database refused to begin it, which is no fault of the item.
    begin_error: Any
    #: The seconds that it waited for a lock before it could begin.
    waited: float

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for one of this process's other transactions to end."""

    def argument(self, name: str) -> Any:
        """What the user's function gets as its "session" or its "connection"."""

    def share_session(self, label: int, *, is_followed: bool) -> None:
        """Have the server know it by this label, like the other transactions of its claim.

        That saves a round trip for each item. If it `is_followed` by another item of the claim,
        its commit may begin the next transaction, which saves one more.
        """

    def __enter__(self) -> Self: ...

    def __exit__(self, *details: Any) -> None: ...

    def abort(self) -> None:
        """From any thread, stop its query and free its locks. It can then never commit."""


class Backend(Protocol):
    """One place that keeps the items of any number of queues. Its `str` names it in messages.

    Any thread may call it. When it cannot be reached, it raises `DatabaseUnavailable`. The methods
    that are not abstract are right for a backend that lacks what they are about.
    """

    features: frozenset[Feature] = frozenset()
    #: Whether its workers' transactions cover Django's ORM, as `atomic=True` asks.
    covers_orm: bool = False

    @property
    def key(self) -> Hashable:
        """It is equal for two backends only if they are sure to keep their items in one place."""
        return str(self)

    def require(self, feature: Feature, queue: str) -> None:
        if feature not in self.features:
            raise SetupError(
                f"The queue {queue!r} is kept in {self}, which does not support {feature}. Do"
                " without it, or keep the queue in a SQL database."
            )

    def check_name(self, queue: str) -> None:
        """Raise if the backend cannot keep a queue of this name."""
        return

    def now(self) -> int:
        return micros(time.time())

    def migrate(self) -> None:
        """Create or upgrade whatever the backend keeps items in."""
        return

    def refuse_new_relative_file(self) -> None:
        """Raise if the first use would create a file that depends on the working directory."""
        return

    def close(self) -> None:
        """Close idle connections. The backend can still be used afterwards."""
        return

    def needs_one_thread(self) -> bool:
        """Whether a run that begins on this thread must do all of its work there, in turn."""
        return False

    async def in_thread(self, call: Callable[[], T]) -> T:
        """Make a blocking call that only reads, without blocking the event loop."""
        return await asyncio.to_thread(call)

    async def call_from_async(self, call: Callable[..., T], connection: Any) -> T:
        """Make a blocking call, which takes `connection`, without blocking the event loop."""
        return await asyncio.to_thread(call, connection=connection)

    # Adding

    @abstractmethod
    def add(self, queue: str, new: Pieces, placement: Placement, connection: Any) -> Added:
        """Add items, in the transaction of `connection` if given."""

    def add_ready(self, queue: str, payload: bytes, priority: int, connection: Any) -> int | None:
        """Add one item with no other options, which a backend may do faster, and return its id."""
        return self.add(queue, [NewItems([payload])], Placement(priority), connection).item_id

    def cancel(self, queue: str, target: int | str, keep: float, connection: Any) -> int:
        """Cancel the item with this id or those with this key, and return how many there were."""
        return 0

    # Claiming and finishing

    @abstractmethod
    def claim(self, request: ClaimRequest) -> ClaimResult:
        """Lease the next ready items, highest priority first and then oldest first."""

    @abstractmethod
    def record(self, changes: Sequence[Change]) -> list[Recorded]:
        """Make the changes, in order, to the items that are still their holders'."""

    def record_and_claim(
        self, changes: Sequence[Change], requests: Sequence[ClaimRequest]
    ) -> tuple[list[Recorded], list[ClaimResult]]:
        """Do both for a runner, in one commit if the backend has transactions."""
        recorded = self.record(changes)
        results: list[ClaimResult] = []
        for request in requests:
            try:
                results.append(self.claim(request))
            except DatabaseError:
                if not (changes or results):
                    raise
                results.append(ClaimResult(more=True))  # The runner must hear what succeeded.
        return recorded, results

    @property
    def has_parallel_writers(self) -> bool:
        """Whether a runner can claim while one of its workers is writing."""
        return False

    def held_items(
        self, queue: str, token: int, running: list[int], lease_time: float
    ) -> list[ClaimedItem]:
        """Find what another process holds under `token`, including the `running` ids."""
        return []

    def unwanted(self, token: int, ids: list[int]) -> dict[int, bool]:
        """Which of these running items should stop, and for each whether it was cancelled.

        The others that should stop are those which are no longer leased under the token.
        """
        return {}

    # A worker's own transaction

    def expect_sessions(self) -> None:
        """The app has code that will write to its own tables in our transactions."""
        return

    def begin(self, timeout: float, label: int) -> WorkerTransaction:
        """Only for a backend with the feature `SESSION`. `label` is unique to the attempt."""
        raise SetupError(f"{self} has no transactions.")

    def begin_async(self, timeout: float, label: int) -> WorkerTransaction:
        """The same for an async function. Use it within `greenlets.run_sync`, or in a thread."""
        raise SetupError(f"{self} has no async transactions.")

    def commit(self, transaction: Any, changes: list[Change]) -> bool:
        """Commit it together with the changes, or raise `LeaseLost` or `ItemCancelled`.

        If it has written nothing, return False and leave the changes to the caller.
        """
        raise SetupError(f"{self} has no transactions.")

    def terminate(self, label: int) -> None:
        """Stop the query of a transaction whose process has died. The label is its session's."""
        return

    # Waiting for items

    @property
    def poll_interval(self) -> float:
        """The longest that an idle daemon goes without polling, in seconds."""
        return 0.5

    def open_queues(self, names: list[str]) -> dict[str, int]:
        """Get ready to poll these queues, and return when each last had a turn, if known."""
        return {}

    def poll(self, names: list[str]) -> dict[str, float]:
        """For those queues that may have items, the seconds until one can be claimed."""
        return dict.fromkeys(names, 0)

    def listen(self, notify: Callable[[list[str]], None], stopped: threading.Event) -> None:
        """Until `stopped`, call `notify` when there may be new items, with any queues known."""
        return

    # Looking and repairing

    @abstractmethod
    def counts(self, queue: str | None = None, since: int | None = None) -> dict[str, QueueCounts]:
        """Exact counts for one queue or for all, with the outcomes recorded `since` that moment."""

    def number_of_items(self, queue: str) -> int:
        return self.counts(queue).get(queue, QueueCounts()).queued

    def totals_by_minute(self, since: int, queue: str | None) -> dict[int, Totals]:
        return {}

    @abstractmethod
    def list_ids(self, queue: str, state: State, limit: int, offset: int) -> list[int]:
        """A page of queued items in about the order in which they run, or of the newest failed."""

    def find(self, queues: list[str] | None, wanted: Filter, limit: int) -> list[Found]:
        """The newest items that match, of these queues or of all that are not reserved."""
        return []

    def held_groups(self, queue: str, limit: int) -> list[HeldGroup]:
        """The ordered groups that a failed item holds, oldest item first."""
        return []

    @abstractmethod
    def failed_ids(self, queue: str, after: int, limit: int) -> list[int]:
        """The ids of failed items that are greater than `after`, in ascending order."""

    @abstractmethod
    def get_items(self, ids: list[int], cut: int | None = None) -> list[StoredItem]:
        """Those of `ids` that exist, in the same order, with `cut` bytes of payload at most."""

    @abstractmethod
    def retry_failed(self, queue: str, ids: list[int]) -> Retried:
        """Queue those of `ids` that are its failed items again."""

    @abstractmethod
    def delete(self, queue: str, ids: list[int], *, only_failed: bool = False) -> int:
        """Delete items whoever holds them, and return how many there were."""

    @abstractmethod
    def purge(self, queue: str) -> int:
        """Delete all of the queue's items that have not failed, and return how many."""

    def prune(self) -> bool:
        """Delete a few of the items that need no longer be kept. Return whether there were any."""
        return False

    @abstractmethod
    def pause(self, queue: str, duration: float) -> None:
        """Allow no claims for so many seconds from now. It may be infinite, and 0 resumes."""

    def create_queue(self, queue: str) -> None:
        """Make the queue show up in `counts` before it has items."""
        return

    def reset_queue(self, queue: str) -> None:
        """Forget the queue's pause, and what its limits have counted."""
        self.pause(queue, 0)
