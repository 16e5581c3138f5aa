"""The claims that one thread runs in turn. After the first come its followers, from other queues.

The thread takes them from the front of a deque, and the loop may take followers from the back.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from time import monotonic

from queue_service.runner.claim_sizes import LONGEST_CLAIM_TIME
from queue_service.runner.executor import Executor
from queue_service.runner.slot_claim import SlotClaim

ClaimToRun = tuple[Executor, SlotClaim]


class SlotWork:
    def __init__(self, first: ClaimToRun, followers: Sequence[ClaimToRun] = ()) -> None:
        self.claims = [claim for _, claim in (first, *followers)]
        self._first, self._followers = first, deque(followers)
        self._uncounted = len(self.claims)
        self._slow_at = monotonic() + LONGEST_CLAIM_TIME

    def __iter__(self) -> Iterator[ClaimToRun]:
        yield self._first
        with suppress(IndexError):
            while True:
                yield self._followers.popleft()

    @property
    def finished(self) -> bool:
        return all(claim.finished for claim in self.claims)

    @property
    def is_slow(self) -> bool:
        return monotonic() > self._slow_at

    def count_out(self) -> bool:
        """The loop has seen that one more claim has finished. Return whether it was the last."""
        self._uncounted -= 1
        return not self._uncounted

    def skip_followers(self) -> None:
        """Those that have not begun finish with no item started, and so are given back."""
        with suppress(IndexError):
            while True:
                self._followers.pop()[1].finish()
