"""`exit_on` in real processes, on a real API server."""

import signal

import pytest

from tests.support.replicas import AMPLE, LEASE, timings

# The process ends a tenth of the margin before the expiry, so a wide margin is the test's slack.
WIDE = timings(9, 3, 1)


@pytest.mark.parametrize(
    ("exit_on", "mishaps"),
    [(None, ["block"]), ("overrun", ["fork", "hold_gil"])],
    ids=["by default, in time.sleep", "with overrun, holding the GIL after a fork"],
)
def test_a_stuck_process_ends_before_another_leads(fleet, exit_on, mishaps):
    leader, follower = fleet.elect(WIDE, exit_on=exit_on)
    leader.order(*mishaps)
    follower.wait_for("start")
    assert leader.process.returncode == 1
    assert leader.events(mishaps[-1])


def test_loss_ends_the_process_with_status_1_after_the_cleanup(fleet, cluster, namespace):
    (leader,) = fleet.elect(AMPLE, 1, exit_on="loss")
    cluster.delete_lease(namespace, LEASE)
    assert leader.process.wait() == 1
    assert leader.events("cleanup")
    assert "exit_on='loss'): the Lease was deleted" in leader.process.stderr


def test_a_child_forked_while_the_exit_is_armed_ends_normally_and_costs_no_term(fleet):
    (leader,) = fleet.elect(AMPLE, 1, exit_on="loss")
    leader.order("fork")
    assert leader.wait_for("child ended").detail == 0
    leader.wait_for_renewals(2)
    leader.process.signal(signal.SIGTERM)
    assert leader.process.wait() == 143
