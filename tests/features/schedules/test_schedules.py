"""Schedules on the fake cluster, on virtual time. The clock starts at midnight, UTC."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import pytest

from aioleader import BackendError, ConfigurationError, Election
from aioleader._core.saved import Section
from aioleader._election.election import candidate_of
from aioleader._runtime.observers import Observer
from aioleader.backends._memory import MemoryStore
from tests.features.schedules.helpers import DAY, START, midnight, replica, runs, until
from tests.support.fake_lease import annotate, intercept_writes, text, values

pytestmark = pytest.mark.looptime

__all__ = ["midnight", "replica", "runs"]


async def test_a_handover_neither_shifts_a_schedules_slots_nor_repeats_one(replica, runs):
    async with replica("a").running() as a, replica("b").running() as b:
        await until(250)
        await a.resign()
        await until(401)
        on_a, on_b = (each.report().jobs["bill"] for each in (a, b))
    assert runs == [("a", 100, 1), ("a", 200, 1), ("b", 300, 1), ("b", 400, 1)]
    assert (on_a.state, on_b.state) == ("idle", "waiting")
    for report in (on_a, on_b):
        times = [report.last_run, report.last_success, report.next_run]
        assert [(each - START).total_seconds() for each in times] == [400, 400, 500]


async def test_a_slot_is_recorded_before_it_starts_and_starts_on_time(fake, candidate):
    a, seen = candidate("a"), []

    @a.schedule(every=timedelta(seconds=100), name="other")
    async def bill(run):
        seen.append((values(fake, Section.SCHEDULES)["other"], fake.now() - run.due, run.term))

    async with a.running():
        await until(150)
        ((record, late, term),) = seen
        assert term is a.term
    due = (START.timestamp() + 100) * 1000
    assert record.pop("history")["running"]["started"] == due
    assert record == {"every": 100, "through": due, "due": due, "attempt": 1}
    assert timedelta() <= late < timedelta(milliseconds=1)


@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_try_whose_term_runs_out_just_after_its_record_neither_starts_nor_counts(
    replica, runs, suspend, attempts
):
    class Pause(Observer):
        def job_changed(self, job):
            if job.reports.summary().state == "running" and not paused:
                paused.append(suspend(11))

    a, paused = replica("a", attempts=attempts), []
    candidate_of(a).observe(Pause())
    async with a.running():
        await asyncio.sleep(150)
    assert runs == [("a", 100, 2)]


async def test_a_voluntary_stop_waits_for_the_run_and_records_it(replica, runs):
    async with replica("a", takes=15).running():
        await until(101)
    assert asyncio.get_running_loop().time() == pytest.approx(115, abs=0.01)
    async with replica("b").running():
        await until(150)
    assert runs == [("a", 100, 1)]


@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_run_that_a_loss_cut_short_is_tried_again_at_once_if_it_has_attempts_left(
    fake, replica, runs, caplog, attempts
):
    a, b = replica("a", takes=50, attempts=attempts), replica("b", attempts=attempts)
    async with a.running(), b.running():
        await until(101)
        fake.cut_off(a)
        await b.leading.wait()
        await asyncio.sleep(0.01)
    assert runs == [("a", 100, 1), ("b", 100, 2)][:attempts]
    assert ("abandons its run for 2027-01-01T00:01:40+00:00" in caplog.text) == (attempts == 1)


async def test_a_run_that_raises_is_tried_again_then_abandoned_and_ends_no_term(
    replica, runs, caplog
):
    async with replica("a", fails=lambda run: run.due.second == 40).running() as a:
        await a.leading.wait()
        term = a.term
        await until(110.9)
        assert len(runs) == 2
        await until(111.1)
        report = a.report().jobs["bill"]
        assert (len(runs), report.failures, report.last_success) == (3, 3, None)
        await until(201)
        assert (a.term, a.report().jobs["bill"].failures) == (term, 0)
    assert runs == [("a", 100, 1), ("a", 100, 2), ("a", 100, 3), ("a", 200, 1)]
    assert "bill, in try 2 of its run for 2027-01-01T00:01:40+00:00, raised" in caplog.text
    assert "has no tries left" in caplog.text


@pytest.mark.parametrize("grace", [0, 3])
@pytest.mark.parametrize(("attempts", "tries"), [(1, 1), (2, 5)])
async def test_a_voluntary_stop_uses_up_a_try_only_if_the_schedule_allows_a_single_attempt(
    replica, runs, attempts, tries, grace
):
    options = {"takes": 1000, "attempts": attempts, "election": {"shutdown_grace": grace}}
    for end in range(101, 150, 10):
        async with replica("a", **options).running():
            await until(end)
    assert runs == [("a", 100, attempt) for attempt in range(1, tries + 1)]


async def test_a_run_that_returns_because_it_saw_the_stop_has_not_finished(
    candidate, replica, runs
):
    a = candidate("a", shutdown_grace=3)

    @a.schedule(every=100)
    async def bill(run):
        while not run.term.stopping:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1)

    async with a.running():
        await until(101)
    async with replica("b").running():
        await until(150)
    assert runs == [("b", 100, 2)]


@pytest.mark.parametrize(
    ("missed", "slots", "dropped"),
    [
        ("latest", [100], "9, from 2027-01-01T00:00:10+00:00 to 2027-01-01T00:01:30+00:00"),
        ("all", list(range(10, 101, 10)), None),
        ("skip", [80, 90, 100], "7, from 2027-01-01T00:00:10+00:00 to 2027-01-01T00:01:10+00:00"),
    ],
)
@pytest.mark.parametrize("rule", [{"every": 10}, {"cron": "*/10 * * * * *", "every": None}])
async def test_missed_slots_are_run_or_dropped_as_the_missed_option_says(
    replica, runs, caplog, missed, slots, dropped, rule
):
    async with replica("a", missed=missed, **rule).running():
        await until(1)
    await until(105)
    async with replica("b", missed=missed, **rule).running():
        await until(106)
    assert [slot for _, slot, _ in runs] == slots
    lines = [each for each in caplog.messages if "drops" in each]
    assert [dropped in line for line in lines] == ([True] if dropped else [])


async def test_a_schedule_never_overlaps_itself(replica, runs, caplog):
    async with replica("a", takes=250, election={"shutdown_grace": 300}).running():
        await until(620)
    assert [slot for _, slot, _ in runs] == [100, 300, 600]
    assert sum("drops missed slots" in each for each in caplog.messages) == 2


@pytest.mark.parametrize("missed", ["latest", "skip", "all"])
@pytest.mark.parametrize("rule", [{"every": 1}, {"cron": "* * * * * *", "every": None}])
async def test_a_year_of_missed_slots_is_cheap(fake, replica, runs, caplog, missed, rule):
    async with replica("a", missed=missed, **rule).running():
        await until(0.5)
        fake.set_time(START + timedelta(days=365))
        for _ in range(200):  # The event loop keeps running, however many slots there are to run.
            await asyncio.sleep(0)
    assert 1 <= len(runs) < 200
    assert runs[0][1] == {"latest": 365 * DAY, "skip": 365 * DAY - 30, "all": 1}[missed]
    assert len([each for each in caplog.messages if "drops" in each]) == (missed != "all")


async def test_a_follower_warns_of_a_schedule_that_the_leader_lacks_and_makes_it_up(
    candidate, replica, runs, caplog
):
    async with candidate("other").running() as other, replica("a", missed="all").running() as a:
        await until(129)
        assert "is overdue" not in caplog.text
        await until(350)
        assert a.report().jobs["bill"].next_run == START + timedelta(seconds=100)
        (warning,) = (each for each in caplog.messages if "is overdue" in each)
        assert "since 2027-01-01T00:01:40+00:00, and the leader other does not run it" in warning
        await other.resign()
        await until(351)
        await a.resign()  # Now there is a record, which that leader carries along.
        await until(450)
        assert caplog.text.count("is overdue") == 2
    assert runs == [("a", slot, 1) for slot in (100, 200, 300)]


@pytest.mark.parametrize(
    "leader",
    [
        {"takes": 250},
        {"every": 1000},
        {"name": "old"},
        {"fails": lambda run: True, "retry_delay": 40},
    ],
    ids=["a long run", "another timetable", "another name", "a planned pause"],
)
async def test_a_follower_does_not_warn_of_a_leader_that_has_the_schedule(replica, caplog, leader):
    async with replica("a", **leader).running(), replica("b").running():
        await until(500)
    assert "is overdue" not in caplog.text


async def test_a_record_from_clocks_that_were_a_year_ahead_is_reported_with_its_remedy(
    fake, replica, runs, caplog
):
    async with replica("a").running() as a, replica("b").running() as b:
        await until(1)
        fake.set_time(START + timedelta(days=365))
        await until(61)
        fake.set_time(START + timedelta(seconds=61))
        await until(250)
        reports = [each.report().jobs["bill"] for each in (a, b)]
        assert [each.state for each in reports] == ["stalled", "idle"]
        remedy = "aioleader state work --remove-schedule bill"
        assert all(remedy in str(each.error) for each in reports)
        assert caplog.text.count(remedy) == 2
        annotate(fake, '{"v":1,"seq":99,"values":{}}', Section.SCHEDULES)
        await until(301)
        assert [each.report().jobs["bill"].error for each in (a, b)] == [None, None]
    assert runs == [("a", 365 * DAY, 1), ("a", 300, 1)]


async def test_a_clock_that_goes_back_doubles_no_run(fake, replica, runs):
    async with replica("a").running():
        await until(110)
        fake.set_time(START + timedelta(seconds=60))
        await until(260)
    assert runs == [("a", 100, 1), ("a", 200, 1)]


@pytest.mark.parametrize("ahead", [90, -90])
async def test_a_leader_whose_clock_is_far_from_the_servers_resigns(
    fake, replica, runs, monkeypatch, caplog, ahead
):
    def server_time(store):
        return fake.now().timestamp() - (ahead if fake.holder("work") == "a" else 30)

    monkeypatch.setattr(MemoryStore, "server_time", server_time)
    async with replica("a").running(), replica("b").running():
        await until(150)
    assert runs == [("b", 100, 1)]
    assert f"clock is 90 s {'ahead of' if ahead > 0 else 'behind'} the server's" in caplog.text


async def test_replicas_whose_clocks_are_all_wrong_hand_over_rarely(
    fake, replica, monkeypatch, caplog
):
    def server_time(store):
        assert len(caplog.records) < 40
        return fake.now().timestamp() - 90

    monkeypatch.setattr(MemoryStore, "server_time", server_time)
    async with replica("a").running(), replica("b").running():
        await until(150)
    assert 2 < caplog.text.count("so it starts no scheduled") < 20


async def test_a_changed_schedule_starts_from_now_and_unknown_records_are_kept(
    fake, replica, runs, caplog
):
    async with replica("a", name="retired").running():
        await until(1)
    retired = values(fake, Section.SCHEDULES)["retired"]
    async with replica("a").running():
        await until(150)
    await until(350)
    async with replica("b", every=30).running():
        await until(400)
    assert runs == [("a", 100, 1), ("b", 360, 1), ("b", 390, 1)]
    assert values(fake, Section.SCHEDULES)["retired"] == retired
    assert "bill has changed, and starts from 2027-01-01T00:05:50+00:00" in caplog.text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("2 0 * * mon-fri", None), ("02 00 * * MON-FRI", "Etc/UTC")),
        (("32 5 * * *", "Asia/Calcutta"), ("32 5 * * *", "Asia/Kolkata")),
    ],
)
async def test_a_slot_that_passes_during_a_rollout_to_another_spelling_is_made_up(
    fake, replica, runs, caplog, before, after
):
    async with replica("a", before[0], tz=before[1]).running():
        await until(1)
    await until(150)
    async with replica("b", after[0], tz=after[1]).running():
        await until(160)
    assert runs == [("b", 120, 1)]
    assert "has changed" not in caplog.text
    stored = values(fake, Section.SCHEDULES)["bill"]
    assert (stored["cron"], stored["tz"]) == (before[0], before[1] or "UTC")


async def test_a_changed_schedule_does_not_go_back_behind_its_record(fake, replica, runs):
    async with replica("a").running():
        await until(110)
    fake.set_time(START + timedelta(seconds=70))
    async with replica("b", every=10).running():
        await until(155)
    assert runs == [("a", 100, 1), ("b", 110, 1)]


async def test_a_finished_run_is_not_repeated_when_its_record_is_refused_for_a_while(
    fake, replica, runs, monkeypatch
):
    async def refuse(record):
        if "succeeded" in (record.saved[Section.SCHEDULES].text or "") and fake.now().second > 30:
            raise BackendError("denied", status=403)

    intercept_writes(monkeypatch, refuse)
    async with replica("a").running():
        await until(140)
    assert runs == [("a", 100, 1)]
    assert "succeeded" in text(fake, Section.SCHEDULES)


async def test_a_new_schedule_whose_first_record_is_refused_for_a_while_skips_no_slot(
    replica, runs, monkeypatch
):
    async def refuse(record):
        if record.saved[Section.SCHEDULES].text and asyncio.get_running_loop().time() < 25:
            raise BackendError("denied", status=403, refused=True)

    intercept_writes(monkeypatch, refuse)
    async with replica("a", every=10, missed="all").running():
        await until(45)
    assert [slot for _, slot, _ in runs] == [10, 20, 30, 40]


async def test_a_removal_drops_no_slot_whose_record_failed_and_may_yet_land(
    fake, replica, runs, monkeypatch
):
    async def fail(record):
        opens_a_slot = "attempt" in (record.saved[Section.SCHEDULES].text or "")
        if opens_a_slot and asyncio.get_running_loop().time() < 120:
            raise BackendError("no answer")

    intercept_writes(monkeypatch, fail)
    async with replica("a").running():
        await until(110)
        annotate(fake, '{"v":1,"seq":9,"values":{}}', Section.SCHEDULES)
        await until(250)
    assert runs == [("a", 100, 1), ("a", 200, 1)]


@pytest.mark.parametrize("stored", ["{", '{"v":1,"seq":9,"values":{"bill":{"through":"soon"}}}'])
async def test_a_garbled_record_runs_nothing_until_it_is_removed(
    fake, candidate, replica, runs, stored
):
    async with candidate("first").running():
        await until(1)
    annotate(fake, stored, Section.SCHEDULES)
    async with replica("a").running() as a:
        await until(150)
        assert (runs, text(fake, Section.SCHEDULES)) == ([], stored)
        assert "aioleader state" in str(a.report().jobs["bill"].error)
        annotate(fake, '{"v":1,"seq":10,"values":{}}', Section.SCHEDULES)
        await until(201)
    assert runs == [("a", 200, 1)]


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        (datetime(2027, 3, 26, 12, tzinfo=UTC), ["27T02:30+01", "28T03:00+02", "29T02:30+02"]),
        (datetime(2027, 10, 29, 12, tzinfo=UTC), ["30T02:30+02", "31T02:30+02", "01T02:30+01"]),
    ],
)
async def test_half_past_two_in_berlin_runs_once_on_the_days_the_clocks_change(
    fake, candidate, day, expected
):
    async def bill(run):
        dues.append(run.due)

    fake.set_time(day)
    dues = []
    for _ in range(3 * 24 * 3):  # Some new leader starts in each pass of the repeated hour.
        a = candidate("a", lease_duration=36000)
        a.schedule("30 2 * * *", tz="Europe/Berlin", missed="all")(bill)
        async with a.running():
            await asyncio.sleep(1200)
    assert [each.isoformat(timespec="minutes")[8:-3] for each in dues] == expected
    assert all(type(each.tzinfo) is timezone for each in dues)


async def test_the_two_passes_of_the_repeated_hour_are_two_slots(fake, candidate):
    fake.set_time(datetime(2027, 10, 31, 0, 10, tzinfo=UTC))
    a, dues = candidate("a", lease_duration=3600), set()

    @a.schedule("30 * * * *", tz="Europe/Berlin")
    async def hourly(run):
        dues.add(run.due)

    async with a.running():
        await asyncio.sleep(7200)
    assert sorted(str(each)[11:] for each in dues) == ["02:30:00+01:00", "02:30:00+02:00"]


async def test_a_month_of_a_daily_schedule_keeps_one_term(replica, runs):
    async with replica("a", "@daily", election={"lease_duration": 3 * 3600}).running() as a:
        await a.leading.wait()
        term = a.term
        await until(30 * DAY + 1)
        assert a.term is term
    assert [slot / DAY for _, slot, _ in runs] == list(range(1, 31))


async def test_a_schedule_whose_record_is_removed_says_from_when_it_starts(fake, replica, caplog):
    caplog.set_level("INFO")
    async with replica("a").running():
        await until(50)
        annotate(fake, '{"v":1,"seq":9,"values":{}}', Section.SCHEDULES)
        await until(150)
    assert "bill has no saved progress, and starts from 2027-01-01T00:00:50+00:00" in caplog.text


async def test_a_new_schedule_is_refused_when_the_records_are_full_and_no_run_repeats(
    fake, replica, runs, caplog
):
    async with replica("a").running():
        await until(1)
    records = values(fake, Section.SCHEDULES) | {"others": "x" * (64 * 1024 - 110)}
    annotate(fake, json.dumps({"v": 1, "seq": 9, "values": records}), Section.SCHEDULES)
    async with (b := replica("b")).running():
        b.schedule(every=100, name="new")(bill)
        await until(250)
    assert runs == [("b", 100, 1), ("b", 200, 1)]
    assert "aioleader/schedules would exceed its 64 KiB" in caplog.text


async def test_idle_schedules_send_no_request(candidate, monkeypatch):
    async def nothing(run):
        pass

    a = candidate("a")
    for number in range(100):
        a.schedule("@yearly", name=f"schedule {number}")(nothing)
    async with a.running():
        await until(1)
        sent = intercept_writes(monkeypatch, lambda record: asyncio.sleep(0))
        await until(61)
        assert len(sent) == 30


@pytest.mark.looptime(False)
@pytest.mark.parametrize("backend", ["local", "postgres", "standalone"])
async def test_schedules_work_on_the_backends_without_a_cluster(backend):
    election, dues = Election("work", backend=backend), asyncio.Queue()
    election.schedule(every=0.02, missed="all", name="tick")(lambda run: dues.put(run.due))
    async with election.running():
        first, second = await dues.get(), await dues.get()
    assert second - first == timedelta(seconds=0.02)


async def bill(run):
    pass


BAD = [
    ({"cron": "61 * * * *"}, r"'61 \* \* \* \*' is wrong.*'61' is no minute"),
    ({"cron": "every day"}, "'every day' is wrong"),
    ({"cron": "0 0 30 2 *"}, r"'0 0 30 2 \*'.*never fires"),
    ({"cron": "0 0 1 2 +1#2"}, "never fires"),
    ({"cron": "1," * 10_000}, "at most 500 characters"),
    ({"cron": 300}, "300 is wrong.*every="),
    ({"cron": "* * * * *", "tz": "Mars/Olympus"}, "'Mars/Olympus' is no known time zone"),
    ({"cron": "* * * * *", "tz": "../../etc/passwd"}, "no known time zone"),
    ({"cron": "* * * * *", "tz": "Europe"}, "no known time zone"),
    ({"every": 0}, "every=0 is out of range"),
    ({"every": "5m"}, "every='5m' is not a duration"),
    ({"every": 5, "tz": "UTC"}, "no effect on every="),
    ({"every": 5, "cron": "* * * * *"}, "either a cron expression or every="),
    ({}, "either a cron expression or every="),
    ({"every": 5, "missed": "none"}, "missed='none' is unknown"),
    ({"every": 5, "attempts": 0}, "attempts=0 is no count"),
    ({"every": 5, "retry_delay": -1}, "retry_delay=-1 is out of range"),
    ({"every": 5, "retry_delay": "1m"}, "retry_delay='1m' is not a duration"),
    ({"every": 5, "name": "a\nb"}, r"name='a\\nb' cannot name"),
    ({"every": 5, "name": "taken"}, "already has a job or schedule named 'taken'"),
]


@pytest.mark.parametrize(("options", "message"), BAD, ids=[message[:25] for _, message in BAD])
def test_a_bad_schedule_is_refused_when_it_is_declared(candidate, options, message):
    a = candidate("a")
    a.schedule(every=1, name="taken")(bill)
    with pytest.raises(ConfigurationError, match=message):
        a.schedule(**options)(bill)
    assert list(a.report().jobs) == ["taken"]
