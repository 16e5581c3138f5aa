"""Durations and moments as users give them, and as the tables hold them: in microseconds."""

from datetime import UTC, datetime, timedelta

from queue_service.errors import UsageError

Duration = float | timedelta

SECOND = 1_000_000
MINUTE = 60 * SECOND
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LONGEST = 100 * 366 * UNITS["d"]


def seconds(duration: Duration, what: str, *, positive: bool = False) -> float:
    """Check the argument called `what`, and return it in seconds."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UsageError(f"{what} is {duration!r}: give a number of seconds or a timedelta.")
    if not 0 <= value <= LONGEST or (positive and value == 0):
        least = "above 0" if positive else "from 0"
        raise UsageError(f"{what} is {duration!r}: give a duration {least} up to 100 years.")
    return float(value)


def parse_duration(text: str) -> float:
    """Read `90`, `90s`, `5m`, `2h` or `1d` as seconds."""
    typed = text.strip().lower()
    number, unit = (typed[:-1], typed[-1]) if typed[-1:] in UNITS else (typed, "s")
    try:
        return seconds(float(number) * UNITS[unit], "The duration")
    except ValueError:
        raise UsageError(f"{text!r} is not a duration: write it like 90, 90s, 5m or 2h.") from None


def micros(length: float) -> int:
    """Turn seconds into microseconds."""
    return round(length * SECOND)


def aware(moment: datetime, what: str) -> datetime:
    """Check that the argument called `what` names one instant."""
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise UsageError(
            f"{what} is {moment!r}: give a datetime with a time zone, such as datetime.now(UTC)."
        )
    return moment


def to_stamp(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def from_stamp(stamp: int) -> datetime:
    return _EPOCH + timedelta(0, 0, min(stamp, _LAST_STAMP))


_LAST_STAMP = to_stamp(datetime.max.replace(tzinfo=UTC))


def spoken(length: timedelta) -> str:
    """A duration for people: 40 ms, 12 s, 5 min, 3 h, 2 d."""
    total = max(0.0, length.total_seconds())
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if total >= 2 * size:
            return f"{total // size:.0f} {unit}"
    return f"{total:.0f} s" if total >= 1 else f"{total * 1000:.0f} ms"
