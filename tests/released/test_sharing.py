"""Released replicas and today's share a Lease. The `fleet` fixture checks overlap and tokens."""

import signal

import pytest

from tests.released.fleet import RELEASED, TODAY
from tests.released.install import released_python
from tests.support.replicas import AMPLE, BRIEF, LEASE


def lead_and_follow(fleet, versions, timing):
    """Start a leader and a follower, and see the follower sit through some renewals."""
    leader = fleet.start(versions[0], timing, address="http://10.0.0.7:8000")
    leader.wait_for("start")
    follower = fleet.start(versions[1], timing)
    leader.wait_for_renewals(2)
    assert not follower.events("start")
    return leader, follower


def assert_handed_over(leader, follower):
    start, cleanup = follower.wait_for("start"), leader.wait_for("cleanup")
    assert cleanup.time < start.time
    assert cleanup.token < start.token
    follower.wait_for_renewals(2)


@pytest.mark.parametrize("fleet", ["local"], indirect=True)
def test_the_two_versions_are_different_installations(fleet):
    program = "import aioleader; print(aioleader.__file__)"
    released, today = (fleet.python(each, "-c", program) for each in (RELEASED, TODAY))
    environment = str(released_python().parents[1])
    assert released.wait_for("aioleader").text.startswith(environment)
    assert not today.wait_for("aioleader").text.startswith(environment)


def test_a_leader_that_stops_hands_over_to_the_other_version(fleet, versions):
    leader, follower = lead_and_follow(fleet, versions, AMPLE)
    leader.process.signal(signal.SIGTERM)
    assert_handed_over(leader, follower)
    assert leader.process.wait() == 143


def test_a_leader_that_resigns_hands_over_to_the_other_version(fleet, versions):
    leader, follower = lead_and_follow(fleet, versions, AMPLE)
    leader.process.signal(signal.SIGUSR1)
    assert_handed_over(leader, follower)
    assert leader.process.returncode is None


def test_a_leader_obeys_the_other_versions_resign_command(fleet, versions):
    leader, follower = lead_and_follow(fleet, versions, AMPLE)
    outcome = fleet.command(versions[1], "resign", LEASE)
    assert (outcome["previous"], outcome["holder"]) == versions
    assert_handed_over(leader, follower)


def test_the_other_version_succeeds_a_killed_leader_after_the_expiry(fleet, versions):
    leader, follower = lead_and_follow(fleet, versions, BRIEF)
    fleet.kill(leader)
    start, last = follower.wait_for("start"), leader.events("tick")[-1]
    assert start.time > last.deadline + BRIEF["lease_duration"] - BRIEF["renew_deadline"]
    assert start.token > last.token
    follower.wait_for_renewals()


def test_status_shows_the_other_versions_leader(fleet, versions):
    fleet.start(versions[0], AMPLE, address="http://10.0.0.7:8000").wait_for("start")
    shown = fleet.command(versions[1], "status", LEASE)
    assert (shown["state"], shown["holder"]) == ("held", versions[0])
    assert shown["address"] == "http://10.0.0.7:8000"
