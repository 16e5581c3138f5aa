"""Keeps a spreadsheet from running a CSV cell as a formula, in a way that can be undone.

A spreadsheet that expects another separator ignores our quotes. So a formula could begin after any
separator or line end within a cell, as well as at its start.
"""

import re

_START = r"(?:^|(?<=[,;\t\r\n]))"
#: Apostrophes are passed over, so one that the user typed gets another in front, and survives.
_FORMULA = r"(?=(?:[^\S\t\r\n]|[\"'])*[=+\-@\uff1d\uff0b\uff0d\uff20])"
_UNSAFE = re.compile(rf"{_START}{_FORMULA}|^(?='*[\t\r])")
_ESCAPED = re.compile(rf"{_START}'{_FORMULA}|^'(?='*[\t\r])")


def escape(text: str) -> str:
    return _UNSAFE.sub("'", text)


def unescape(text: str) -> str:
    return _ESCAPED.sub("", text)
