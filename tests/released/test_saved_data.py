"""Checkpoints, schedules and shards pass from either version to the other."""

import time

from tests.released.fleet import RELEASED, TODAY
from tests.support.replicas import AMPLE, BRIEF, LEASE

WORK = {"relay": True, "schedules": {"billing": {"every": 1, "missed": "all"}}, "shards": 4}


def test_an_upgrade_and_a_rollback_lose_no_cursor_and_run_each_slot_once(fleet):
    replicas = [fleet.start(RELEASED, AMPLE, identity=name, **WORK) for name in ("a", "b")]
    fleet.wait_for_progress()
    for version in (TODAY, RELEASED):
        for index, replica in enumerate(replicas):
            replicas[index] = fleet.replace(replica, version)
            fleet.wait_for_progress()
    fleet.check_cursors()
    fleet.check_slots(every=1)
    assert not [line for each in fleet.replicas for line in each.process.find("^ERROR")]


def test_slots_that_pass_with_no_leader_are_made_up_by_the_other_version(fleet, versions):
    first = fleet.start(versions[0], AMPLE, **WORK)
    fleet.wait_for_progress()
    fleet.stop(first)
    time.sleep(2)  # A schedule that had lost its record would start from now, without these slots.
    fleet.start(versions[1], AMPLE, **WORK)
    fleet.wait_for_progress()
    fleet.check_cursors()
    fleet.check_slots(every=1)


def test_an_upgrade_that_respells_a_timetable_and_its_rollback_drop_no_slot(fleet):
    old = {"cron": "* * * * * sun-sat", "tz": "Asia/Calcutta", "missed": "all"}
    new = {"cron": "*/1 * * ? * *", "tz": "Asia/Kolkata", "missed": "all"}
    for version, rule in (RELEASED, old), (TODAY, new), (RELEASED, old):
        time.sleep(1.1 if fleet.replicas else 0)  # A slot passes with no leader.
        replica = fleet.start(version, AMPLE, schedules={"billing": rule})
        fleet.wait_for_progress()
        fleet.stop(replica)
    fleet.check_slots(every=1)


def test_the_other_version_goes_on_after_a_crash_and_repeats_the_open_slot(fleet, versions):
    slow = {"billing": {"every": 1, "missed": "all", "takes": 600}}
    first = fleet.start(versions[0], BRIEF, **WORK | {"schedules": slow})
    interrupted = first.wait_for("began").detail
    first.wait_for("saved")
    second = fleet.start(versions[1], BRIEF, **WORK)
    second.wait_for("gained")
    fleet.kill(first)
    fleet.wait_for_progress()
    assert second.wait_for("finished").detail == interrupted | {"attempt": 2}
    fleet.check_cursors()
    fleet.check_slots(every=1)


def test_a_leader_without_the_work_carries_the_other_versions_records_along(fleet, versions):
    work = WORK | {"shards": 0}
    first = fleet.start(versions[0], AMPLE, **work)
    fleet.wait_for_progress()
    idle = fleet.replace(first, versions[1], relay=False, schedules={})
    idle.wait_for("start")
    idle.wait_for_renewals(2)
    fleet.replace(idle, versions[0], **work)
    fleet.wait_for_progress()
    fleet.check_cursors()
    fleet.check_slots(every=1)


def test_the_state_command_shows_what_the_other_version_saved(fleet, versions):
    replica = fleet.start(versions[0], AMPLE, relay=True)
    fleet.wait_for_progress()
    fleet.stop(replica)
    _, cursor = replica.events("saved")[-1].detail
    assert fleet.command(versions[1], "state", LEASE)["checkpoints"] == {"cursor": cursor}
