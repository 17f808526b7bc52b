import asyncio
import secrets
import time

import pytest

from aioleader import BackendError
from aioleader.heartbeat import NodeHeartbeat
from tests.support.cluster import Cluster, lease_rule
from tests.support.waiting import eventually

NAMESPACE = "kube-node-lease"
GRACE = 5


@pytest.fixture
def node():
    return f"edge-{secrets.token_hex(4)}"


@pytest.fixture
def agent(account, node):
    """`agent(cluster)` gives a user with a heartbeat's rights and no more, and its backend."""

    def create(cluster, **options):
        user, backend = account(cluster, cluster.namespace(), **options)
        cluster.grant(user, [lease_rule("get", "create", "update", names=[node])], NAMESPACE)
        rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}
        cluster.grant(user, [rule | {"resourceNames": [node]}])
        return user, backend

    return create


def register(cluster, node):
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    body = {"metadata": {"name": node}, "status": status}
    return cluster.request("POST", "/api/v1/nodes", body)["metadata"]["uid"]


def ready(cluster, node):
    conditions = cluster.get(f"/api/v1/nodes/{node}")["status"]["conditions"]
    return next(each["status"] for each in conditions if each["type"] == "Ready")


def owners(cluster, node):
    lease = cluster.lease(NAMESPACE, node) or {"metadata": {}}
    return [(o["kind"], o["name"], o["uid"]) for o in lease["metadata"].get("ownerReferences", [])]


async def test_each_beat_after_the_first_is_one_update(cluster, agent, node):
    user, backend = agent(cluster)
    uid = register(cluster, node)
    heartbeat = NodeHeartbeat(node, backend=backend)
    await heartbeat.beat()
    first, since = cluster.lease(NAMESPACE, node)["spec"], time.time()
    assert (first["holderIdentity"], first["leaseDurationSeconds"]) == (node, 40)
    assert owners(cluster, node) == [("Node", node, uid)]
    for _ in range(3):
        await heartbeat.beat()
    await eventually(lambda: len(cluster.requests(user, since=since, verb="update")) == 3)
    assert [request.status for request in cluster.requests(user, since=since)] == [200] * 3
    assert cluster.lease(NAMESPACE, node)["spec"]["renewTime"] > first["renewTime"]


async def test_the_heartbeat_works_before_the_node_is_registered_and_after_an_outside_edit(
    cluster, agent, node
):
    heartbeat = NodeHeartbeat(node, backend=agent(cluster)[1])
    await heartbeat.beat()
    assert (cluster.holder(NAMESPACE, node), owners(cluster, node)) == (node, [])
    uid = register(cluster, node)
    cluster.patch_lease(NAMESPACE, node, {"metadata": {"labels": {"zone": "a"}}})
    await heartbeat.beat()
    assert owners(cluster, node) == [("Node", node, uid)]
    assert cluster.lease(NAMESPACE, node)["metadata"]["labels"] == {"zone": "a"}


async def test_a_missing_right_is_raised_with_its_remedy(cluster, namespace, account, node):
    heartbeat = NodeHeartbeat(node, backend=account(cluster, namespace)[1])
    with pytest.raises(BackendError, match=f"aioleader rbac {node} .* --heartbeat"):
        await heartbeat.beat()


async def test_the_heartbeat_recovers_from_an_outage(cluster, agent, node, proxy):
    link = proxy()
    backend = agent(cluster, port=link.port)[1]
    async with NodeHeartbeat(node, interval=0.1, backend=backend) as heartbeat:
        await eventually(lambda: heartbeat.healthy)
        link.refuse()
        await eventually(lambda: not heartbeat.healthy)
        assert "cannot reach" in str(heartbeat.last_error)
        link.heal()
        await eventually(lambda: heartbeat.healthy)


async def test_the_real_controllers_see_the_node_live_be_replaced_and_fall_silent(
    own_cluster, agent, node
):
    cluster, backend = own_cluster, agent(own_cluster)[1]
    first = register(cluster, node)
    register(cluster, "silent")
    async with NodeHeartbeat(node, interval=0.25, backend=backend) as heartbeat:
        await eventually(lambda: heartbeat.healthy)
        cluster.node_controller(GRACE)
        await eventually(lambda: ready(cluster, "silent") == "Unknown", 90)
        await asyncio.sleep(2)
        assert ready(cluster, node) == "True"
        assert owners(cluster, node) == [("Node", node, first)]

        cluster.request("DELETE", f"/api/v1/nodes/{node}")
        await eventually(lambda: "was deleted" in str(heartbeat.last_error), 60)
        assert cluster.lease(NAMESPACE, node) is None
        second = register(cluster, node)
        await eventually(lambda: owners(cluster, node) == [("Node", node, second)])
        assert ready(cluster, node) == "True"
    await eventually(lambda: ready(cluster, node) == "Unknown", 60)


class OwnerEnforcingCluster(Cluster):
    """As on OpenShift: to change an object's owners takes the right to delete it."""

    def _spawn(self, program, *args):
        if program == "kube-apiserver":
            args += ("--enable-admission-plugins=OwnerReferencesPermissionEnforcement",)
        return super()._spawn(program, *args)


@pytest.mark.cluster
async def test_renewals_continue_where_setting_an_owner_needs_the_right_to_delete(
    agent, node, caplog, monkeypatch
):
    monkeypatch.setattr("aioleader.heartbeat._heartbeat._OWNER_PAUSE", 0)
    with OwnerEnforcingCluster() as cluster:
        user, backend = agent(cluster)
        heartbeat = NodeHeartbeat(node, backend=backend)
        await heartbeat.beat()
        uid = register(cluster, node)
        renewals = set()
        for _ in range(3):
            await heartbeat.beat()
            renewals.add(cluster.lease(NAMESPACE, node)["spec"]["renewTime"])
        assert (len(renewals), owners(cluster, node)) == (3, [])
        (warning,) = caplog.messages
        assert "Grant `delete` on this Lease" in warning
        assert "aioleader rbac" not in warning

        cluster.grant(user, [lease_rule("delete", names=[node])], NAMESPACE)
        await heartbeat.beat()
        assert owners(cluster, node) == [("Node", node, uid)]
