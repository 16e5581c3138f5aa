"""One process's share of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import inf

from queue_service.queues.names import check_integer
from queue_service.runner.board import Beacon, Board, Cause
from queue_service.runner.process_health import ProcessHealth
from queue_service.runner.report import Report

DEFAULT_TASKS = 100
HOOK_SLOTS = 32


class Milestone(Enum):
    RECOVERED = auto()  # the casualties are settled
    QUEUES_OPEN = auto()  # the hooks have had their head start


@dataclass(frozen=True)
class Casualty:
    """A claim whose process is gone."""

    beacon: Beacon
    cause: Cause
    #: How the process ended, as in "was killed by SIGKILL".
    ending: str
    #: For how long the item had been running.
    length: float


@dataclass
class Shift:
    #: On the monotonic clock. No item starts after it.
    deadline: float = inf
    items_limit: int | None = None
    threads: int = 1
    tasks: int = DEFAULT_TASKS
    #: Wait for new items rather than end when nothing is ready.
    forever: bool = False
    #: A supervisor enforces the timeouts.
    supervised: bool = False
    #: It takes over from a process that ended early, and whose work is in `report`.
    relief: bool = False
    casualties: list[Casualty] = field(default_factory=list)
    report: Report = field(default_factory=Report)
    tell: Callable[[Report | Milestone], None] = lambda _: None

    def __post_init__(self) -> None:
        check_integer(self.threads, "threads", 1, 1000)
        check_integer(self.tasks, "tasks", 1, 10_000)
        if self.items_limit is not None:
            check_integer(self.items_limit, "items_limit", 0)

    @cached_property
    def board(self) -> Board:
        # Twice over: finished claims stay up until they are recorded.
        return Board(2 * (self.threads + self.tasks + HOOK_SLOTS))

    @cached_property
    def health(self) -> ProcessHealth:
        return ProcessHealth(replaceable=self.supervised)

    def check_health(self, error: BaseException | None = None) -> bool:
        """Return whether the process can go on. If not, it starts no more items."""
        if self.health.check(error):
            self.board.retire()
        return not self.health.problem

    def publish(self, progress: Report) -> None:
        self.report.add(progress)
        self.tell(progress)
