"""A sample of the walk in `walk.py`, which `nox -s soak` runs for every zone."""

import random
from datetime import UTC, datetime

import pytest

from aioleader._core.schedules.timetable import make_timetable
from tests.core.schedules.walk import FIXED_TIMES, INTERVALS, ZONES, changes, check

# These change by half an hour, at midnight, by two hours, at 02:45, and backwards in spring.
UNUSUAL_ZONES = {
    "Australia/Lord_Howe": ["*/20 0 * * *", "*/15 2 * * *", "0 2 * * *", "30 1 * * *"],
    "America/Santiago": ["0 */6 * * 0", "0 0 * * 0", "30 23 * * sat"],
    "Antarctica/Troll": ["0-59 1-2 * * *", "45 0-23 * * *"],
    "Pacific/Chatham": ["0 3 * * *", "0 * * * *"],
    "Africa/Casablanca": ["0,15,45 0-3 * * *"],
}


@pytest.mark.parametrize("zone", UNUSUAL_ZONES)
def test_the_slots_are_right_where_the_clocks_change_in_an_unusual_way(zone):
    # A year that is past, because a later edition of tzdata may abolish a change that is to come.
    hours = changes(zone, int(datetime(2024, 1, 1, tzinfo=UTC).timestamp()), years=1)
    assert sum(check(zone, hour, UNUSUAL_ZONES[zone]) for hour in hours) > 0


@pytest.mark.parametrize("seed", range(8))
def test_the_slots_are_right_in_a_sample_of_zones(seed):
    chance = random.Random(seed)
    while not (hours := changes(zone := chance.choice(ZONES), years=1)):
        pass
    expressions = chance.sample(list(INTERVALS), 2) + chance.sample(list(FIXED_TIMES), 6)
    assert check(zone, chance.choice(hours), expressions) > 0


@pytest.mark.parametrize(
    ("start", "slots"),
    [
        ("2027-03-27T12:00Z", ["03-28 03:00:00+02:00", "03-29 02:30:15+02:00"]),
        ("2027-10-30T12:00Z", ["10-31 02:30:15+02:00", "11-01 02:30:15+01:00"]),
    ],
)
def test_a_fixed_time_with_seconds_runs_once_on_the_days_the_clocks_change(start, slots):
    timetable = make_timetable("15 30 2 * * *", None, "Europe/Zurich")
    first = timetable.after(int(datetime.fromisoformat(start).timestamp()) * 1000)
    assert [str(timetable.as_datetime(at))[5:] for at in (first, timetable.after(first))] == slots


def test_a_slot_that_is_months_away_has_the_offset_of_its_own_day():
    timetable = make_timetable("30 2 * 3,7 0L", None, "Europe/Zurich")
    moment, slots = int(datetime.fromisoformat("2027-01-01T00:00Z").timestamp()) * 1000, []
    for _ in range(3):
        slots.append(str(timetable.as_datetime(moment := timetable.after(moment))))
    assert slots == [
        "2027-03-28 03:00:00+02:00",
        "2027-07-25 02:30:00+02:00",
        "2028-03-26 03:00:00+02:00",
    ]
