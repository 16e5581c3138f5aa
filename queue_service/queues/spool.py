"""Reads an iterable of items to its end before anything is written, in flat memory.

So one bad item adds nothing, a retried transaction can start again, and an iterable that is an
open cursor on the same SQLite file cannot block our commit.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any, Self

import msgspec

from queue_service.backends.records import ADD_BYTES, ADD_ITEMS, NewItems, Placement
from queue_service.errors import SetupError, UsageError
from queue_service.queues.names import check_key
from queue_service.queues.payloads import Codec

KeyFunction = Callable[[Any], str | None]

_IN_MEMORY = 8 * 2**20


class Spool:
    def __init__(self, pieces: Iterator[NewItems]) -> None:
        self._pieces = pieces
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._lengths: list[int] = []
        #: Whether any of the items has no group.
        self.has_ungrouped = False

    def __enter__(self) -> Self:
        try:
            self._lengths = list(map(self._write, self._pieces))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[NewItems]:
        self._file.seek(0)
        for length in self._lengths:
            yield NewItems(*msgspec.msgpack.decode(self._file.read(length)))

    def _write(self, piece: NewItems) -> int:
        self.has_ungrouped |= not piece.groups
        try:
            length = self._file.write(msgspec.msgpack.encode(piece))
            self._file.flush()
        except OSError as error:
            raise SetupError(
                f"The items cannot be held in {tempfile.gettempdir()} ({error.strerror}), so none"
                " were added: make room there, or set TMPDIR."
            ) from None
        return length


def _is_iterable(items: Any) -> bool:
    return hasattr(items, "__iter__") or hasattr(items, "__getitem__")


def in_pieces(
    items: Iterable[Any],
    codec: Codec,
    key: KeyFunction | None,
    group: KeyFunction | None,
    placement: Placement,
) -> Iterator[NewItems]:
    if isinstance(items, str | bytes | bytearray | Mapping) or not _is_iterable(items):
        raise UsageError(
            f"items is a {type(items).__name__}: give a list or another iterable of payloads,"
            " or call create_item for one."
        )
    for name, given in (("key", key), ("group", group)):
        if given is not None and not callable(given):
            raise UsageError(f"{name} is {given!r}: for many items, give a function of the item.")
    payloads: list[bytes] = []
    named: list[tuple[str | None, str | None, bytes]] = []
    size = 0
    for place, value in enumerate(items):
        payload = codec.encode(value, place)
        size += len(payload)
        if payloads and (size > ADD_BYTES or len(payloads) == ADD_ITEMS):
            yield from _split(payloads, named, placement)
            payloads, named, size = [], [], len(payload)
        payloads.append(payload)
        if key or group:
            its_key, its_group = key and key(value), group and group(value)
            its_group = None if its_group is None else check_key(its_group, "The group")
            named.append((None if its_key is None else check_key(its_key), its_group, payload))
    if payloads:
        yield from _split(payloads, named, placement)


def _split(payloads: list[bytes], named: list[Any], placement: Placement) -> Iterator[NewItems]:
    """Yield runs of items that all have or all lack a key, and a group, in their order."""
    if not named:
        yield NewItems(payloads)
    for (no_key, no_group), run in groupby(named, lambda row: (row[0] is None, row[1] is None)):
        rows = list(run)
        if no_key and (placement.replace or placement.repeat):
            raise UsageError("replace=True and repeat= need a key, but the key function gave None.")
        if not no_key and len(by_key := {row[0]: row for row in rows}) < len(rows):
            if not placement.replace:  # The first item with a key wins. With replace, the last.
                by_key |= {row[0]: row for row in reversed(rows)}
            rows = list(by_key.values())
        keys, groups, chosen = map(list, zip(*rows, strict=True))
        yield NewItems(chosen, None if no_key else keys, None if no_group else groups)
