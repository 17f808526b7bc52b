import asyncio
import contextlib
import signal
import sys
import time

import pytest

from aioleader import Election
from aioleader.labels import LeaderLabel
from tests.support.cluster import lease_rule
from tests.support.paths import IMPORT_ROOT
from tests.support.pods import LABEL_RULE, Pods
from tests.support.waiting import eventually

RULES = [lease_rule("get", "watch", "create", "update", names=["web"]), LABEL_RULE]
SHORT = {"lease_duration": 5, "renew_deadline": 4, "retry_period": 0.5}

REPLICA = f"""
import asyncio
from aioleader import Election
from aioleader.labels import LeaderLabel

async def main():
    election = Election("web", backend="kubernetes", **{SHORT})
    async with LeaderLabel(election, selector="app=web"):
        await election.run()

asyncio.run(main())
"""


@pytest.fixture
def pods(cluster, namespace):
    pods = Pods(cluster, namespace)
    pods.create("a")
    pods.create("b")
    return pods


@pytest.fixture
def replica(cluster, namespace, account):
    """`async with replica(pod)` runs an election and its label, and gives it and its user."""

    @contextlib.asynccontextmanager
    async def run(pod, *, selector="app=web", port=None, **options):
        user, backend = await asyncio.to_thread(account, cluster, namespace, RULES, port=port)
        election = Election("web", backend=backend, **{"lease_duration": 60} | options)
        async with election.running(), LeaderLabel(election, selector=selector, pod=pod):
            yield election, user

    return run


async def test_the_label_follows_a_handover_and_goes_before_the_release(
    cluster, namespace, pods, replica
):
    async with replica("a") as (first, _):
        await pods.settle_on("a")
        async with replica("b") as (second, _):
            await eventually(lambda: second.report().holder)
            await first.resign()
            await pods.settle_on("b")
            assert pods.version("a") < second.term.token < pods.version("b")
    assert pods.labelled() == set()
    assert not cluster.requests(namespace=namespace, resource="pods", status=403)


async def test_the_label_moves_when_the_leader_is_cut_off(pods, replica, proxy, caplog):
    link = proxy()
    async with replica("a", port=link.port, **SHORT) as (first, _):
        await pods.settle_on("a")
        async with replica("b") as (second, _):
            await eventually(lambda: second.report().holder)
            link.black_hole()
            await pods.settle_on("b")
            assert pods.version("a") < pods.version("b")
            link.heal()
            await eventually(lambda: first.report().holder == second.identity)
            assert pods.labelled() == {"b"}
            assert "overrun" not in caplog.text


async def test_a_cut_off_leader_clears_its_own_label_when_it_is_back(
    cluster, namespace, pods, replica, proxy
):
    link = proxy()
    async with replica("a", port=link.port, **SHORT) as (election, _):
        await pods.settle_on("a")
        link.refuse()
        spec = {"holderIdentity": "elsewhere", "leaseDurationSeconds": 3600}
        cluster.patch_lease(namespace, "web", {"spec": spec})
        await eventually(lambda: not election.is_leader)
        assert pods.labelled() == {"a"}
        link.heal()
        await pods.settle_on()


async def test_the_label_moves_after_a_sigkill_and_is_removed_at_a_sigterm(
    cluster, namespace, pods, spawn, tmp_path
):
    token = cluster.service_account(namespace, "web", RULES)
    kubeconfig = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)

    def start(pod):
        env = {"KUBECONFIG": kubeconfig, "POD_NAME": pod}
        return spawn([sys.executable, "-c", REPLICA], env=env, cwd=IMPORT_ROOT)

    first = start("a")
    await pods.settle_on("a")
    first.signal(signal.SIGKILL)
    second = start("b")
    await pods.settle_on("b")
    second.signal(signal.SIGTERM)
    assert second.wait() == 143
    assert (pods.labelled(), cluster.holder(namespace, "web")) == (set(), None)
    assert pods.version("b") < int(cluster.lease(namespace, "web")["metadata"]["resourceVersion"])


async def test_stray_labels_are_removed_also_from_new_pods_and_nothing_else_changes(pods, replica):
    def content(pod):
        del pod["metadata"]["resourceVersion"], pod["metadata"]["managedFields"]
        return pod

    pods.create("other-app", {"app": "db", "leader": "true"})
    before = content(pods.create("c", {"tier": "x", "leader": "true"}, annotations={"k": "v"}))
    async with replica(
        "a", selector=" app in (web, api), !canary,tier!=z ,example.com/n notin (1)"
    ):
        await pods.settle_on("a", "other-app")
        for disturb in (
            lambda: pods.label("b", "true"),
            lambda: pods.label("a", "false"),
            lambda: pods.create("late", {"leader": "true"}),
        ):
            disturb()
            await pods.settle_on("a", "other-app")
    del before["metadata"]["labels"]["leader"]
    assert content(pods.request("GET", "c")) == before


async def test_a_terminating_leader_loses_the_label(pods, replica):
    pods.create("c", finalizers=["example.com/hold"])
    async with replica("c") as (election, _):
        await pods.settle_on("c")
        pods.request("DELETE", "c")
        await pods.settle_on()
        pods.label("b", "true")
        await pods.settle_on()
        assert election.is_leader


async def test_a_terminating_leader_hands_over_with_the_labels_own_rights(
    cluster, namespace, pods, replica
):
    async with replica("a") as (first, _):
        await pods.settle_on("a")
        async with replica("b") as (second, _):
            pods.delete("a")
            await pods.settle_on("b")
            assert pods.version("a") < second.term.token
            await eventually(lambda: first.report().holder == second.identity)
    assert not cluster.requests(namespace=namespace, status=403)


async def test_a_leader_whose_pod_is_deleted_by_force_hands_over_to_the_new_pod_of_that_name(
    cluster, namespace, pods, replica
):
    def annotations():
        return cluster.lease(namespace, "web")["metadata"]["annotations"]

    async with replica("a") as (old, _):
        await pods.settle_on("a")
        pods.delete("a", force=True)
        await eventually(lambda: "aioleader/invitation" in annotations())
        pods.create("a", {"leader": "true"})
        await pods.settle_on()
        assert old.is_leader
        async with replica("a") as (new, _):
            await pods.settle_on("a")
            assert new.term.token < pods.version("a")
            assert "aioleader/invitation" not in annotations()


async def test_a_follower_worker_in_the_leaders_pod_never_removes_the_label(cluster, pods, replica):
    async with replica("a", identity="one"):
        await pods.settle_on("a")
        version = pods.version("a")
        async with replica("a", identity="two") as (follower, user):
            await eventually(lambda: follower.report().holder == "one")
            await eventually(lambda: cluster.requests(user, resource="pods", verb="watch"))
            await asyncio.sleep(0.5)
        assert pods.version("a") == version
        assert not cluster.requests(user, verb="patch")


@pytest.mark.parametrize("holder", ["b_1f2e", "custom"])
async def test_a_restarted_container_removes_the_label_that_it_left_behind(
    cluster, namespace, pods, replica, holder
):
    cluster.create_lease(namespace, "web", {"holderIdentity": holder, "leaseDurationSeconds": 3600})
    pods.label("a", "true")
    pods.label("b", "true")
    async with replica("a"):
        await pods.settle_on("b")


async def test_500_pods_cost_no_request_in_steady_state(cluster, pods, replica):
    for number in range(498):
        pods.create(f"web-{number}", {"leader": "true"} if number % 20 == 0 else {})
    async with replica("a") as (_, user):
        await pods.settle_on("a")
        pods.label("web-1", "true")  # Only the watch can show this one, so it is open by then.
        await pods.settle_on("a")
        since = time.time()
        for number in range(10):
            pods.request("PATCH", f"web-{number}", {"metadata": {"annotations": {"k": "v"}}})
        await asyncio.sleep(2)
        assert cluster.requests(user, since=since, resource="pods") == []
        assert len(cluster.requests(user, verb="patch", status=200)) == 25 + 1 + 1


async def test_pods_whose_annotations_add_up_to_megabytes_are_labelled(pods, replica):
    for number in range(100):
        labels = {"leader": "true"} if number == 99 else {}
        pods.create(f"web-{number}", labels, annotations={"config": "x" * 42_000})
    async with replica("web-0"):
        await pods.settle_on("web-0")
