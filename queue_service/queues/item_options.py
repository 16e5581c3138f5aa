"""The options of `create_item`, `create_items` and `Task.using`, and those of `find_items`."""

from collections.abc import Callable
from datetime import datetime, timezone, tzinfo
from typing import Any, Generic, TypedDict, TypeVar

from queue_service.backends.records import STATES, Filter, Placement, Repeat, State
from queue_service.errors import UsageError
from queue_service.queues.names import check_integer, check_key
from queue_service.schedule import Schedule
from queue_service.times import Duration, aware, micros, seconds, to_stamp
from queue_service.tracebacks import storable

T = TypeVar("T")


class _SharedOptions(TypedDict, total=False):
    delay: Duration | None
    at: datetime | None
    priority: int
    replace: bool
    deadline: Duration | datetime | None
    repeat: str | Schedule | None
    #: A SQLAlchemy `Connection` or `Session` or, for the async methods, their async kinds.
    connection: Any


class ItemOptions(_SharedOptions, total=False):
    key: str | None
    group: str | None


class ItemsOptions(_SharedOptions, Generic[T], total=False):
    key: Callable[[T], str | None] | None
    group: Callable[[T], str | None] | None


def placement_of(
    zone: tzinfo,
    keep: float,
    /,
    *,
    delay: Duration | None = None,
    at: datetime | None = None,
    priority: int = 0,
    replace: bool = False,
    deadline: Duration | datetime | None = None,
    repeat: str | Schedule | None = None,
    key: object = None,
    group: object = None,
    connection: object = None,
) -> Placement:
    """`zone` is the service's, and `keep` is that of the queue's worker."""
    if delay is not None and at is not None:
        raise UsageError("Both delay and at are given. Give one of them.")
    if key is None and (replace or repeat is not None):
        option = "replace=True" if replace else "repeat="
        raise UsageError(f"{option} needs a key, by which the item is found again. Give key=.")
    deadline_at = deadline_after = None
    if isinstance(deadline, datetime):
        if repeat is not None:
            raise UsageError("A repeating item's deadline counts from each tick. Give a duration.")
        deadline_at = to_stamp(aware(deadline, "deadline"))
    elif deadline is not None:
        deadline_after = micros(seconds(deadline, "deadline", positive=True))
    return Placement(
        check_integer(priority, "priority", -(2**31), 2**31 - 1),
        0 if delay is None else micros(seconds(delay, "delay")),
        0 if at is None else to_stamp(aware(at, "at")),
        deadline_at,
        deadline_after,
        None if repeat is None else _repeat(repeat, zone),
        bool(replace),
        keep,
    )


def checked_filter(
    key: str | None, group: str | None, search: str | None, state: State | None
) -> Filter:
    if state is not None and state not in STATES:
        raise UsageError(f"state is {state!r}: give one of {', '.join(STATES)}.")
    return Filter(
        None if key is None else check_key(key),
        None if group is None else check_key(group, "The group"),
        None if search is None else storable(str(search)),
        STATES if state is None else (state,),
    )


def _repeat(repeat: str | Schedule, zone: tzinfo) -> Repeat:
    if not isinstance(repeat, str | Schedule):
        raise UsageError(f"repeat is {repeat!r}: give a Schedule, or an expression like '@daily'.")
    schedule = Schedule(repeat, zone) if isinstance(repeat, str) else repeat
    zone = schedule.timezone
    if isinstance(zone, timezone):
        return Repeat(schedule.expression, round(zone.utcoffset(None).total_seconds()))
    if not (name := getattr(zone, "key", None)):
        raise UsageError(
            f"The time zone {zone!r} has no name under which a repeating item could store it. Give"
            " a name, as in Schedule('0 9 * * *', 'Europe/Paris')."
        )
    return Repeat(schedule.expression, name)
