"""Payloads are JSON. Each is decoded again and compared, because encoders change data silently."""

import dataclasses
import math
import reprlib
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

import msgspec

from queue_service.errors import PayloadError, UsageError

DEFAULT_LIMIT = 2**20
#: How deep a payload may be nested. A worker can decode several times as much.
DEEPEST = 200
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b'[]{}"'))
_ABSENT = object()


def _encode_other(value: Any) -> Any:
    if hasattr(value, "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True))
    for plain in (str, int, float):
        if isinstance(value, plain):
            return plain.__str__(value) if plain is str else plain(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _decode_other(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(msgspec.json.encode(value))
    if kind is object:
        return value
    raise TypeError(f"{getattr(kind, '__name__', kind)} cannot be built from JSON")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode


class Codec:
    """Encodes and decodes the payloads of one type."""

    remedy = (
        "Use JSON values (string keys, finite numbers), or give the queue a type that describes it."
    )

    def __init__(self, kind: Any = None, limit: int = DEFAULT_LIMIT) -> None:
        self.kind = Any if kind is None else kind
        self.limit = limit
        try:
            decoder = msgspec.json.Decoder(self.kind, dec_hook=_decode_other)
        except (TypeError, NameError) as error:
            raise UsageError(f"Payloads cannot have the type {kind!r}: {error}.") from None
        #: Like `decode`, but it raises whatever the decoder does.
        self.parse: Callable[[bytes], Any] = decoder.decode

    def encode(self, value: Any, place: str | int = "data") -> bytes:
        """`place` names the value in errors. A number is its index among many."""
        try:
            payload = _encode(value)
            size = len(payload)
            fits = size <= self.limit and (size <= 2 * DEEPEST or not _is_too_deep(payload))
            if fits and (self.parse(payload) == value) is True:
                return payload
        except Exception:
            pass
        return self._encode_with_care(value, place if isinstance(place, str) else f"items[{place}]")

    def decode(self, payload: bytes, place: str = "data") -> Any:
        try:
            return self.parse(payload)
        except Exception as error:
            raise PayloadError(
                f"The payload cannot be read as {self.kind_name()}: {_reason(error, place)}."
            ) from None

    def _encode_with_care(self, value: Any, place: str) -> bytes:
        try:
            payload = _encode(value)
        except Exception as error:
            where = _first_unencodable(value, place)
            raise PayloadError(
                f"{where} cannot be stored: {_reason(error)}. {self.remedy}"
            ) from None
        if len(payload) > self.limit:
            raise PayloadError(
                f"{place} takes {len(payload):,} bytes, and the limit is {self.limit:,}. Store it"
                " elsewhere and enqueue its id, or raise max_payload."
            )
        if _is_too_deep(payload):
            raise PayloadError(f"{place} cannot be stored: {_TOO_DEEP}. Flatten it.")
        try:
            change = _first_change(value, self.parse(payload), place)
        except Exception as error:
            raise PayloadError(
                f"{place} does not fit {self.kind_name()}: {_reason(error, place)}."
            ) from None
        if change:
            raise PayloadError(f"{change}. {self.remedy}")
        return payload

    def kind_name(self) -> str:
        if self.kind is Any:
            return "JSON"
        return self.kind.__name__ if isinstance(self.kind, type) else str(self.kind)


def _is_too_deep(payload: bytes) -> bool:
    """Works on the JSON text, which is much quicker than walking through the value."""
    if not (_may_have_many(payload, b"[") or _may_have_many(payload, b"{")):
        return False
    if b"\\" in payload:
        payload = payload.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = payload.translate(*_AS_BRACKETS).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])  # without those in strings
    for levels_left in range(DEEPEST, 0, -1):
        if len(brackets) <= 2 * levels_left:
            return False
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return bool(brackets)


def _may_have_many(payload: bytes, bracket: bytes) -> bool:
    """Finding one byte is far quicker than counting it, so long text costs next to nothing."""
    first = payload.find(bracket)
    return first >= 0 and payload.count(bracket, first, payload.rfind(bracket) + 1) > DEEPEST // 2


def _reason(error: Exception, place: str = "data") -> str:
    if isinstance(error, RecursionError):
        return f"{_TOO_DEEP}, or contains itself"
    known = isinstance(error, msgspec.MsgspecError | TypeError | ValueError)
    return (str(error) if known else repr(error)).replace("`$", f"`{place}")[:500]


def _parts(value: Any) -> dict[str, Any] | None:
    """The members of a container, each under the text that selects it."""
    if isinstance(value, dict):
        return {f"[{key!r}]": member for key, member in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{place}]": member for place, member in enumerate(value)}
    names: Iterable[str]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
    else:
        names = getattr(type(value), "model_fields", getattr(value, "__struct_fields__", ()))
        names = [*names, *(getattr(value, "model_extra", None) or ())]
    return {f".{name}": getattr(value, name) for name in names} or None


def _first_unencodable(value: Any, place: str, depth: int = 0) -> str:
    for step, member in (_parts(value) or {}).items() if depth < 20 else ():
        try:
            _encode(member)
        except Exception:
            return _first_unencodable(member, place + step, depth + 1)
    return place


def _first_change(sent: Any, arrived: Any, place: str) -> str | None:
    """Describe the first difference that matters. A tuple may arrive as a list."""
    if (sent == arrived) is True:
        return None
    # In the repeated hour of a clock change, a datetime equals none in another zone.
    both_moments = isinstance(sent, datetime) and isinstance(arrived, datetime)
    if both_moments and sent.isoformat() == arrived.isoformat():
        return None
    sent_parts, arrived_parts = _parts(sent), _parts(arrived)
    alike = type(sent) is type(arrived) or any(
        isinstance(sent, kind) and isinstance(arrived, kind) for kind in (list | tuple, dict)
    )
    if sent_parts is None or arrived_parts is None or not alike:
        if isinstance(sent, float) and not math.isfinite(sent):
            return f"{place} is {sent}, which JSON cannot hold"
        return (
            f"{place} is the {type(sent).__name__} {reprlib.repr(sent)}, and would arrive as the"
            f" {type(arrived).__name__} {reprlib.repr(arrived)}"
        )
    if isinstance(sent, dict):
        pairs = ((f"[{key!r}]", sent[key], arrived.get(key, _ABSENT)) for key in sent)
    else:
        pairs = ((step, sent_parts[step], arrived_parts.get(step, _ABSENT)) for step in sent_parts)
    for step, before, after in pairs:
        if after is _ABSENT:
            return f"{place}{step} would not arrive under that key"
        if change := _first_change(before, after, place + step):
            return change
    return None
