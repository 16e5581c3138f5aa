"""The limits of one run, as its caller gives them."""

from dataclasses import dataclass
from math import inf

from queue_service.queues.names import check_integer

DEFAULT_THREADS, MOST_THREADS = 1, 1000
DEFAULT_TASKS, MOST_TASKS = 100, 10_000
HOOK_SLOTS = 32


@dataclass(frozen=True)
class RunOptions:
    #: No item starts after this time on the monotonic clock.
    deadline: float = inf
    items_limit: int | None = None
    threads: int = DEFAULT_THREADS
    tasks: int = DEFAULT_TASKS
    #: Whether to wait for new items, rather than end when nothing is ready.
    forever: bool = False

    def __post_init__(self) -> None:
        check_integer(self.threads, "threads", 1, MOST_THREADS)
        check_integer(self.tasks, "tasks", 1, MOST_TASKS)
        if self.items_limit is not None:
            check_integer(self.items_limit, "items_limit", 0)

    @property
    def slots(self) -> int:
        return self.threads + self.tasks + HOOK_SLOTS
