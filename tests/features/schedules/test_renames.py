"""A schedule whose function is renamed, and rolled back. Replicas have their schedule's name."""

import pytest

from aioleader._core.saved import Section
from aioleader.shards import Shards
from tests.features.schedules.helpers import always, midnight, replica, runs, seconds, until
from tests.support.fake_lease import annotate, text, values

__all__ = ["midnight", "replica", "runs"]
pytestmark = pytest.mark.looptime


@pytest.fixture
def lead(replica):
    async def lead(name, start, end, **options):
        await until(start)
        async with replica(name, name=name, **options).running():
            await until(end)

    return lead


@pytest.mark.parametrize("missed", ["latest", "all"])
async def test_a_rename_and_its_rollback_run_each_slot_once(fake, lead, runs, caplog, missed):
    await lead("old", 0, 190, missed=missed)
    before = values(fake, Section.SCHEDULES)["old"]
    await lead("new", 210, 390, missed=missed)
    assert values(fake, Section.SCHEDULES)["old"] == before
    await lead("old", 410, 550, missed=missed)
    await lead("new", 560, 650, missed=missed)
    names = ["old", "new", "new", "old", "old", "new"]
    assert runs == [(name, 100 * slot, 1) for slot, name in enumerate(names, 1)]
    assert runs.previous == [None, None, 200, 300, 400, 500]
    assert "new has no saved progress, and is taken to be old under a new name" in caplog.text
    assert "old skips its slots from 2027-01-01T00:03:20+00:00 to 2027-01-01T00:05" in caplog.text
    assert "drops" not in caplog.text


async def test_a_second_rename_and_a_rollback_past_both_run_each_slot_once(lead, runs):
    names = ["c", "b", "a", "c", "d"]
    for index, name in enumerate(names):
        await lead(name, 200 * index + 10, 200 * index + 190, missed="all")
    assert [slot for _, slot, _ in runs] == list(range(100, 1000, 100))


async def test_a_rollback_makes_up_the_slots_in_which_the_new_name_failed(lead, runs):
    await lead("old", 0, 150, missed="all")
    await lead("new", 160, 405, missed="all", fails=lambda run: seconds(run.due) > 200)
    await lead("old", 406, 450, missed="all")
    await lead("new", 451, 490, missed="all")  # Its open slot has been finished meanwhile.
    assert [each[:2] for each in runs[-3:]] == [("new", 400), ("old", 300), ("old", 400)]


async def test_with_a_single_attempt_a_rollback_begins_no_slot_again(lead, runs):
    await lead("old", 0, 150, attempts=1)
    await lead("new", 160, 250, attempts=1, fails=always)
    await lead("old", 260, 350, attempts=1)
    assert runs == [("old", 100, 1), ("new", 200, 1), ("old", 300, 1)]


async def test_an_unfinished_slot_stays_with_the_schedules_old_name(lead, runs, caplog):
    await lead("old", 0, 110, fails=always, retry_delay=50)
    await lead("new", 120, 250)
    message = "does not take over the run for 2027-01-01T00:01:40+00:00, which the schedule old"
    assert message in caplog.text
    await lead("old", 260, 350)
    assert runs == [("old", 100, 1), ("new", 200, 1), ("old", 100, 2), ("old", 300, 1)]


async def nothing(run):
    pass


@pytest.mark.parametrize("case", ["another timetable", "two equal ones", "it is still declared"])
async def test_a_renamed_schedule_starts_from_now_unless_exactly_one_record_fits(
    candidate, replica, runs, case
):
    old, new = candidate("old"), replica("new")
    old.schedule(every=50 if case == "another timetable" else 100, name="old")(nothing)
    if case == "two equal ones":
        old.schedule(every=100, name="older")(nothing)
    if case == "it is still declared":
        new.schedule(every=100, name="old")(nothing)
    async with old.running():
        await until(90)
    await until(110)
    async with new.running():
        await until(250)
    assert runs == [("new", 200, 1)]


async def test_two_functions_that_are_renamed_at_once_repeat_no_slot(replica, runs):
    old, new = replica("old", name="old"), replica("new", name="new")
    old.schedule(every=100, name="old too")(nothing)
    new.schedule(every=100, name="new too")(nothing)
    async with old.running(), new.running():
        await until(150)
        await old.resign()
        await until(250)
        assert runs == [("old", 100, 1), ("new", 200, 1)]


async def test_a_later_schedule_does_not_start_from_the_record_that_a_rename_left(
    lead, replica, runs
):
    await lead("old", 0, 150)
    await lead("new", 160, 350)
    added = replica("added", name="added", missed="all")
    added.schedule(every=100, name="new")(nothing)
    async with added.running():
        await until(450)
    assert runs[3:] == [("added", 400, 1)]


async def test_names_that_were_declared_together_are_two_schedules(lead, replica, runs):
    await lead("a", 0, 150)
    await lead("b", 160, 250)
    both = replica("b", name="b")
    both.schedule(every=100, name="a")(nothing)
    async with both.running():
        await until(350)
    await lead("b", 360, 450)
    await lead("a", 460, 490)
    assert runs[-2:] == [("b", 400, 1), ("a", 400, 1)]


async def test_a_record_that_is_removed_starts_from_now_and_not_from_the_old_name(
    fake, lead, replica, runs
):
    await lead("old", 0, 150)
    async with replica("new", name="new", missed="all").running():
        await until(350)
        stored = text(fake, Section.SCHEDULES)
        without = stored[: stored.index(',"new"')].replace('"seq":', '"seq":9') + "}}"
        annotate(fake, without, Section.SCHEDULES)
        await until(450)
    assert [slot for _, slot, _ in runs] == [100, 200, 300, 400]


@pytest.fixture
def lead_with_no_schedule(candidate):
    async def lead(end):
        async with candidate("without").running():
            await until(end)

    return lead


@pytest.mark.parametrize("missed", ["latest", "all"])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_new_schedule_makes_up_no_slots_of_one_that_was_dropped(
    lead, lead_with_no_schedule, runs, caplog, missed, fails
):
    await lead("dropped", 0, 110, fails=lambda run: fails, retry_delay=50)
    await lead_with_no_schedule(550)
    await lead("added", 550, 650, missed=missed)
    assert runs == [("dropped", 100, 1), ("added", 600, 1)]
    assert "added starts from 2027-01-01T00:09:10+00:00, and makes up no slot of" in caplog.text


async def test_a_rename_makes_up_a_long_time_without_any_leader(lead, runs):
    await lead("old", 0, 190, missed="all")
    await lead("new", 550, 590, missed="all")
    assert [slot for _, slot, _ in runs] == [100, 200, 300, 400, 500]


async def test_a_rename_makes_up_the_slots_that_passed_during_a_long_run(lead, runs):
    await lead("old", 0, 345, missed="all", takes=250)
    await lead("new", 360, 390, missed="all")
    assert runs == [("old", 100, 1), ("new", 200, 1), ("new", 300, 1)]


async def test_a_rename_makes_up_a_slot_that_passed_during_a_slow_shutdown(
    lead, replica, runs, diary
):
    old = replica("old", name="old", election={"shutdown_grace": 90})
    old.job(diary.job("relay", cleanup=80))
    async with old.running():
        await until(195)
    await lead("new", 280, 290, election={"shutdown_grace": 90})
    assert runs == [("old", 100, 1), ("new", 200, 1)]


async def test_the_record_of_a_dropped_schedule_does_not_hide_a_rename(lead, replica, runs):
    both = replica("old", name="old")
    both.schedule(every=100, name="dropped")(nothing)
    async with both.running():
        await until(150)
    await lead("old", 150, 290)
    await lead("new", 310, 450)
    await lead("old", 460, 490)
    assert runs == [("old", 100, 1), ("old", 200, 1), ("new", 300, 1), ("new", 400, 1)]


async def test_a_record_that_is_removed_while_no_replica_runs_repeats_no_slot(fake, lead, runs):
    await lead("old", 0, 150)
    await lead("new", 160, 350)
    stored = text(fake, Section.SCHEDULES)
    annotate(fake, stored[: stored.index(',"new"')] + "}}", Section.SCHEDULES)
    await lead("new", 360, 450)
    assert [slot for _, slot, _ in runs] == [100, 200, 300, 400]


async def test_a_pause_and_a_resume_hold_across_a_rename_and_its_rollback(replica, runs):
    async def lead(name, end, then=None):
        async with replica(name, name=name).running() as election:
            await until(end)
            was_paused.append(election.report().jobs[name].paused)
            if then:
                await getattr(election.schedules[name], then)()

    was_paused = []
    await lead("old", 150, "pause")
    await lead("new", 250, "resume")
    await lead("old", 350)
    await lead("new", 450, "pause")
    await lead("old", 550)
    assert was_paused == [False, True, False, False, True]
    assert [slot for _, slot, _ in runs] == [100, 200, 300, 400]


async def test_a_pause_of_shards_holds_across_a_rename_and_its_rollback(fake, runs):
    async def lead(name, end, then=None):
        shards = Shards("mail", 1, backend=fake, settle=0)

        @shards.schedule(every=100, name=name)
        async def sync(shard, run):
            runs.note(name, run)

        async with shards.running():
            await until(end)
            was_paused.append(shards.report().jobs[name].paused)
            if then:
                await getattr(shards.schedules[name], then)()

    was_paused = []
    await lead("old", 150, "pause")
    await lead("new", 250, "resume")
    await lead("old", 350)
    await lead("new", 450, "pause")
    await lead("old", 550)
    assert was_paused == [False, True, False, False, True]
    assert [slot for _, slot, _ in runs] == [100, 200, 300, 400]
