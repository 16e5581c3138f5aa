"""Lets a runner serve a user's subclass of `Queue`, through that subclass's own methods."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from queue_service.backends.base import Backend
from queue_service.backends.records import (
    Action,
    Change,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    new_token,
)
from queue_service.errors import DatabaseUnavailable
from queue_service.tracebacks import describe, headline


class SubclassBackend(Backend):
    def __init__(self, queue: Any, claims_many: bool) -> None:
        self._queue = queue
        self._claims_many = claims_many
        #: The items that the subclass has handed out. Its ids may be anything, so we number them.
        self._held: dict[int, Any] = {}
        self._numbers = itertools.count(1)

    def __str__(self) -> str:
        return f"the class {type(self._queue).__name__}"

    def claim(self, request: ClaimRequest) -> ClaimResult:
        result = ClaimResult(token=new_token(), lease_time=request.lease_time(b""))
        with self._explaining():
            for item in self._claim(request.limit, result.lease_time):
                number = next(self._numbers)
                self._held[number] = item
                result.items.append(
                    ClaimedItem(number, b"", item.attempts - 1, 0, 0, item.key, 0, item)
                )
        result.more = len(result.items) == request.limit
        return result

    def record(self, changes: Sequence[Change]) -> list[int]:
        with self._explaining():
            return [sum(self._apply(change, number) for number in change.ids) for change in changes]

    def _claim(self, limit: int, lease_time: float) -> list[Any]:
        if self._claims_many:
            return list(self._queue.claim_items(limit, lease_time))
        singles = (self._queue.claim_item(lease_time) for _ in range(limit))
        return list(itertools.takewhile(lambda item: item is not None, singles))

    def _apply(self, change: Change, number: int) -> bool:
        """Return whether the item was still ours. Only an answer of False says that it was not."""
        queue, outcome, item = self._queue, change.outcome, self._held.get(number)
        if item is None:  # An earlier try at these changes got this far before it failed.
            return True
        answer = None
        match outcome.action:
            case Action.RENEW:
                return queue.extend_lease(item, outcome.delay) is not False
            case Action.DONE:
                answer = queue.delete_item(item)
            case Action.RETRY:
                answer = queue.release_item(item, outcome.delay)
            case Action.FAIL:
                answer = queue.fail_item(item, outcome.error)
            case Action.REQUEUE:
                queue.create_item(item.data, delay=outcome.delay or None, key=item.key)
                queue.delete_item(item)
            case Action.RELEASE | Action.SUSPEND | Action.LAPSE:
                answer = queue.release_item(item)
                if outcome.delay and not queue.stats().paused:
                    queue.pause(outcome.delay)
        del self._held[number]
        return answer is not False

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = headline(describe(error))
            message = f"The backend of {self._queue.name!r} failed: {cause}"
            raise DatabaseUnavailable(message) from error

    def _only_for_runners(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("Everything but a runner calls the subclass's own methods.")

    add = counts = list_ids = failed_ids = get_items = _only_for_runners
    retry_failed = delete = purge = pause = _only_for_runners
