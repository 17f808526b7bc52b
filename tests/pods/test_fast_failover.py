"""Fast failover on a real kubelet, with only the flag and the Role that `aioleader rbac` prints.

Under `AMPLE` timings a takeover before the dead leader's deadline can only have come by proof.
Under `BRIEF` ones, a test sits through the expiry.
"""

import time
from pathlib import Path

import psutil
import pytest

from aioleader._core.proofs import NONCE_PREFIX
from tests.pods.fleet import PodFleet
from tests.pods.node import container
from tests.pods.pod import TIMEOUT
from tests.support.replicas import AMPLE, BRIEF, LEASE
from tests.support.waiting import wait_until

PROOF = "there is proof that .* has died"
TROUBLE = "WARNING|ERROR|Traceback"
CANNOT_WORK = "WARNING fast failover cannot work here"
DOCTOR = ["aioleader", "doctor", LEASE, "--fast-failover"]
POD_NAME = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}

# Each worker leaves its nonce as the election opens. Forks of one process save 45 imports.
RECYCLED_WORKERS = f"""
import asyncio, os, kubernetes_asyncio, aioleader, aioleader.backends._kubernetes.cluster

async def work():
    async with aioleader.Election("{LEASE}", fast_failover=True, eligible=lambda: False).running():
        pass

for _ in range(45):
    if not os.fork():
        asyncio.run(work())
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.fixture
def fleet(node, namespace):
    fleet = PodFleet(node, namespace, fast_failover=True)
    yield fleet
    fleet.check_one_at_a_time()


def succession(fleet, after):
    """Wait for the first term to start `after`. Return the last act before it, and its start."""

    def later():
        return [start for start in fleet.events("start") if start.time > after]

    start = wait_until(later, TIMEOUT)[0]
    return [act for act in fleet.events("start", "tick") if act.token < start.token][-1], start


def assert_followed_by_proof(fleet, killed):
    last, start = succession(fleet, killed)
    assert last.time < start.time < last.deadline
    assert fleet.replica_of(start).container.find(PROOF, after=killed)
    return start


def assert_followed_after_the_expiry(fleet, silenced):
    last, start = succession(fleet, silenced)
    assert start.time > last.deadline + BRIEF["lease_duration"] - BRIEF["renew_deadline"]
    assert not any(replica.container.find(PROOF) for replica in fleet.replicas)
    return start


def wait_for_reported_end(container):
    """Return the `terminated` status of a container that was killed once."""

    def terminated():
        status = container.status()
        return status["state"].get("terminated") or status["lastState"].get("terminated")

    return wait_until(terminated, TIMEOUT)


# Followed at once


def test_each_killed_leader_is_followed_at_once_with_a_higher_token(fleet):
    leader, *_ = fleet.elect(AMPLE, 3)
    for _ in range(5):  # So some container is killed twice, and some restarted one leads.
        start = assert_followed_by_proof(fleet, leader.container.kill())
        leader = fleet.replica_of(start)
    tokens = [start.token for start in fleet.events("start")]
    assert len(tokens) == 6
    assert tokens == sorted(set(tokens))
    assert not any(replica.container.find(TROUBLE) for replica in fleet.replicas)


def test_with_a_single_replica_the_restarted_container_leads_at_once(fleet):
    (only,) = fleet.elect(AMPLE, 1)
    assert_followed_by_proof(fleet, only.container.kill())
    assert len(only.container.runs()) == 2


def test_a_moved_termination_log_and_pod_name_beside_another_host_name_work(fleet):
    moved = {"terminationMessagePath": "/var/run/last words", "env": [POD_NAME]}
    leader, _ = fleet.elect(AMPLE, container_spec=moved, pod_spec={"hostname": "another"})
    assert_followed_by_proof(fleet, leader.container.kill())
    assert not leader.container.find(TROUBLE)


def test_the_applications_own_termination_message_is_kept(fleet):
    leader, _ = fleet.elect(AMPLE, shell='printf earlier >/dev/termination-log; exec "$@"')
    leader.container.run("sh", "-c", "echo later >>/dev/termination-log").check_returncode()
    assert_followed_by_proof(fleet, leader.container.kill())
    earlier, nonce, later = wait_for_reported_end(leader.container)["message"].splitlines()
    assert (earlier, later) == ("earlier", "later")
    assert nonce.startswith(NONCE_PREFIX)


def test_a_pod_with_six_containers_and_45_recycled_workers_is_followed_at_once(fleet):
    sidecars = [container(f"side-{number}", "sleep", "infinity") for number in range(5)]
    shell = f"python -c '{RECYCLED_WORKERS}' && exec \"$@\""
    leader = fleet.start(AMPLE, shell=shell, sidecars=sidecars)
    leader.wait_for("tick")
    fleet.start(AMPLE).wait_until_campaigning()
    assert_followed_by_proof(fleet, leader.container.kill())
    assert wait_for_reported_end(leader.container)["message"].count(NONCE_PREFIX) == 1
    assert not leader.container.find(TROUBLE)


def test_doctor_approves_and_a_command_under_run_is_followed_at_once(node, namespace, fleet):
    def start(name):
        run = ["aioleader", "run", LEASE, "--fast-failover", "--lease-duration", "10m", "--"]
        command = ["sh", "-c", "echo works with $AIOLEADER_TOKEN; exec sleep infinity"]
        main = container("main", *run, *command, securityContext={"readOnlyRootFilesystem": True})
        return node.start_pod(namespace, name, main, restartPolicy="Never").main

    leader = start("leader")
    first = leader.wait_for("^works with")
    follower = start("follower")
    follower.wait_for("waiting: ")
    doctor = leader.run(*DOCTOR)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr

    killed = leader.kill()
    second = follower.wait_for("^works with")
    assert second.time > killed
    assert int(second.text.split()[-1]) > int(first.text.split()[-1])
    assert not leader.processes()
    assert wait_for_reported_end(leader)["message"].count(NONCE_PREFIX) == 1  # None is doctor's.


# No proof


def test_the_status_after_a_lost_shim_is_no_proof_as_the_process_lives_on(node, namespace, fleet):
    def start(name):
        run = ["aioleader", "run", LEASE, "--fast-failover", "--", "sleep", "infinity"]
        return node.start_pod(namespace, name, container("main", *run), restartPolicy="Never").main

    leader = start("leader")
    leader.wait_for("leading as")
    follower = start("follower")
    follower.wait_for("waiting: ")
    first = leader.processes()[0]
    shim = first.parent()
    runc = Path(shim.exe()).with_name("runc")
    hidden = runc.rename(runc.with_name("hidden-runc"))
    try:
        shim.kill()
        ended = wait_for_reported_end(leader)
    finally:
        hidden.rename(runc)
    assert (ended["exitCode"], ended["reason"]) == (255, "Error")
    assert NONCE_PREFIX in ended["message"]
    assert first.status() != psutil.STATUS_ZOMBIE
    first.kill()
    follower.wait_for("leading as")
    assert follower.find("cannot shorten the wait: .* exit code 255")
    assert not follower.find(PROOF)


def test_a_pod_deleted_by_force_is_not_followed_while_its_process_lives(node, namespace, fleet):
    # The shell passes no SIGTERM on, so the worker works until the kubelet kills it.
    grace = {"terminationGracePeriodSeconds": 2}
    leader, _ = fleet.elect(BRIEF, shell='"$@"; exit', pod_spec=grace)
    with node.kubelet_frozen():
        leader.pod.delete(force=True)
        deleted = time.monotonic()
        assert leader.pod.get() is None
        leader.wait_for("tick", after=deleted + 1)
        assert node.cluster.holder(namespace, LEASE).startswith(leader.pod.name)
    assert_followed_after_the_expiry(fleet, deleted)
    leader.pod.wait_until_gone()


def test_a_frozen_leader_is_waited_for(fleet):
    leader, _ = fleet.elect(BRIEF)
    frozen = time.monotonic()
    leader.container.freeze()
    assert_followed_after_the_expiry(fleet, frozen)


def test_a_death_under_a_frozen_kubelet_is_waited_for_and_its_late_report_ends_no_term(node, fleet):
    leader, follower = fleet.elect(BRIEF)
    with node.kubelet_frozen():
        killed = leader.container.kill()
        start = assert_followed_after_the_expiry(fleet, killed)
    assert NONCE_PREFIX in wait_for_reported_end(leader.container)["message"]
    leader.wait_until_campaigning(after=killed)
    assert follower.wait_for("tick", after=time.monotonic() + 1).token == start.token


def test_a_sidecars_death_is_no_proof_even_with_a_nonce_of_its_own(fleet):
    nonce = NONCE_PREFIX + "5" * 32
    script = f"echo {nonce} >/dev/termination-log; echo marked; exec sleep infinity"
    leader, _ = fleet.elect(BRIEF, sidecars=[container("side", "sh", "-c", script)])
    leader.pod["side"].wait_for("marked")
    killed = leader.pod["side"].kill()
    assert nonce in wait_for_reported_end(leader.pod["side"])["message"]
    leader.container.freeze()
    assert_followed_after_the_expiry(fleet, killed)


def test_a_dead_worker_in_a_living_container_is_waited_for(fleet):
    # As under gunicorn, another worker takes its place, and shares the container's nonce.
    leader, follower = fleet.elect(BRIEF, shell='while true; do "$@"; done')
    _, worker = leader.container.processes()
    killed = time.monotonic()
    worker.kill()
    assert_followed_after_the_expiry(fleet, killed)
    assert leader.container.status()["restartCount"] == 0
    assert follower.container.find("cannot shorten the wait: .* only a worker")


@pytest.mark.parametrize(
    ("pod_spec", "cause"),
    [
        ({"shareProcessNamespace": True}, "shareProcessNamespace"),
        ({"hostname": "another"}, "set POD_NAME"),
    ],
    ids=["shared PID namespace", "another host name"],
)
def test_where_fast_failover_cannot_work_one_warning_says_why_and_a_death_is_waited_for(
    fleet, pod_spec, cause
):
    leader, follower = fleet.elect(BRIEF, pod_spec=pod_spec)
    leader.container.wait_for(CANNOT_WORK)
    assert_followed_after_the_expiry(fleet, leader.container.kill())
    for replica in (leader, follower):
        (warning,) = [line.text for line in replica.container.runs()[0] if CANNOT_WORK in line.text]
        assert cause in warning
    doctor = follower.container.run(*DOCTOR)
    assert doctor.returncode == 1
    assert cause in " ".join(doctor.stdout.split())
