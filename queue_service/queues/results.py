"""What a worker returned, on its way to the backend and back."""

from collections.abc import Iterator
from math import inf
from time import monotonic
from typing import Any

from queue_service.errors import ItemFailed, PayloadError
from queue_service.queues.item import NOT_STORED, ItemInfo
from queue_service.queues.payloads import Codec
from queue_service.times import Duration, seconds
from queue_service.tracebacks import headline, storable

#: Someone who waits for a result looks again after a tenth of the time so far, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.01


def encode_result(codec: Codec, value: Any) -> bytes:
    """A value that cannot be stored must not run the work again, so the reason is stored."""
    try:
        return codec.encode(value, "The result")
    except PayloadError as error:
        return NOT_STORED + storable(str(error)).encode()
    except Exception as error:
        return NOT_STORED + f"Describing the result raised {type(error).__name__}.".encode()


def result_of(item: ItemInfo) -> Any:
    about = f"Item {item.item_id} of {item.queue!r}"
    if item.state != "done":
        cause = f": {headline(item.error)}" if item.error else "."
        verb = "was cancelled" if item.state == "cancelled" else item.state
        raise ItemFailed(f"{about} {verb}{cause}", item.state, item.error)
    if item.result_error:
        raise PayloadError(f"{about} is done, but has no result. {item.result_error}")
    return item.result


def pauses(timeout: Duration | None) -> Iterator[float]:
    """Yield the pause before each look at an item, starting with none, until the time is up."""
    began = monotonic()
    end = inf if timeout is None else began + seconds(timeout, "timeout")
    yield 0
    while (now := monotonic()) < end:
        yield min(max((now - began) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE, end - now)
