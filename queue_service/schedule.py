"""Cron expressions, with the meaning that crontab(5) gives them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from queue_service.errors import UsageError
from queue_service.times import aware

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
#: A range of weekdays that ends on Sunday. cronsim takes that for 0, which is before its start.
_UP_TO_SUNDAY = re.compile(r"\b(?!sun|0+-)(\w+)-(?:sun|0+)\b(?=\S*$)", re.IGNORECASE)
_HELP = "Write five fields (minute, hour, day, month, weekday), as in '0 9 * * 1-5', or @daily."


def zone_of(timezone: str | tzinfo) -> tzinfo:
    if isinstance(timezone, tzinfo) and hasattr(timezone, "localize"):
        # A pytz zone keeps one offset, whatever date it is put on.
        timezone = getattr(timezone, "zone", None) or timezone
    if isinstance(timezone, tzinfo):
        return timezone
    try:
        return ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise UsageError(
            f"{timezone!r} is not a known time zone. Give a name like 'UTC' or 'Europe/Paris'."
        ) from None


class Schedule:
    def __init__(self, expression: str, timezone: str | tzinfo = "UTC") -> None:
        self.expression = " ".join(str(expression).split())
        self.timezone = zone_of(timezone)
        fields = _MACROS.get(self.expression.lower(), self.expression)
        self._fields = _UP_TO_SUNDAY.sub(r"\1-7", fields)
        if len(self._fields.split()) != 5:
            raise UsageError(f"The schedule {expression!r} is malformed. {_HELP}")
        try:
            next(CronSim(self._fields, datetime.now(self.timezone)))
        except CronSimError as error:
            raise UsageError(
                f"The schedule {expression!r} is malformed or can never fire: {error}. {_HELP}"
            ) from None
        except StopIteration:
            raise UsageError(f"The schedule {expression!r} can never fire. {_HELP}") from None

    def __repr__(self) -> str:
        return f"Schedule({self.expression!r}, {str(self.timezone)!r})"

    def next_after(self, moment: datetime) -> datetime:
        """The first tick that is later than `moment`, in the schedule's zone."""
        start = aware(moment, "moment").astimezone(UTC)
        # In the repeated hour of a clock change, cronsim can step back: compare in UTC.
        ticks = CronSim(self._fields, start.astimezone(self.timezone))
        return next(tick for tick in ticks if tick.astimezone(UTC) > start)

    def latest(self, after: datetime, until: datetime) -> datetime | None:
        """The last tick that is later than `after` and no later than `until`."""
        # cronsim's reverse=True would miss a tick in the repeated hour of a clock change.
        after, until, span = after.astimezone(UTC), until.astimezone(UTC), timedelta(minutes=1)
        while True:  # look back ever further, so that a long downtime costs few steps
            start, found = max(after, until - span), None
            while (tick := self.next_after(found or start)).astimezone(UTC) <= until:
                found = tick
            if found or start == after:
                return found
            span *= 2
