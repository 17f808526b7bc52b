"""Jobs in real processes, through rollouts and faults, on a real API server.

Each replica has the least Role that an election needs.
"""

import json
import signal
import sys
import time

import pytest

from tests.features.jobs_worker import BATCH, PERIOD
from tests.support.paths import IMPORT_ROOT
from tests.support.replicas import AMPLE, LEASE, Fleet, timings
from tests.support.waiting import wait_until

AIOLEADER = [sys.executable, "-m", "aioleader"]
POLITE = AMPLE | {"shutdown_grace": 60}
# For a leader whose expiry is waited out. Until then, only a stall of 5 s could cost it its term.
DOOMED = timings(7, 5.5, 0.3)


@pytest.fixture
def fleet(spawn, proxy, account, tmp_path):
    fleet = Fleet(spawn, proxy, account.kubeconfig, tmp_path, program="tests.features.jobs_worker")
    yield fleet
    fleet.check_one_at_a_time()
    assert not account.requests(status=403)


@pytest.fixture
def stored(cluster, namespace):
    def stored(section):
        annotations = cluster.lease(namespace, LEASE)["metadata"]["annotations"]
        return json.loads(annotations[f"aioleader/{section}"])["values"]

    return stored


def join(fleet, timing, *jobs):
    replica = fleet.start(timing, jobs=jobs)
    replica.process.wait_for("leading as|waiting: ", 60)
    return replica


def hold(leader):
    """Return what the leader is halfway through, once it waits there."""
    leader.order("hold")
    return leader.wait_for("held").detail


def terminate(replica):
    replica.process.signal(signal.SIGTERM)


def let_go_once_told_to_stop(leader):
    leader.wait_for("cleanup")  # The other work has ended, so only the held one delays the release.
    leader.order()


def test_every_slot_finishes_through_two_stops_a_kill_and_a_cut_off_beside_a_failing_job(
    fleet, stored
):
    def successor_of(leader, timing):
        """Start a successor, and give the leader time for a whole run and for two failures."""
        successor = join(fleet, timing, "billing", "flaky")
        leader.wait_for("finished")
        wait_until(lambda: len(leader.events("failed")) >= 2)
        return successor

    leader = join(fleet, POLITE, "billing", "flaky")
    for timing in (POLITE, DOOMED):
        successor = successor_of(leader, timing)
        hold(leader)
        terminate(leader)
        let_go_once_told_to_stop(leader)
        assert leader.process.wait() == 143
        leader = successor

    cut_off = successor_of(leader, DOOMED)
    struck = [hold(leader)["due"]]
    leader.process.signal(signal.SIGKILL)

    last = successor_of(cut_off, POLITE)
    struck.append(hold(cut_off)["due"])
    cut_off.proxy.black_hole()

    last.wait_for("start")
    backlog_ends = time.time()
    wait_until(lambda: any(run.detail["due"] > backlog_ends for run in last.events("finished")))
    terminate(last)
    assert last.process.wait() == 143

    finished = [run.detail["due"] for run in fleet.events("finished")]
    slots = [finished[0] + PERIOD * number for number in range(len(finished))]
    assert finished == slots
    tries = [(run.detail["due"], run.detail["attempt"]) for run in fleet.events("began")]
    assert tries == sorted([(due, 1) for due in slots] + [(due, 2) for due in struck])
    record = stored("schedules")["billing"]
    assert (record["through"], record.get("attempt")) == (slots[-1] * 1000, None)
    # Each replica had one term, which only the test's own faults ended.
    assert [term.pid for term in fleet.events("start")] == [r.process.pid for r in fleet.replicas]
    assert not any(replica.process.find("drops missed|abandons") for replica in fleet.replicas)


def test_an_operator_triggers_cancels_and_pauses_through_a_kill_and_all_report_the_same(
    fleet, spawn, account, proxy
):
    def ask(replica, *order):
        asked_at = time.monotonic()
        replica.order(*order)
        return replica.wait_for("obeyed", after=asked_at).detail

    def command(*arguments):
        kubeconfig = account.kubeconfig(proxy())
        process = spawn([*AIOLEADER, *arguments, "--kubeconfig", kubeconfig], cwd=IMPORT_ROOT)
        assert process.wait(60) == 0
        return process.stdout

    leader = join(fleet, DOOMED, "operated")
    followers = [join(fleet, POLITE, "operated") for _ in range(2)]
    ask(followers[0], "trigger", "export")
    assert leader.wait_for("exporting").detail is True
    assert "Cancelled" in command("schedule", "cancel", LEASE, "export")
    leader.wait_for("swept", after=leader.wait_for("export ended").time)

    ask(followers[1], "trigger", "hangs_once")
    leader.wait_for("recovered")
    ask(followers[0], "pause", "sweep")
    wait_until(
        lambda: {each["running_since"] for each in ask(leader, "report").values()} == {"None"}
    )
    history, sweeps = ask(leader, "report"), len(fleet.events("swept"))
    assert (len(fleet.events("start")), len(leader.events("hung", "exporting"))) == (1, 2)
    assert [each["last_outcome"] for each in history.values()] == ["cancelled", *["succeeded"] * 2]
    assert (history["sweep"]["paused"], history["hangs_once"]["last_failure"] != "None") == (
        "True",
        True,
    )

    leader.process.signal(signal.SIGKILL)
    successor = next(each for each in followers if each.process.pid == fleet.term(2).pid)
    successor.wait_for_renewals(2)
    assert [ask(each, "report") for each in followers] == [history, history]
    shown = json.loads(command("state", LEASE, "-o", "json"))["schedules"]
    assert (shown["sweep"]["paused"], shown["export"]["lastOutcome"]) == (True, "cancelled")
    assert shown["hangs_once"]["lastFailedTry"]["outcome"] == "timed_out"
    assert len(fleet.events("swept")) == sweeps
    ask(successor, "resume", "sweep")
    successor.wait_for("swept")


def test_a_cursor_passes_through_graceful_stops_with_no_item_repeated(
    fleet, stored, spawn, kubeconfig
):
    def ask_to_resign(leader):
        command = [*AIOLEADER, "resign", LEASE, "--kubeconfig", kubeconfig]
        spawn(command, cwd=IMPORT_ROOT)

    leader = join(fleet, POLITE, "relay")
    for stop in (terminate, terminate, ask_to_resign):
        successor = join(fleet, POLITE, "relay")
        leader.wait_for("saved")
        hold(leader)
        stop(leader)
        let_go_once_told_to_stop(leader)
        previous, leader = leader, successor
    leader.wait_for("saved")
    for replica in (previous, leader):  # The one that resigned still runs.
        terminate(replica)
        assert replica.process.wait() == 143

    sent = fleet.events("sent")
    assert [item.detail for item in sent] == list(range(stored("state")["cursor"]))
    assert len({item.pid for item in sent}) == 4


def test_a_leader_that_was_frozen_cannot_save_when_it_wakes(fleet, stored):
    frozen, successor = join(fleet, DOOMED, "relay"), join(fleet, POLITE, "relay")
    frozen.wait_for("saved")
    frozen.order("freeze")
    froze = frozen.wait_for("froze")
    wait_until(lambda: any(save.detail > froze.detail for save in successor.events("saved")), 60)
    hold(successor)  # So that no later save of its own could cover up a stale one.
    cursor = successor.events("saved")[-1].detail

    frozen.process.signal(signal.SIGCONT)
    wait_until(lambda: len(frozen.events("refused")) == 2)
    assert all(save.time < froze.time for save in frozen.events("saved"))
    successor.wait_for_renewals(2)
    assert stored("state") == {"cursor": cursor}
    # The save that was on its way may have landed before the freeze. The save before it certainly
    # has.
    assert successor.events("sent")[0].detail in (froze.detail - BATCH, froze.detail)
