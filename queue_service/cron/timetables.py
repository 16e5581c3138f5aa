"""When a hook is due. Moments are microseconds on the database's clock."""

import hashlib
from abc import ABC, abstractmethod
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

from queue_service.cron.schedule import Schedule
from queue_service.times import MINUTE, SECOND, from_stamp, micros, to_stamp

_HOUR = 60 * MINUTE


class Timetable(ABC):
    #: For people. It also tells a changed timetable from the one that was stored.
    text: str
    zone = ""

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.text} {self.zone}".encode()).hexdigest()[:32]

    @abstractmethod
    def due(self, last: int | None, now: int) -> int | None:
        """The latest tick that has come since `last`, which is None for a new timetable."""

    @abstractmethod
    def next_after(self, last: int | None, now: int) -> int:
        """The first tick that is not yet fired. It may be in the past."""

    def starts_anew(self, last: int, now: int) -> bool:
        """Whether to forget the last tick, because the clock has been set back since."""
        return False


class Scheduled(Timetable):
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        zone = schedule.timezone
        self.text, self.zone = schedule.expression, str(zone)
        if not isinstance(zone, ZoneInfo | timezone):  # its text may hold an address or a path
            self.zone = str([zone.utcoffset(datetime(2025, month, 1)) for month in (1, 7)])

    def due(self, last: int | None, now: int) -> int | None:
        tick = self._schedule.latest(from_stamp(self._start(last, now)), from_stamp(now))
        return None if tick is None else to_stamp(tick)

    def next_after(self, last: int | None, now: int) -> int:
        return to_stamp(self._schedule.next_after(from_stamp(self._start(last, now))))

    @staticmethod
    def _start(last: int | None, now: int) -> int:
        return now - now % MINUTE - 1 if last is None else last


class Every(Timetable):
    """Advances from its due time, so that a crontab with the same period never just misses it."""

    def __init__(self, length: float) -> None:
        self._period = max(1, micros(length))
        self.text = f"every {timedelta(microseconds=self._period)}"

    @property
    def fingerprint(self) -> str:
        """A new period goes on from the last tick, or two releases would keep starting anew."""
        return type(self).__name__

    def due(self, last: int | None, now: int) -> int | None:
        first = self.next_after(last, now)
        return None if first > now else now - (now - first) % self._period

    def next_after(self, last: int | None, now: int) -> int:
        if last is None:
            return now - now % MINUTE if self._period >= MINUTE else now
        return last + self._period - (0 if self._period % MINUTE else last % MINUTE)

    def starts_anew(self, last: int, now: int) -> bool:
        return last - now > max(self._period, MINUTE)


class EachRun(Every):
    """Due on each main cron run. A daemon has no runs, and fires it an hour after the last."""

    def __init__(self) -> None:
        super().__init__(_HOUR / SECOND)
        self.text = "each cron run"
