"""Failures, grouped by their last error, so that one outage is one line."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from queue_service.backends.records import StoredItem
from queue_service.operations.contents import backend_of
from queue_service.queues.queue import pages_of
from queue_service.service import QueueService
from queue_service.times import from_stamp
from queue_service.tracebacks import headline

_GAP = "…"
#: A word with a digit or an @ differs from item to item: an id, an address or a time. The name of
#: the exception and the number of a status do not.
_WORD = re.compile(
    r"(?P<fixed>^[\w.]+:(?: [45]\d\d\b)?|\b(?:HTTP|HTTP Error|Errno|status|code)[ :=]+\d{1,5}\b)"
    r"|[\w@+-]+(?:\.[\w@+-]+)*",
    re.IGNORECASE,
)
_VARYING = re.compile(r"[\d@]")
#: So does the path of a URL or a file, which may hold a name. The host of a URL does not.
_PATH = re.compile(r"""(://[^\s/'"]*|(?<![^\s'"(=]))/[^\s'")]+""")


@dataclass
class Cause:
    #: What `cause_of` gives for these failures.
    pattern: str
    #: Their error, or the pattern if their errors differ.
    text: str
    latest: datetime
    count: int = 0


def causes(service: QueueService, queue: str, ids: list[int]) -> list[Cause]:
    """The causes of these failures of one queue, the most common first."""
    backend, found = backend_of(service.queue(queue)), dict[str, Cause]()
    for some in pages_of(ids):
        for item in backend.get_items(some, cut=0):
            if item.state != "failed":
                continue
            line, pattern, moment = _last_error(item), cause_of(item), from_stamp(item.moment)
            cause = found.setdefault(pattern, Cause(pattern, line, moment))
            cause.count, cause.latest = cause.count + 1, max(cause.latest, moment)
            if line != cause.text:
                cause.text = pattern
    return sorted(found.values(), key=lambda cause: (cause.count, cause.latest), reverse=True)


def cause_of(item: StoredItem) -> str:
    """The line that names the item's last error, without the words that are particular to it."""
    return _pattern(_last_error(item))


def fixed_part(pattern: str) -> str:
    """A text that all errors of this pattern contain."""
    return max(pattern.split(_GAP), key=len)


def _last_error(item: StoredItem) -> str:
    return headline(item.errors[-1].text) if item.errors else ""


@lru_cache(maxsize=1024)
def _pattern(line: str) -> str:
    line = _PATH.sub(rf"\1/{_GAP}", line)
    return _WORD.sub(lambda w: _GAP if not w["fixed"] and _VARYING.search(w[0]) else w[0], line)
