"""What it means for an item to contain a text, in any letter case."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from queue_service.backends.records import StoredError

#: An excerpt has this many characters on each side of the match.
_CONTEXT = 60


class Excerpt(NamedTuple):
    """The first match in an item, and the name of the field that has it."""

    field: str
    before: str
    text: str
    after: str


class TextSearch:
    def __init__(self, text: str) -> None:
        in_json = msgspec.json.encode(text).decode()[1:-1]
        self._pattern = re.compile(f"{re.escape(text)}|{re.escape(in_json)}", re.IGNORECASE)

    def excerpt(
        self, key: str | None, group: str | None, payload: bytes, errors: Iterable[StoredError]
    ) -> Excerpt | None:
        fields = [("data", payload.decode(errors="replace")), ("key", key), ("group", group)]
        fields += reversed([("error", error.text) for error in errors])
        for field, text in fields:
            if text and (match := self._pattern.search(text)):
                start, end = max(0, match.start() - _CONTEXT), match.end() + _CONTEXT
                before = "…" * (start > 0) + text[start : match.start()]
                after = text[match.end() : end] + "…" * (end < len(text))
                return Excerpt(field, before, match[0], after)
        return None
