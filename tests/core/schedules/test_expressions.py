"""Each form of a cron expression gets its usual meaning, or a refusal that says what to write."""

import re
import zoneinfo
from datetime import UTC, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioleader import ConfigurationError
from aioleader._core.schedules.timetable import make_timetable, read_timetable

NEW_YEAR = 1_798_761_600_000  # Friday, 1 January 2027.


def next_slots(timetable, count, pattern):
    moment, slots = NEW_YEAR, []
    for _ in range(count):
        moment = timetable.after(moment)
        slots.append(timetable.as_datetime(moment).strftime(pattern))
    return " ".join(slots)


def refusal(cron, tz=None):
    with pytest.raises(ConfigurationError) as caught:
        make_timetable(cron, None, tz)
    return str(caught.value)


@pytest.mark.parametrize(
    ("cron", "pattern", "slots"),
    [
        ("23 0-23/2 * * *", "%H:%M", "00:23 02:23 04:23"),
        ("*/45 * * * *", "%H:%M", "00:45 01:00 01:45"),
        ("*/60 * * * *", "%H:%M", "01:00 02:00"),
        ("5/20 * * * *", "%H:%M", "00:05 00:25 00:45 01:05"),
        ("1-2,58-59 0 * * *", "%d.%M", "01.01 01.02 01.58 01.59 02.01"),
        ("? ? ? ? ?", "%H:%M", "00:01 00:02"),
        ("*/20 * * * * *", "%M:%S", "00:20 00:40 01:00"),
        ("0 */24 * * *", "%d.%H", "02.00 03.00"),
        ("30 4 1,15 * 5", "%m-%d", "01-01 01-08 01-15 01-22 01-29 02-01 02-05"),
        ("0 9 1-7 * +mon", "%m-%d", "01-04 02-01 03-01 04-05"),
        ("0 9 ? * 1", "%d", "04 11"),
        ("0 9 15 * ?", "%m-%d", "01-15 02-15"),
        ("0 0 9 ? * MON#2", "%m-%d", "01-11 02-08"),
        ("0 0 9 * * 1", "%d", "04 11"),
        ("0 0 9 ? * 0,6", "%d", "02 03 09"),
        ("0 9 */1 * mon", "%d", "04 11"),
        ("0 9 */10 * *", "%m-%d", "01-01 01-11 01-21 01-31 02-01"),
        ("0 9 * * SAT-SUN", "%d", "02 03 09 10"),
        ("0 9 * * 5-0", "%d", "01 02 03 08"),
        ("0 9 * * 5-7", "%d", "01 02 03 08"),
        ("0 9 * * mon-sun", "%d", "01 02 03 04 05 06 07"),
        ("0 9 * * sun-sun", "%d", "03 10"),
        ("0 9 * * */2", "%d", "02 03 05 07 09"),
        ("0 9 * * TUE/2", "%d", "02 05 07 09"),
        ("0 9 * * Tues,thursday", "%d", "05 07 12"),
        ("0 9 1 feb-April,Sept *", "%m", "02 03 04 09 02"),
        ("0 9 1 */3 *", "%m", "01 04 07 10"),
        ("0 9 31 * *", "%m", "01 03 05"),
        ("0 9 29 2 *", "%Y", "2028 2032"),
        ("0 9 29 2 +sun", "%Y", "2032 2060 2088 2128"),
        ("0 9 L * *", "%m-%d", "01-31 02-28"),
        ("0 9 LW * *", "%m-%d", "01-29 02-26 03-31"),
        ("0 9 * * 5L", "%m-%d", "01-29 02-26"),
        ("@hourly", "%d.%H:%M", "01.01:00 01.02:00"),
        ("@midnight", "%d.%H:%M", "02.00:00 03.00:00"),
        ("@weekly", "%d.%H:%M", "03.00:00 10.00:00"),
        ("@monthly", "%m-%d.%H", "02-01.00 03-01.00"),
        ("@annually", "%Y-%m-%d", "2028-01-01 2029-01-01"),
        ("CRON_TZ=Asia/Tokyo 0 6 * * *", "%d.%H%z", "02.06+0900"),
    ],
)
def test_a_form_has_its_usual_meaning(cron, pattern, slots):
    assert next_slots(make_timetable(cron, None, None), len(slots.split()), pattern) == slots


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("@DAILY", "0 0 * * *"),
        ("@daily\n", "0 0 * * *"),
        ("@yearly", "0 0 1 1 *"),
        ("\ufeff 0\t9  * * *\r\n", "0 9 * * *"),
        ("0\xa09\u2009* * *\u200b", "0 9 * * *"),
        ('"0 9 * * *"', "0 9 * * *"),
        ("'@daily'\n", "0 0 * * *"),
        ("\u201c0 9 * * *\u201d", "0 9 * * *"),
        ("`0 9 * * *`", "0 9 * * *"),
        ("0 9\u201317 * * mon\u2014fri", "0 9-17 * * mon-fri"),
        ("0 9 \u2217 \uff0a 1\u22125", "0 9 * * 1-5"),
        ("\uff10 \uff19 * * 1\uff0c3", "0 9 * * 1,3"),
        ("0 9 * * 1, 3", "0 9 * * 1,3"),
        ("0, 30 9 - 17 * * MON , FRI", "0,30 9-17 * * MON,FRI"),
        ("* / 5 * * * *", "*/5 * * * *"),
    ],
    ids=ascii,
)
def test_an_expression_as_people_type_it_is_stored_as_the_clean_one(typed, clean):
    assert make_timetable(typed, None, None).rule == {"cron": clean, "tz": "UTC"}


@pytest.mark.parametrize(
    ("cron", "tz", "stored"),
    [
        ("@daily", "europe/berlin", "Europe/Berlin"),
        ("@daily", ' "Europe/Berlin"\n', "Europe/Berlin"),
        ("@daily", "America/New York", "America/New_York"),
        ("@daily", ZoneInfo("Europe/Berlin"), "Europe/Berlin"),
        ("@daily", "utc", "UTC"),
        ("@daily", "Z", "UTC"),
        ("@daily", UTC, "UTC"),
        ("TZ=Asia/Tokyo @daily", None, "Asia/Tokyo"),
        ('CRON_TZ="Asia/Tokyo"\n0 0 * * *\n', "Asia/Tokyo", "Asia/Tokyo"),
    ],
    ids=ascii,
)
def test_a_zone_as_people_type_it_is_stored_under_its_name(cron, tz, stored):
    rule = make_timetable(cron, None, tz).rule
    assert (rule["cron"], rule["tz"].lower()) == ("0 0 * * *", stored.lower())
    assert read_timetable(rule) is not None


@pytest.mark.parametrize(
    ("cron", "offers"),
    [
        ("0 3 */10 * sun", ["0 3 1-31/10 * sun", "0 3 1-31/10 * +sun"]),
        ("0 3 1 * */2", ["0 3 1 * 0-7/2", "0 3 1 * +0-7/2"]),
        ("0 3 */100,1-7 * MON", ["0 3 1,1-7 * MON", "0 3 1,1-7 * +MON"]),
        ("0 3 1,* * MON", ["0 3 1,1-31 * MON", "0 3 1,1-31 * +MON"]),
        ("0 0 9 1-7 * MON", ["0 9 1-7 * MON", "0 0 9 1-7 * +MON"]),
        ("0 0 9 ? * 2-6", ["0 0 9 ? * MON-FRI", "0 0 9 ? * TUE-SAT"]),
        ("0 15 10 ? * 6#3", ["0 15 10 ? * FRI#3", "0 15 10 ? * SAT#3"]),
        ("0 0 12 1/1 * ? *", ["0 0 12 1/1 * ?"]),
        ("0 15 10 ? * 6L 2027-2030", ["0 15 10 ? * FRIL"]),
        ("0 12 * * ? *", ["0 12 * * ?"]),
        ("cron(0 18 ? * 2-6 *)", ["0 18 ? * MON-FRI"]),
        ("30 2 * * * /usr/bin/backup --all", ["30 2 * * *"]),
        ("30 2 * * 1 root backup", ["30 2 * * 1"]),
        ("30 2 * * * # Every night.", ["30 2 * * *"]),
        ("0 30 2 * * * Europe/Berlin", ["0 30 2 * * *"]),
        ("@daily backup", ["@daily"]),
    ],
)
def test_a_refusal_offers_expressions_that_are_accepted(cron, offers):
    assert re.findall("'(.*?)'", refusal(cron).partition(" is wrong: ")[2]) == offers
    for offer in offers:
        make_timetable(offer, None, None)


@pytest.mark.parametrize(
    ("cron", "remedy"),
    [
        ("0 9 * * MON/2", "MON,WED,FRI,SUN, with or without SUN"),
        ("0 22-2 * * *", "write 22-23,0-2"),
        ("0 9 * * FRI-MON", "write 5-7,0-1"),
        ("0 9 1 NOV-FEB *", "write 11-12,1-2"),
        ("*/90 * * * *", "means only 0: write that, or give the interval in seconds as every="),
        ("0 */48 * * *", "every="),
        ("0 9-17/30 * * *", "means only 9"),
        ("0 0 */45 * *", "every="),
        ("0 0 * * */14", "every="),
        ("*/0 * * * *", "write 1 or more"),
        ("H/15 * * * *", "choose a number"),
        ("0 H(0-7) * * *", "choose a number"),
        ("0~30 * * * *", "choose a number"),
        ("0 9 15W * *", "check run.due"),
        ("0 9 L-3 * *", "check run.due"),
        ("0 9 L/2 * *", "check run.due"),
        ("0 12 * * ? 2027", "check run.due.year"),
        ("0 9 * * L", "write 0 to 7 or SUN to SAT"),
        ("0 9 * * 1#6", "write 0 to 7 or SUN to SAT"),
        ("0 9 * * 1,", "write 0 to 7 or SUN to SAT"),
        ("60 * * * *", "write 0 to 59"),
        ("0 24 * * *", "write 0 to 23"),
        ("0 9am * * *", "write 0 to 23"),
        ("0 0 0 * *", "write 1 to 31"),
        ("0 0 1 0 *", "write 1 to 12 or JAN to DEC"),
        ("0 0 30 2 *", "write L for the last day"),
        ("0 0 31 4,6 *", "write L for the last day"),
        ("TZ=Europe/Berlin */5 2 * 3 0L", "Europe/Berlin skip that hour"),
        ("@reboot", "use a job"),
        ("@every 1h30m", "every=300"),
        ("rate(5 minutes)", "every=300"),
        ("@fortnightly", "one of @hourly, @daily"),
        *((each, "five fields") for each in ["", "*****", "0 9 * *", "02:30", "*-*-* 02:30:00"]),
        ("0 9 * * *\n0 17 * * *", "five fields"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(cron, remedy):
    assert remedy in refusal(cron)


@pytest.mark.parametrize(
    ("tz", "remedy"),
    [
        ("EST", "write 'America/New_York'"),
        (ZoneInfo("MST"), "write 'America/Denver'"),
        ("localtime", "can differ from one replica to the next"),
        *((each, "'Etc/GMT-2' for always 2 hours ahead") for each in ["UTC+2", "GMT -5", "+05:30"]),
        *((each, "an area and a city") for each in ["PST", "CEST", "", "Pacific Standard Time"]),
        ("Tokyo", "such as 'Asia/Tokyo'"),
        ("America/Los_Angelos", "such as 'America/Los_Angeles'"),
        (timezone(timedelta(hours=1), "CET"), "is no name of a time zone"),
        ("Europe/" * 1000, "is no name of a time zone"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_wrong_zone_is_refused_with_its_remedy(tz, remedy):
    assert remedy in refusal("@daily", tz)


def test_an_expression_and_tz_may_not_name_different_zones():
    assert "leave one out" in refusal("CRON_TZ=Asia/Tokyo 0 6 * * *", "UTC")


@pytest.mark.parametrize(
    ("cron", "tz", "slots"),
    [
        ("0 3 */10 * sun", "UTC", "01-31.03+0000 02-21.03+0000"),
        ("0 3 1,* * sun", "UTC", "01-01.03+0000 01-02.03+0000"),
        ("0 0 9 1 * MON", "UTC", "01-01.09+0000 01-04.09+0000"),
        ("0 9 * * MON/2", "UTC", "01-01.09+0000 01-03.09+0000"),
        ("0 */48 L/2 * *", "UTC", "01-31.00+0000 02-28.00+0000"),
        ("0 9 1 7 *", "EST", "07-01.09-0500"),
    ],
)
def test_a_spelling_that_is_now_refused_still_opens_as_commit_1837843_meant_it(cron, tz, slots):
    assert refusal(cron, tz)
    stored = read_timetable({"cron": cron, "tz": tz})
    assert next_slots(stored, len(slots.split()), "%m-%d.%H%z") == slots


def test_a_zone_is_found_under_its_older_name_on_a_system_with_no_time_zones():
    zoneinfo.reset_tzpath([])
    try:
        ZoneInfo.clear_cache(only_keys=["Asia/Katmandu"])
        assert next_slots(make_timetable("@daily", None, "Asia/Katmandu"), 1, "%z") == "+0545"
    finally:
        zoneinfo.reset_tzpath()


PIECES = [*"*?/-,#+@~()LWH0179\0\x1b\u0663\xdf", "31", "90", "MON", "sun", "FEB", "TZ=", "\ud800"]
FIELD = st.just("*") | st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(FIELD, min_size=5, max_size=7).map(" ".join))
def test_any_text_is_refused_in_printable_words_or_stored_so_that_it_reads_the_same(cron):
    try:
        timetable = make_timetable(cron, None, None)
    except ConfigurationError as error:
        message = str(error)
    else:
        message = ""
        assert read_timetable(timetable.rule).expression == timetable.expression
    assert message.isprintable()
