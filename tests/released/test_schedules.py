"""The released version moves a schedule's record on, and carries the newer keys along stale."""

from tests.released.fleet import RELEASED, TODAY
from tests.support.replicas import AMPLE, LEASE

EVERY_SECOND = {"every": 1, "missed": "all"}


def test_a_retry_pause_outlasts_a_released_leader_and_ends_once_that_has_tried_again(fleet):
    def lead(version, until, **options):
        schedules = {"billing": options} if options else {}
        replica = fleet.start(version, AMPLE, shutdown_grace=1, schedules=schedules)
        replica.wait_for(until)
        if until == "start":
            replica.wait_for_renewals(2)
        fleet.stop(replica)
        shown = fleet.command(TODAY, "state", LEASE)["schedules"]["billing"]
        return shown["openAttempt"], bool(shown["nextRetry"])

    # The open slot passes to a yearly timetable, whose pause of an hour no test run outlasts.
    assert lead(RELEASED, "began", every=1, takes=600) == (1, False)
    assert lead(TODAY, "began", cron="@yearly", fails=True) == (2, True)
    assert lead(RELEASED, "start") == (2, True)
    assert lead(TODAY, "start", cron="@yearly") == (2, True)
    assert lead(RELEASED, "began", cron="@yearly", takes=600) == (3, False)
    assert lead(TODAY, "finished", cron="@yearly") == (None, False)
    tries = [event.detail for event in fleet.events("began")]
    assert tries == [tries[0] | {"attempt": attempt} for attempt in (1, 2, 3, 4)]


def test_run_previous_is_the_last_slot_or_unknown_beside_the_released_version(fleet):
    replica = fleet.start(RELEASED, AMPLE, schedules={"billing": EVERY_SECOND})
    for version in (TODAY, RELEASED, TODAY):
        replica.wait_for("finished")
        replica = fleet.replace(replica, version)
    replica.wait_for("follows")  # Its first run knows no previous slot, and its second does.
    fleet.check_slots(every=1)
    gaps = {due - previous for due, previous in (each.detail for each in fleet.events("follows"))}
    assert gaps == {1}


def test_a_rename_runs_each_slot_once_whichever_version_ran_the_other_name(fleet):
    replica = fleet.start(RELEASED, AMPLE, schedules={"billing": EVERY_SECOND})
    for version, name in [
        (TODAY, "invoicing"),
        (RELEASED, "invoicing"),
        (TODAY, "billing"),
        (RELEASED, "billing"),
        (TODAY, "invoicing"),
    ]:
        replica.wait_for("finished")
        replica = fleet.replace(replica, version, schedules={name: EVERY_SECOND})
    replica.wait_for("finished")
    fleet.check_slots(every=1)


def test_a_pause_and_a_waiting_trigger_outlast_a_released_leader_that_ignores_them(fleet):
    def ask(action, *flags):
        return fleet.python(TODAY, "-m", "aioleader", "schedule", action, LEASE, "billing", *flags)

    def shown():
        return fleet.command(TODAY, "state", LEASE)

    replica = fleet.start(TODAY, AMPLE, schedules={"billing": EVERY_SECOND})
    replica.wait_for("finished")
    assert ask("pause").wait(90) == 0
    replica = fleet.replace(replica, RELEASED)
    replica.wait_for("finished")
    trigger = ask("trigger", "--due=2020-01-01T00:00:00Z", "--timeout=5s")
    assert trigger.wait(90) == 1
    assert [request["kind"] for request in shown()["requests"]] == ["trigger"]
    replica = fleet.replace(replica, TODAY)
    replica.wait_for("finished")
    replica.wait_for_renewals(5)
    assert [each.detail["due"] for each in replica.events("began")] == [1577836800]
    assert (shown()["schedules"]["billing"]["paused"], shown()["requests"]) == (True, [])
