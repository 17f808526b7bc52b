"""The node keeps to itself, and does to a pod what a test asks."""

import os
import time
from pathlib import Path

import psutil

from tests.support.replicas import BRIEF
from tests.support.waiting import wait_until


def test_the_node_has_its_own_namespaces_no_privilege_and_no_uplink(node):
    kubelet = node.kubelet()
    for kind in ("user", "net", "mnt", "pid", "uts", "ipc"):
        ours, its = (Path(f"/proc/{pid}/ns/{kind}").readlink() for pid in ("self", kubelet.pid))
        assert ours != its
    assert 0 not in kubelet.uids()
    _, *routes = Path(f"/proc/{kubelet.pid}/net/route").read_text().splitlines()
    assert {route.split()[0] for route in routes} <= {"cni0"}  # The bridge to the pods.
    groups = [Path(f"/proc/{pid}/cgroup").read_text() for pid in (os.getpid(), kubelet.pid)]
    assert groups[0] == groups[1]


def test_a_killed_leader_is_followed_after_the_expiry_and_restarted(fleet):
    leader, _ = fleet.elect(BRIEF)
    killed = leader.container.kill()
    start = fleet.term(2)
    last = [tick for tick in leader.events("tick") if tick.token < start.token][-1]
    assert start.time > last.deadline + BRIEF["lease_duration"] - BRIEF["renew_deadline"]
    leader.wait_until_campaigning(after=killed)
    assert len(leader.container.runs()) == 2


def test_a_frozen_leader_is_followed_and_wakes_as_a_follower(fleet):
    leader, follower = fleet.elect(BRIEF)
    leader.container.freeze()
    assert follower.wait_for("start").time > leader.events("tick")[-1].deadline
    assert [each.status() for each in leader.container.processes()] == [psutil.STATUS_STOPPED]
    leader.container.thaw()
    assert leader.wait_for("woke").detail is False


def test_a_leader_whose_pod_is_deleted_by_force_works_until_the_kubelet_acts(node, fleet):
    leader, follower = fleet.elect(BRIEF)
    with node.kubelet_frozen():
        leader.pod.delete(force=True)
        assert leader.pod.get() is None
        leader.wait_for("tick", after=time.monotonic())
        assert not follower.events("start")
    follower.wait_for("start")
    wait_until(lambda: not leader.container.processes())
