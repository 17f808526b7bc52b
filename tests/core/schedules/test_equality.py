"""A stored timetable is compared with ours by its slots, and not by its spelling."""

import pytest

from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.schedules.schedule import DropReason, Schedule
from aioleader._core.schedules.timetable import make_timetable

NEW_YEAR = 1_798_761_600_000  # 2027
YEAR = 365 * 86_400_000


def rule(cron, tz="UTC"):
    return {"cron": cron, "tz": tz}


def plan_a_year_later(stored, ours):
    timetable = make_timetable(ours.get("cron"), ours.get("every"), ours.get("tz"))
    schedule = Schedule(timetable, "all", attempts=1, too_late=0)
    return schedule.plan(ScheduleRecord(rule=stored, through=NEW_YEAR), NEW_YEAR + YEAR)


EQUAL = [
    (rule("0 9 * * mon-fri"), rule("00 09 * * MON-FRI")),
    (rule("0 9 * * mon-fri"), rule("0 0 9 * 1-12 5,4,1-3")),
    (rule("0 0 * * 0"), rule("0 0 * * 7")),
    (rule("0 0 * * SUN"), rule("@weekly")),
    (rule("0 0 1-31 * mon"), rule("@daily")),
    (rule("0 0 L 1 *"), rule("0 0 31 1,2 *")),
    (rule("0 0 * * 1#1"), rule("0 0 1-7 * +mon")),
    (rule("*/15 9 * * *", "Europe/Berlin"), rule("0,15,30,45 9 * * *", "Europe/Berlin")),
    (rule("0 9 * * *"), rule("0 9 * * *", "Etc/UTC")),
    (rule("0 9 * * *", "GMT"), rule("0 9 * * *", None)),
    (rule("0 9 * * *", "Asia/Calcutta"), rule("0 9 * * *", "Asia/Kolkata")),
    (rule("0 9 * * *", "US/Eastern"), rule("0 9 * * *", "America/New_York")),
    (rule("0 9 * * *", "Europe/Paris"), rule("0 9 * * *", "Europe/Berlin")),
    ({"every": 300}, {"every": 300.0}),
    ({"every": 300}, rule("*/5 * * * *")),
    (rule("0 0 * * *"), {"every": 86400}),
    # Commit 1837843 stored these spellings, with the meanings on the right.
    (rule("0 9 * * MON/2"), rule("0 9 * * mon,wed,fri,sun")),
    (rule("0 3 */10 * sun"), rule("0 3 */10 * +sun")),
    (rule("*/90 * * * *"), rule("@hourly")),
    (rule("0 9 * * *", "EST"), rule("0 9 * * *", "Etc/GMT+5")),
]


@pytest.mark.parametrize(("stored", "ours"), EQUAL, ids=str)
def test_an_equal_timetable_loses_no_slot_and_keeps_its_stored_spelling(stored, ours):
    step = plan_a_year_later(stored, ours)
    assert (step.dropped, step.record.attempt, step.record.rule) == (None, 1, stored)


DIFFERENT = [
    (rule("0 9 * * *"), rule("1 0 9 * * *")),
    (rule("0 9 * * mon"), rule("0 9 1-31 * mon")),
    (rule("0 0 L 2 *"), rule("0 0 28 2 *")),
    (rule("0 0 * * 5L"), rule("0 0 * * 5#4")),
    (rule("0 3 */10 * sun"), rule("0 3 1-31/10 * sun")),
    (rule("0 9 * * *"), rule("0 9 * * *", "Europe/London")),
    # These two have the same offsets, and change their clocks at other hours of the same days.
    (rule("0 1 * * *", "America/Havana"), rule("0 1 * * *", "America/New_York")),
    ({"every": 420}, rule("*/7 * * * *")),
    ({"every": 7}, {"every": 11}),
    ({"every": 86400}, rule("@daily", "Asia/Tokyo")),
    *(
        (garbled, rule("* * * * *"))
        for garbled in [{}, rule([]), rule("x"), rule("* * * * *", "Mars"), {"every": -1}]
    ),
]


@pytest.mark.parametrize(("stored", "ours"), DIFFERENT, ids=str)
def test_another_timetable_starts_from_now(stored, ours):
    step = plan_a_year_later(stored, ours)
    assert (step.dropped.reason, step.record.through) == (DropReason.CHANGED, NEW_YEAR + YEAR)
    assert step.record.rule != stored
