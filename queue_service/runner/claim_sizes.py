"""Works out from each worker's measured speed how many items fill one slot's time."""

from collections import deque
from collections.abc import Hashable, Sequence

from queue_service.backends.records import COMMITTED, Outcome

#: A slot works for this many seconds, and then starts nothing until its outcomes are recorded.
CLAIM_TIME = 0.02
#: Items that commit their own ends leave nothing to record, so a claim of them may last this long.
LONGEST_CLAIM_TIME = 0.1
LARGEST_CLAIM = 2000
#: A worker that has not run yet is taken to be as slow as the slowest of so many that last did.
_SAMPLE = 8


class ClaimSizes:
    """With `may_guess`, a worker takes part in guessing the speed of those that have not run."""

    def __init__(self) -> None:
        self._measured: dict[Hashable, int] = {}
        self._first_sizes = deque([1], _SAMPLE)

    def of(self, worker: Hashable, *, may_guess: bool) -> int:
        return self._measured.get(worker) or (min(self._first_sizes) if may_guess else 1)

    def note(
        self, worker: Hashable, outcomes: Sequence[Outcome], duration: float, *, may_guess: bool
    ) -> None:
        share_to_record = 1 - outcomes.count(COMMITTED) / len(outcomes)
        seconds = CLAIM_TIME / max(share_to_record, CLAIM_TIME / LONGEST_CLAIM_TIME)
        # It aims a little low, so that few items are claimed only to be given back. One more fits,
        # because the last item need only start in time.
        size = 1 + int(0.8 * seconds * len(outcomes) / max(duration, 1e-9))
        if may_guess and worker not in self._measured:
            self._first_sizes.append(size)
        self._measured[worker] = size
