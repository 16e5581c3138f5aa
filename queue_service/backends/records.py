"""The values that pass to and from a backend.

Every moment is an integer: microseconds since 1970 on the backend's clock.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, IntEnum, auto
from time import monotonic
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

State = Literal["waiting", "delayed", "leased", "failed", "done", "cancelled", "expired"]
STATES: tuple[State, ...] = get_args(State)
#: An item in one of the last three states is kept for a while. Their order here is stored.
QUEUED_STATES, KEPT_STATES = STATES[:3], STATES[4:]

#: Hooks, batches and updates run as items of queues whose names start with this.
RESERVED = "qs:"
HOOK_QUEUES = f"{RESERVED}hook:"
#: Totals are kept for this many minutes.
KEPT_MINUTES = 24 * 60
#: An item keeps the errors of this many attempts: its first, and the latest.
KEPT_ERRORS = 100
#: The moment at which a pause with no end ends.
FOREVER = 2**62
#: The most items and bytes that a backend is given to add in one piece.
ADD_ITEMS, ADD_BYTES = 5000, 2**20
#: MySQL takes statements of 16 MB, in which a payload travels at twice its size.
LARGEST_PAYLOAD = 6 * 2**20
#: The most payload that one claim brings into memory, unless one item alone is larger.
CLAIM_BYTES = 8 * 2**20


# Adding


class Repeat(NamedTuple):
    expression: str
    #: The zone's name, or its fixed offset in seconds.
    zone: str | int


class Placement(NamedTuple):
    """When new items run. `delay` and `deadline_after` are in microseconds."""

    priority: int = 0
    delay: int = 0
    at: int = 0
    deadline_at: int | None = None
    deadline_after: int | None = None
    repeat: Repeat | None = None
    replace: bool = False
    #: The seconds for which the queue's worker keeps items, for those that `replace` cancels.
    keep: float = 0

    @property
    def is_default(self) -> bool:
        """Whether the items are ready at once, and have no option but their priority."""
        return self == Placement(self.priority, keep=self.keep)

    def deadline_for(self, due: int) -> int | None:
        return self.deadline_at if self.deadline_after is None else due + self.deadline_after


class NewItems(NamedTuple):
    """Payloads to add and, if they have keys, one distinct key for each. So too for groups."""

    payloads: list[bytes]
    keys: list[str] | None = None
    groups: list[str] | None = None


class Added(NamedTuple):
    number: int
    #: The item's id, if exactly one was added.
    item_id: int | None


# Claiming


class Rate(NamedTuple):
    """At most `limit` starts in any span of `period` microseconds."""

    limit: int
    period: int


class Limits(NamedTuple):
    """What a worker allows across all hosts."""

    concurrency: int | None = None
    rate: Rate | None = None
    #: The most leases at a time in each group, and whether a group's items run in order.
    per_group: int | None = None
    ordered: bool = False


NO_LIMITS = Limits()


class Suspicion(IntEnum):
    """Whether an item may kill the process that runs it. Any but NONE makes it a suspect."""

    NONE = 0
    LAPSED = 1  # Its last holder vanished, because of this item or another.
    CRASHED_BEFORE = 2  # It has killed a process, and is due another attempt.
    DIED_ALONE = 3  # Its last holder vanished while running nothing else, so it was the cause.


class Suspects(Enum):
    """What a claim does with a suspect at the head of the queue. It stops before any other."""

    LEAVE = auto()
    ISOLATE = auto()  # Take only it, and store that it runs alone in its process.
    TAKE = auto()  # Take only it, although it will run beside other items.


class FannedOut(NamedTuple):
    batch_id: int
    #: None of its items was enqueued before this moment.
    since: int


def new_token() -> int:
    """A random number of 63 bits, which proves that a lease is its holder's."""
    return int.from_bytes(os.urandom(8)) >> 2 | 1 << 62


class ClaimRequest(msgspec.Struct):
    queue: str
    limit: int
    #: The lease's length in seconds, or a function that gives it from the first item's payload.
    lease_time: float | Callable[[bytes], float]
    limits: Limits = NO_LIMITS
    #: How many slots will share the items.
    slots: int = 1
    #: Whether the items go to one call, and the seconds that too few of them wait for more.
    is_chunk: bool = False
    max_wait: float = 0
    #: If set, only items that this batch has fanned out are claimed.
    batch: FannedOut | None = None
    #: A claim by hand counts as an attempt at once, and takes suspects like any other item.
    by_hand: bool = False
    suspects: Suspects = Suspects.LEAVE
    #: The ids of items that must not be claimed, because they are still running in this process.
    running: frozenset[int] = frozenset()
    #: If set, the only item that may be claimed.
    item_id: int | None = None
    #: Whether to store that the queue has had a turn, so that the next run starts with another.
    starts_turn: bool = False
    #: The `resume_point` of this runner's last claim on the queue.
    resume_point: Any = None
    #: The seconds for which the worker keeps items, for those that the claim finds expired.
    keep: float = 0
    #: Requests for other queues, whose items may run on the same slot if these are too few for it.
    #: A backend is free to ignore them.
    followers: Sequence["ClaimRequest"] = ()
    #: The lease's token. The beanstalkd backend changes some of its bits.
    token: int = msgspec.field(default_factory=new_token)

    def lease_for(self, payload: bytes) -> float:
        return self.lease_time(payload) if callable(self.lease_time) else self.lease_time


class ClaimedItem(msgspec.Struct, gc=False):
    id: int
    payload: bytes
    #: How many attempts it has used before this one.
    attempts: int
    #: Its `Suspicion`. Within a backend, it may have further bits.
    flags: int
    created: int
    key: str | None
    size: int
    #: A number that stands for its group. A queue that has no groups leaves it out.
    group: int | None = None
    #: The largest chunk in which it may run, if an earlier chunk of it did not succeed.
    chunk_limit: int | None = None
    #: The `Item` that a subclass of `Queue` returned. It takes the place of the payload.
    original: Any = None

    @property
    def ids(self) -> list[int]:
        """The items that one call for it works on. A runner's chunk has several."""
        return [self.id]


def attempt_label(token: int, item_id: int) -> int:
    """The number that stands for this attempt's transaction."""
    return token ^ item_id


class ClaimResult(msgspec.Struct):
    items: list[ClaimedItem] = []
    token: int = 0
    #: The lease's length in seconds, its end, and a time on the monotonic clock before it began.
    lease_time: float = 0
    expire: int = 0
    asked_at: float = msgspec.field(default_factory=monotonic)
    #: Whether asking again at once may bring more items.
    more: bool = False
    #: The seconds until it is worth asking again, if that is known, and until a pause ends.
    wait: float | None = None
    paused_for: float | None = None
    #: Whether the claim came to a suspect, and whether that is the one item in `items`.
    met_suspect: bool = False
    isolated: bool = False
    #: Whatever the backend wants to be reminded of in the next request.
    resume_point: Any = None
    #: The results for the first few of the request's followers. Each of them has items.
    followers: list["ClaimResult"] = []


# Recording outcomes


class Action(Enum):
    DONE = auto()
    COMMITTED = auto()  # It is done, and its worker's own transaction has removed it already.
    RETRY = auto()  # Store the error, and make it ready after the delay.
    FAIL = auto()  # Store the error, and keep it as failed.
    REQUEUE = auto()  # Send it to the back of its queue.
    RELEASE = auto()  # Give it back. It keeps its place.
    SPLIT = auto()  # Give it back, to run in a chunk of half the size.
    SUSPEND = auto()  # Give it back, and pause its queue for the delay, if there is one.
    LAPSE = auto()  # End its lease, and make it a suspect.
    RENEW = auto()  # It is still running. Make its lease end after the delay.
    REPORT = auto()  # Store its progress.
    LOST = auto()  # Do nothing, because it is someone else's now.


#: The share of an item's work that is done, and a message about it.
Progress = tuple[float, str]


class Outcome(msgspec.Struct, frozen=True, eq=False, gc=False):
    action: Action
    #: In seconds.
    delay: float | None = None
    #: The error of a failed attempt, and that attempt's number.
    error: str = ""
    attempt: int = 0
    #: Whether the attempt killed or blocked its process, so that the next must run alone too.
    isolate: bool = False
    #: The queue that a requeued item goes to, if that is another.
    move_to: str | None = None
    #: What the worker of a done item returned, if that is kept and is not None.
    result: bytes | None = None
    progress: Progress | None = None
    #: Whether the transaction of its chunk has stored it already.
    is_stored: bool = False

    @property
    def succeeded(self) -> bool:
        return self.action is Action.DONE or self.action is Action.COMMITTED


DONE = Outcome(Action.DONE)
COMMITTED = Outcome(Action.COMMITTED)
RELEASED = Outcome(Action.RELEASE)
#: The item is given back before its worker has seen it. Tell it from `RELEASED` with `is`.
NOT_STARTED = Outcome(Action.RELEASE)
LAPSED = Outcome(Action.LAPSE)
LOST = Outcome(Action.LOST)


class Change(NamedTuple):
    """An outcome for those of these items that are still leased under `token`."""

    queue: str
    token: int
    ids: list[int]
    outcome: Outcome
    #: Whether it comes from a caller of `claim_item`, and not from a runner.
    by_hand: bool = False
    #: The seconds for which a runner has been at work on them.
    duration: float = 0
    #: The seconds for which done items are kept, and their results by id.
    keep: float = 0
    results: Mapping[int, bytes] = {}
    #: Whether the items of a group must end in order, and one that does not succeed holds it.
    ordered: bool = False


class Recorded(NamedTuple):
    """What became of one change. Items that it does not mention were no longer the holder's."""

    #: How many items got the outcome.
    applied: int
    #: The ids of those that ended as cancelled instead.
    cancelled: Sequence[int] = ()
    #: The ids of those that another transaction has locked. The runner must try them again.
    locked: Sequence[int] = ()


# Looking


class StoredError(msgspec.Struct, frozen=True):
    attempt: int
    moment: int
    text: str


class StoredItem(NamedTuple):
    id: int
    queue: str
    state: State
    priority: int
    attempts: int
    key: str | None
    created: int
    #: When it fell due, will be due, loses its lease or ended, according to its state.
    moment: int
    #: The whole payload's size. `payload` is shorter if it was cut.
    size: int
    payload: bytes
    errors: list[StoredError]
    due: int | None = None
    group: str | None = None
    deadline: int | None = None
    repeat: Repeat | None = None
    progress: Progress | None = None
    #: It is shorter than `result_size` if it was cut.
    result: bytes | None = None
    result_size: int = 0
    #: Of a leased item: the process that has it, if that is known, and whether it was cancelled.
    runner: str | None = None
    cancelling: bool = False
    #: When it ended or, if it has not, when it was enqueued, replaced or retried by hand. It is 0
    #: if the backend does not know.
    since: int = 0


class Found(NamedTuple):
    """Enough of an item to tell later whether it is still as it was seen."""

    id: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    queue: str
    state: State
    since: int

    @classmethod
    def of(cls, item: StoredItem) -> "Found":
        since = item.since or (item.errors[-1].moment if item.errors else 0)
        return cls(item.id, item.queue, item.state, since)


class Filter(NamedTuple):
    key: str | None = None
    group: str | None = None
    #: Text in the payload, the key or the errors, in any letter case.
    search: str | None = None
    states: tuple[State, ...] = STATES
    #: Whether `search` looks at the group too.
    search_groups: bool = False
    #: Only repeating items, which are always queued.
    repeating: bool = False
    #: Only ids below this one.
    before: int = 2**63 - 1


class Retried(NamedTuple):
    number: int
    #: How many of them added no item, because one with the same key was queued.
    merged: int = 0


class HeldGroup(NamedTuple):
    """An ordered group that waits until someone retries or discards this failed item."""

    queue: str
    group: str
    item_id: int


class Totals(NamedTuple):
    """How many outcomes of each kind runners have recorded in some span of time."""

    processed: int = 0
    retried: int = 0
    failed: int = 0


class QueueCounts(msgspec.Struct):
    waiting: int = 0
    delayed: int = 0
    leased: int = 0
    failed: int = 0
    oldest_due: int | None = None
    paused_until: int = 0
    recent: Totals = Totals()
    done: int = 0
    cancelled: int = 0
    expired: int = 0
    held_groups: int = 0

    @property
    def queued(self) -> int:
        return self.waiting + self.delayed + self.leased
