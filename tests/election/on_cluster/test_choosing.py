"""Real processes choose their leader, on a real API server."""

import signal
import sys
import time

import pytest

from tests.support.cluster import lease_rule
from tests.support.paths import IMPORT_ROOT
from tests.support.pods import LABEL_RULE, Pods
from tests.support.replicas import LEASE, Fleet, timings
from tests.support.waiting import wait_until

# A whole second lies between two ranks, and nothing expires before the test gives up waiting.
TIMING = timings(120, 90, 8)
PREEMPT_AFTER = 3
RULES = [lease_rule("get", "watch", "create", "update", names=[LEASE]), LABEL_RULE]


@pytest.fixture
def fleet(cluster, namespace, spawn, proxy, tmp_path):
    token = cluster.service_account(namespace, "web", RULES)

    def route(proxy):
        path = tmp_path / f"config-{proxy.port}"
        return cluster.kubeconfig(path, namespace=namespace, token=token, port=proxy.port)

    fleet = Fleet(
        spawn, proxy, route, tmp_path, program="tests.election.on_cluster.labelled_worker"
    )
    yield fleet
    fleet.check_one_at_a_time()


def test_the_lease_goes_by_rank_by_name_by_preemption_and_from_a_deleted_pod(
    cluster, namespace, kubeconfig, spawn, fleet
):
    """This is one test, since each step reuses the processes of the last, which are slow to
    start."""
    pods, order = Pods(cluster, namespace), []
    for rank in (0, 2, 3, 4):
        pods.create(f"web-{rank}")

    def start(rank, **options):
        return fleet.start(TIMING, pod=f"web-{rank}", rank=rank, **options)

    def expect_next_leader(replica, pod):
        order.append(replica.process.pid)
        term = fleet.term(len(order))
        assert term.pid == replica.process.pid
        wait_until(lambda: pods.labelled() == {pod})
        return term

    first = start(0)
    expect_next_leader(first, "web-0")
    second, third, fourth = (start(rank) for rank in (2, 3, 4))
    for replica in (second, third, fourth):
        replica.process.wait_for("waiting: ", 60)

    # Rank 2 takes the free Lease, though it is the last to hear of it.
    second.proxy.delay_replies(0.05)
    first.process.signal(signal.SIGTERM)
    expect_next_leader(second, "web-2")

    # A named successor goes before rank 3.
    words = ["resign", LEASE, "--to", "web-4", "--kubeconfig", kubeconfig]
    resign = spawn([sys.executable, "-m", "aioleader", *words], cwd=IMPORT_ROOT)
    assert resign.wait(60) == 0
    expect_next_leader(fourth, "web-4")

    # Rank 0 returns, and takes the Lease back. Rank 4 works until then.
    favourite = start(0, preempt_after=PREEMPT_AFTER)
    joined = favourite.wait_for("joins")
    expect_next_leader(favourite, "web-0")
    assert fourth.wait_for("cancel").time > joined.time + PREEMPT_AFTER
    time.sleep(PREEMPT_AFTER + 1)
    assert not favourite.events("cancel")

    # Its pod is deleted, and no signal is sent. It makes way, and preempts no more.
    pods.delete("web-0")
    term = expect_next_leader(second, "web-2")
    assert pods.version("web-0") < term.token < pods.version("web-2")
    time.sleep(PREEMPT_AFTER + 1)
    assert pods.request("GET", "web-0")["metadata"]["deletionTimestamp"]
    assert favourite.process.returncode is None
    assert not second.events("cancel")[1:]

    assert [term.pid for term in fleet.events("start")] == order
    assert not cluster.requests(namespace=namespace, resource="pods", status=403)
