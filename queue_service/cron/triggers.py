"""A trigger says when a hook is due. Moments are microseconds on the database's clock.

`last` is the hook's last tick, or None if its trigger is new, as a changed `fingerprint` shows.
`due` gives the latest tick that has come since then, and `next_after` the first, even if past.
"""

import hashlib
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

from queue_service.schedule import Schedule
from queue_service.times import MINUTE, from_stamp, micros, to_stamp


class CronTrigger:
    each_run = False

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self.text = schedule, schedule.expression
        zone = schedule.timezone
        zone_text = str(zone)
        if not isinstance(zone, ZoneInfo | timezone):  # Its text may hold an address or a path.
            zone_text = str([zone.utcoffset(datetime(2025, month, 1)) for month in (1, 7)])
        self.fingerprint = hashlib.sha256(f"{self.text} {zone_text}".encode()).hexdigest()[:32]

    def due(self, last: int | None, now: int) -> int | None:
        tick = self._schedule.latest(self._start(last, now), from_stamp(now))
        return None if tick is None else to_stamp(tick)

    def next_after(self, last: int | None, now: int) -> int:
        return to_stamp(self._schedule.next_after(self._start(last, now)))

    def starts_anew(self, last: int, now: int) -> bool:
        return False

    def _start(self, last: int | None, now: int) -> datetime:
        return from_stamp(now - now % MINUTE - 1 if last is None else last)


class IntervalTrigger:
    """Advances from its due time, so that a crontab with the same period never just misses it.

    Without a period, it is due on each main cron run, and hourly in a daemon.
    """

    def __init__(self, period: float | None) -> None:
        self.each_run, self._period = period is None, max(1, micros(period or 3600))
        self.text = f"every {timedelta(microseconds=self._period)}" if period else "each cron run"
        # It omits the period, or two releases with different ones would keep resetting the hook.
        self.fingerprint = "Every" if period else "EachRun"

    def due(self, last: int | None, now: int) -> int | None:
        first = self.next_after(last, now)
        return None if first > now else now - (now - first) % self._period

    def next_after(self, last: int | None, now: int) -> int:
        if last is None:
            return now - now % MINUTE if self._period >= MINUTE else now
        return last + self._period - (0 if self._period % MINUTE else last % MINUTE)

    def starts_anew(self, last: int, now: int) -> bool:
        """Whether to forget the last tick, because the clock has been set back since."""
        return last - now > max(self._period, MINUTE)


Trigger = CronTrigger | IntervalTrigger
