"""Checks of names, keys and numbers, so that every database stores them as they are given."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from queue_service.backends.records import RESERVED
from queue_service.errors import UsageError

#: The columns hold 255 characters. Names leave room for the prefixes of reserved queues.
LONGEST_NAME, LONGEST_KEY = 200, 255


def check_name(name: Any, what: str) -> str:
    checked = _check_text(name, what, LONGEST_NAME)
    if checked.startswith(RESERVED):
        raise UsageError(f"{what} {name!r} starts with {RESERVED!r}, which is reserved. Rename it.")
    return checked


def check_key(key: Any, what: str = "The key") -> str:
    if type(key) is str and key.isascii() and 0 < len(key) <= LONGEST_KEY and "\0" not in key:
        return key
    return _check_text(key, what, LONGEST_KEY)


def check_integer(value: Any, what: str, least: int, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise UsageError(f"{what} is {value!r}: give a whole number from {least:,} to {most:,}.")
    return int(value)


def _check_text(text: Any, what: str, longest: int) -> str:
    if not isinstance(text, str) or not text:
        raise UsageError(f"{what} is {text!r:.80}: give a string that is not empty.")
    if len(text) > longest:
        raise UsageError(
            f"{what} {text[:40]!r}... has {len(text):,} characters, and the limit is {longest}."
            " Shorten it, or use a hash of it."
        )
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise UsageError(f"{what} {text!r} holds a NUL or a lone surrogate. Remove it.")
    return str.__str__(text)  # the plain value of an enum member


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that match a pattern such as `mail.*`. A name that is there stands for itself."""
    return [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
