"""The `Backend` protocol over the methods of a user's subclass of `Queue`.

Runners and the admin code go through it. Everything else calls the subclass's methods directly.
"""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from time import monotonic
from typing import Any, NoReturn

from msgspec.structs import replace

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import (
    Action,
    Change,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    Outcome,
    Recorded,
    State,
    StoredError,
    StoredItem,
)
from queue_service.backends.threads import in_thread
from queue_service.errors import DatabaseUnavailable
from queue_service.times import to_stamp
from queue_service.tracebacks import describe, headline

#: One thread serves all of a runner's backends, so it waits only so many seconds for a subclass.
_CLAIM_WAIT, _RECORD_WAIT = 0.05, 2.0


def backend_for_operations(queue: Any, base: type[Any]) -> Backend:
    """Where to look for a queue's items. A subclass that lists its own failures keeps its own."""
    keeps_its_own = type(queue).failed_items is not base.failed_items
    return SubclassBackend(queue, claims_many=False) if keeps_its_own else queue.backend


class SubclassBackend(Backend):
    def __init__(self, queue: Any, claims_many: bool) -> None:
        self._queue = queue
        self._claims_many = claims_many
        #: The items that the subclass has handed out, by their claim's token and their number.
        self._held: dict[tuple[int, int], Any] = {}
        self._spare_numbers = itertools.count(-1, -1)
        self._claiming: Future[ClaimResult] | None = None
        self._applying: Future[bool] | None = None
        self._has_recorded = False
        #: When the latest pause that we asked for ends, on the monotonic clock.
        self._paused_until = 0.0

    def __str__(self) -> str:
        return f"the class {type(self._queue).__name__}"

    def claim(self, request: ClaimRequest) -> ClaimResult:
        """A claim that blocks goes on in its thread, and a later call delivers what it got."""
        if self._claiming is None:
            self._has_recorded = False
            self._claiming = in_thread(self._claim_now, request)
            wait([self._claiming], _CLAIM_WAIT)
        if not self._claiming.done():
            return ClaimResult(wait=_CLAIM_WAIT)
        claiming, self._claiming = self._claiming, None
        result = claiming.result()
        items, rest = result.items[: request.limit], result.items[request.limit :]
        if rest:
            self._claiming = Future()
            self._claiming.set_result(replace(result, items=rest))
        # What was recorded while it waited may have made an item ready.
        return replace(result, items=items, more=result.more or bool(rest) or self._has_recorded)

    def record(self, changes: Sequence[Change]) -> list[Recorded]:
        self._has_recorded = self._has_recorded or bool(changes)
        return [
            Recorded(
                sum(self._apply_in_time((change.token, n), change.outcome) for n in change.ids)
            )
            for change in changes
        ]

    def list_ids(self, queue: str, state: State, limit: int, offset: int) -> list[int]:
        if state != "failed":
            self.require(Feature.LISTING, queue)
        return [item.item_id for item in self._queue.failed_items()][::-1][offset:][:limit]

    def get_items(self, ids: list[int], cut: int | None = None) -> list[StoredItem]:
        failed = {item.item_id: item for item in self._queue.failed_items()}
        return [_stored(failed[item_id], cut) for item_id in ids if item_id in failed]

    def delete(self, queue: str, ids: list[int], *, only_failed: bool = False) -> int:
        return int(self._queue.discard_failed(*ids))

    def _claim_now(self, request: ClaimRequest) -> ClaimResult:
        result = ClaimResult(token=request.token, lease_time=request.lease_for(b""))
        try:
            with self._explaining():
                for item in self._claim(request.limit, result.lease_time):
                    if not result.items:  # The lease began at the end of a long poll.
                        result.asked_at = monotonic()
                    number = self._hold(result.token, item)
                    attempts = item.attempts - 1
                    result.items.append(
                        ClaimedItem(number, b"", attempts, 0, 0, item.key, 0, original=item)
                    )
            result.more = len(result.items) == request.limit
            if not result.items and result.asked_at < self._paused_until:
                result.paused_for = self._paused_until - result.asked_at
        except DatabaseUnavailable:
            if not result.items:
                raise
            result.more = True  # The items that it has leased must run. The next claim reports it.
        return result

    def _claim(self, limit: int, lease_time: float) -> Iterator[Any]:
        if self._claims_many:
            yield from self._queue.claim_items(limit, lease_time)
            return
        singles = (self._queue.claim_item(lease_time) for _ in range(limit))
        yield from itertools.takewhile(lambda item: item is not None, singles)

    def _hold(self, token: int, item: Any) -> int:
        """Logs and reports show this number, so it is the item's own id if that will do."""
        number = item.item_id
        if type(number) is not int or not 0 < number < 2**63 or (token, number) in self._held:
            number = next(self._spare_numbers)
        self._held[token, number] = item
        return number

    def _apply_in_time(self, key: tuple[int, int], outcome: Outcome) -> bool:
        """A call that hangs is not repeated beside itself. The next try waits for it first."""
        if self._applying is None or self._applying.done():
            self._applying = in_thread(self._apply, key, outcome)
            if wait([self._applying], _RECORD_WAIT).done:
                with self._explaining():
                    return self._applying.result()
        raise DatabaseUnavailable(f"The backend of {self._queue.name!r} does not answer.")

    def _apply(self, key: tuple[int, int], outcome: Outcome) -> bool:
        """Return whether the item was still ours. Only an answer of False says that it was not."""
        queue, item = self._queue, self._held.get(key)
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
                answer = queue.delete_item(item)
            case Action.RELEASE | Action.SUSPEND | Action.LAPSE:
                # The pause comes first, so that no other runner takes the item in between.
                if outcome.delay and not queue.stats().paused:
                    queue.pause(outcome.delay)
                    self._paused_until = monotonic() + outcome.delay
                answer = queue.release_item(item)
        del self._held[key]
        return answer is not False

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = headline(describe(error))
            message = f"The backend of {self._queue.name!r} failed: {cause}"
            raise DatabaseUnavailable(message) from error

    def _called_directly(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("Call the subclass's own method instead.")

    add = counts = failed_ids = retry_failed = purge = pause = _called_directly


def _stored(info: Any, cut: int | None) -> StoredItem:
    payload = info.json.encode()
    return StoredItem(
        *(info.item_id, info.queue, info.state, info.priority, info.attempts, info.key),
        created=to_stamp(info.created),
        moment=to_stamp(info.moment),
        size=len(payload),
        payload=payload[:cut],
        errors=[StoredError(e.attempt, to_stamp(e.at), e.text) for e in info.errors],
    )
