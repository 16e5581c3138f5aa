"""Errors as they are stored and printed: short, valid text, with no SQL parameters.

An exception is the user's object. Any of its methods may raise, and its chain may be circular or
very long, so the standard library's formatting is used only for the frames.
"""

import re
import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy.exc import StatementError

LONGEST_ERROR = 8 * 1024
#: Under half of that, so that cutting a long error never removes its last exception's name.
_LONGEST_MESSAGE = 3500
_MOST_SHOWN, _MOST_SEARCHED = 10, 1000
_GAP = "\n[...]\n"
_CAUSE = "\n\nThe exception above caused this one:\n\n"
_CONTEXT = "\n\nThis exception was raised while the one above was handled:\n\n"
_MEMBER = "\n\nThe group holds this exception:\n\n"
_OUR_CODE = str(Path(__file__).parent)
_PARAMETERS = re.compile(r"^\[parameters: .*", re.MULTILINE)
#: Where servers quote the values of a statement in their own messages.
_QUOTED_VALUES = re.compile(
    r"\n(?:DETAIL|CONTEXT|LINE \d+): .*|(?<=Duplicate entry )'.*'(?= for key)"
    r"|(?<=value: )'.*'(?= for column)|(?<=: )\".*\"$",
    re.DOTALL,
)


def describe(error: BaseException) -> str:
    """The traceback from the first frame of the user's code on. It never raises."""
    try:
        values = [value for other in related(error) for value in _quoted_values(other)]
        return storable(_with_related(error, set(), values))
    except (RecursionError, MemoryError):
        return type(error).__name__


def headline(text: str) -> str:
    """The line of a stored error that names its last exception."""
    if text.endswith("-" * 36):  # a group in Python's own format, as release 0.1 stored it
        text = re.sub(r"(?m)^ +(\| |\+.*\n?)", "", text)
    for separator in (_CAUSE, _CONTEXT, _MEMBER):
        text = text.rpartition(separator)[2]
    last = text.rpartition('\n  File "')[2].splitlines()
    lines = last[1:] if '\n  File "' in text else last
    return next((line for line in lines if line[:1].strip()), "".join(last[-1:]))[:300]


def storable(text: str, limit: int = LONGEST_ERROR) -> str:
    """Valid UTF-8 of at most `limit` bytes. Of a long text, the start and the end are kept."""
    encoded = str.encode(text, errors="backslashreplace")
    if len(encoded) <= limit:
        return encoded.decode()
    half = (limit - len(_GAP)) // 2
    return encoded[:half].decode(errors="ignore") + _GAP + encoded[-half:].decode(errors="ignore")


def related(error: BaseException) -> Iterator[BaseException]:
    """The exception, and the nearest of its causes, contexts and members."""
    found, seen = [error], {id(error), id(None)}
    for one in islice(found, _MOST_SEARCHED):
        yield one
        for other in (_field(one, "__cause__"), _field(one, "__context__"), *_members(one)):
            if id(other) not in seen:
                seen.add(id(other))
                found.append(other)


def _with_related(error: BaseException, shown: set[int], values: list[str]) -> str:
    def can_show(other: BaseException | None) -> bool:
        return other is not None and id(other) not in shown and len(shown) < _MOST_SHOWN

    shown.add(id(error))
    text = _attempt(lambda: _frames(error), "") + _message(error, values)
    for member in _members(error):
        while len(shown) >= _MOST_SHOWN - 1 and (inner := _members(member)):
            member = inner[0]  # there is room for one more, which must not be a group
        if can_show(member):
            text += _MEMBER + _with_related(member, shown, values)
    earlier, separator = _field(error, "__cause__"), _CAUSE
    if earlier is None and not _field(error, "__suppress_context__"):
        earlier, separator = _field(error, "__context__"), _CONTEXT
    return _with_related(earlier, shown, values) + separator + text if can_show(earlier) else text


def _frames(error: BaseException) -> str:
    frames = _field(error, "__traceback__")
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_CODE):
        frames = frames.tb_next
    lines = traceback.format_tb(frames, limit=-40)
    return "".join(["Traceback (most recent call last):\n", *lines]) if lines else ""


def _message(error: BaseException, values: list[str]) -> str:
    """A message may quote another error's, so the `values` of all related errors are hidden."""
    kind = type(error)
    text = _attempt(lambda: f"{kind.__module__}.{kind.__qualname__}", "Exception")
    text = text.removeprefix("builtins.").removeprefix("__main__.")
    text += _attempt(lambda: f": {error!s}", ": <its str() failed>").removesuffix(": ")
    text += _attempt(lambda: "\n".join(["", *getattr(error, "__notes__", [])[:100]]), "")
    text = _PARAMETERS.sub("[parameters hidden]", text)
    for value in values:
        text = text.replace(value, "[values hidden]")
    return storable(text.rstrip(), _LONGEST_MESSAGE)


def _quoted_values(error: Any) -> list[str]:
    is_wrapped = issubclass(type(error), StatementError)
    if not (is_wrapped or _attempt(lambda: type(error).__module__, "") == "django.db.utils"):
        return []
    quoted = _QUOTED_VALUES.findall(_attempt(lambda: f"{error.orig if is_wrapped else error}", ""))
    # List each value whole and then line by line, because a message may quote only some lines.
    return [part for one in quoted for part in (one.strip(), *one.splitlines()[:100]) if part]


def _members(error: BaseException) -> Any:
    is_group = issubclass(type(error), BaseExceptionGroup)
    return _field(error, "exceptions", BaseExceptionGroup)[:_MOST_SHOWN] if is_group else ()


def _field(error: BaseException, name: str, base: type = BaseException) -> Any:
    """What the interpreter has stored, whatever a subclass has put in its place."""
    return vars(base)[name].__get__(error)


def _attempt(make: Callable[[], str], otherwise: str) -> str:
    try:
        return make()
    except BaseException:
        return otherwise
