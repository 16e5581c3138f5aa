from datetime import UTC, datetime, timedelta

import pytest
import pytz
from dateutil import tz
from hypothesis import given
from hypothesis import strategies as st

from queue_service import Schedule, UsageError

FRIDAY = "01-01T12:00"
NEW_YORK = "America/New_York"


def at_nine(*days):
    return [f"01-{day:02} 09:00 UTC" for day in days]


@pytest.mark.parametrize(
    ("expression", "zone", "start", "expected"),
    [
        ("0 9 * * 0", "UTC", FRIDAY, at_nine(3, 10)),
        ("0 9 * * 7", "UTC", FRIDAY, at_nine(3, 10)),
        ("0 9 * * SUN", "UTC", FRIDAY, at_nine(3, 10)),
        ("0 9 * * 1-5", "UTC", FRIDAY, at_nine(4, 5)),
        ("0 9 13 * fri", "UTC", FRIDAY, at_nine(8, 13, 15)),
        ("0 9 * * mon-fri/2", "UTC", FRIDAY, at_nine(4, 6, 8)),
        ("0 12 * * *", "UTC", FRIDAY, ["01-02 12:00 UTC"]),
        ("@weekly", "UTC", FRIDAY, ["01-03 00:00 UTC"]),
        ("30 2 * * *", NEW_YORK, "03-13T17:00", ["03-14 03:00 EDT", "03-15 02:30 EDT"]),
        ("30 1 * * *", NEW_YORK, "11-06T16:00", ["11-07 01:30 EDT", "11-08 01:30 EST"]),
        ("30 1 * * *", NEW_YORK, "11-07T06:10", ["11-08 01:30 EST"]),
        (
            "*/15 * * * *",
            NEW_YORK,
            "11-07T05:40",
            ["11-07 01:45 EDT", "11-07 01:00 EST", "11-07 01:15 EST"],
        ),
    ],
)
def test_ticks_have_crontabs_meaning(expression, zone, start, expected):
    schedule, moment = Schedule(expression, zone), datetime.fromisoformat(f"2027-{start}Z")
    ticks = [f"{(moment := schedule.next_after(moment)):%m-%d %H:%M %Z}" for _ in expected]
    assert ticks == expected


@pytest.mark.parametrize(
    "expression",
    ["", "* * * *", "* * * * * *", "61 * * * *", "0 0 30 2 *", "0 0 31 4,6 *", "@reboot", 5],
)
def test_a_schedule_that_is_malformed_or_can_never_fire_is_refused(expression):
    with pytest.raises(UsageError, match="five fields"):
        Schedule(expression)


def test_bad_zones_and_naive_moments_are_refused():
    for zone in ("Mars/Olympus", "../etc", "", "Europe"):
        with pytest.raises(UsageError, match="time zone"):
            Schedule("@daily", zone)
    with pytest.raises(UsageError, match="time zone"):
        Schedule("@daily").next_after(datetime(2027, 1, 1))


SCHEDULES = st.builds(
    Schedule,
    st.builds(
        "{} {} * * {}".format,
        st.sampled_from(["0", "30", "*/20", "5,45"]),
        st.sampled_from(["*", "1", "2", "0-3", "*/6"]),
        st.sampled_from(["*", "sun", "1-5"]),
    ),
    st.sampled_from(["UTC", NEW_YORK, "Europe/London", "Australia/Lord_Howe"]),
)
NEAR_CLOCK_CHANGES = st.builds(
    lambda day, seconds: datetime.fromisoformat(f"2027-{day}T00:00Z") + timedelta(seconds=seconds),
    st.sampled_from(["03-13", "03-27", "04-03", "10-02", "10-30", "11-06"]),
    st.integers(0, 2 * 86400),
)


@given(SCHEDULES, NEAR_CLOCK_CHANGES, st.integers(0, 86400))
def test_looking_back_finds_the_tick_that_stepping_forward_reaches(schedule, start, seconds):
    until, last, tick = start + timedelta(seconds=seconds), None, start
    while (following := schedule.next_after(tick).astimezone(UTC)) <= until:
        assert following > tick
        last = tick = following
    latest = schedule.latest(start, until)
    assert (latest and latest.astimezone(UTC)) == last


@pytest.mark.parametrize(
    ("weekdays", "same_as"),
    [
        *(("sat-sun", "6,0"), ("6-0", "6,0"), ("MON-SUN", "*"), ("mon-sun/2", "1,3,5,0")),
        *(("tue,fri-sun", "2,5,6,0"), ("0-0", "0"), ("sun-sun", "0"), ("7-0", "0")),
    ],
)
def test_a_range_of_weekdays_may_end_on_sunday(weekdays, same_as):
    given, expected = Schedule(f"0 9 * * {weekdays}"), Schedule(f"0 9 * * {same_as}")
    for day in range(1, 9):
        moment = datetime(2027, 1, day, tzinfo=UTC)
        assert given.next_after(moment) == expected.next_after(moment)


def test_a_day_field_that_starts_with_a_star_must_match_with_the_weekday():
    assert Schedule("0 9 */2 * mon").next_after(datetime(2027, 1, 1, tzinfo=UTC)).day == 11


@pytest.mark.parametrize("expression", ["0 9 * * *", "30 1,2 * * *", "*/30 * * * *", "* 1 * * sun"])
@pytest.mark.parametrize("start", ["03-12", "11-05"])
@pytest.mark.parametrize(
    "zone",
    [pytz.timezone(NEW_YORK), tz.gettz(NEW_YORK), tz.tzstr("EST5EDT,M3.2.0,M11.1.0")],
    ids=["pytz", "tzfile", "tzstr"],
)
def test_ticks_are_the_same_whatever_the_zone_object(zone, start, expression):
    given, expected = Schedule(expression, zone), Schedule(expression, NEW_YORK)
    moment = datetime.fromisoformat(f"2027-{start}T00:00Z")
    for _ in range(200):
        tick = given.next_after(moment).astimezone(UTC)
        moment = expected.next_after(moment).astimezone(UTC)
        assert tick == moment
