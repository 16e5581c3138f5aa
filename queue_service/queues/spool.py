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

from queue_service.backends.records import ADD_BYTES, ADD_ITEMS, NewItems
from queue_service.errors import SetupError, UsageError
from queue_service.queues.names import check_key
from queue_service.queues.payloads import Codec

KeyFunction = Callable[[Any], str | None]

_IN_MEMORY = 8 * 2**20


class Spool:
    def __init__(self, items: Iterable[Any], codec: Codec, key: KeyFunction | None) -> None:
        if isinstance(items, str | bytes | bytearray | Mapping) or not _is_iterable(items):
            raise UsageError(
                f"items is a {type(items).__name__}: give a list or another iterable of payloads,"
                " or call create_item for one."
            )
        if key is not None and not callable(key):
            raise UsageError(f"key is {key!r}: for many items, give a function of the item.")
        self._pieces = _pieces(iter(items), codec, key)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._lengths: list[int] = []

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


def _pieces(items: Iterator[Any], codec: Codec, key: KeyFunction | None) -> Iterator[NewItems]:
    payloads: list[bytes] = []
    keys: list[str | None] = []
    size = 0
    for place, value in enumerate(items):
        payload = codec.encode(value, place)
        size += len(payload)
        if payloads and (size > ADD_BYTES or len(payloads) == ADD_ITEMS):
            yield from _split(payloads, keys)
            payloads, keys, size = [], [], len(payload)
        payloads.append(payload)
        if key:
            keys.append(None if (item_key := key(value)) is None else check_key(item_key))
    if payloads:
        yield from _split(payloads, keys)


def _split(payloads: list[bytes], keys: list[Any]) -> Iterator[NewItems]:
    """Runs of items with keys and without, in order. Of twins, the first is kept."""
    if not keys:
        yield NewItems(payloads)
        return
    for unkeyed, run in groupby(zip(keys, payloads, strict=True), lambda pair: pair[0] is None):
        if unkeyed:
            yield NewItems([payload for _, payload in run])
        else:
            distinct: dict[str, bytes] = {}
            for key, payload in run:
                distinct.setdefault(key, payload)
            yield NewItems(list(distinct.values()), list(distinct))
