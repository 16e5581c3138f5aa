"""What a run did."""

from dataclasses import dataclass, field

#: A run remembers this many problems, however many there were.
KEPT_PROBLEMS = 10


@dataclass
class Report:
    processed: int = 0
    retried: int = 0
    #: Items and batches that failed for good.
    failed: int = 0
    hooks_run: int = 0
    hooks_failed: int = 0
    #: A line for each of the first failures.
    problems: list[str] = field(default_factory=list)
    #: How many items started, and the seconds of its budget that each queue used.
    started: int = field(default=0, repr=False)
    spent: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return not (self.failed or self.hooks_failed)

    def add(self, other: "Report") -> None:
        self.processed += other.processed
        self.retried += other.retried
        self.failed += other.failed
        self.hooks_run += other.hooks_run
        self.hooks_failed += other.hooks_failed
        self.started += other.started
        self.spent |= other.spent
        self.problems += other.problems[: KEPT_PROBLEMS - len(self.problems)]
