"""Each printed Role is the least, and is enough for its feature on a real API server."""

import json
import logging
import re
import shlex
from functools import partial

import pytest
import yaml

from aioleader import BackendError, Election, leader
from aioleader.backends import KubernetesBackend
from aioleader.heartbeat import NodeHeartbeat
from aioleader.labels import LeaderLabel
from tests.cli.conftest import apply_roles
from tests.support.cluster import account_user
from tests.support.waiting import eventually

TO = ["-n", "shop", "--service-account", "app"]
ALL_LEASES = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
LEASES = {**ALL_LEASES, "resourceNames": ["x"]}
KEYS_VERBS = ["get", "watch", "create", "update", "delete"]
SHARDS_VERBS = ["get", "list", "watch", "create", "update"]


def core(resource, *verbs, **more):
    return {"apiGroups": [""], "resources": [resource], "verbs": list(verbs), **more}


def refusals(cluster, namespace, resource):
    user = account_user(namespace, "app")
    return cluster.requests(user, status=403, resource=resource)


@pytest.mark.parametrize(
    ("arguments", "granted"),
    [
        (["x"], [("shop", {**LEASES, "verbs": ["get", "watch", "create", "update"]})]),
        (["x", "--shards"], [("shop", {**ALL_LEASES, "verbs": SHARDS_VERBS})]),
        (["x", "--keys"], [("shop", {**ALL_LEASES, "verbs": KEYS_VERBS})]),
        (["--events"], [("shop", core("events", "create"))]),
        (["--fast-failover"], [("shop", core("pods", "get", "watch"))]),
        (["--pod-label"], [("shop", core("pods", "list", "watch", "patch"))]),
        (
            ["x", "--heartbeat"],
            [
                ("kube-node-lease", {**LEASES, "verbs": ["get", "create", "update"]}),
                (None, core("nodes", "get", resourceNames=["x"])),
            ],
        ),
    ],
)
def test_each_feature_gets_its_rights_and_no_more(cli, arguments, granted):
    objects = list(yaml.safe_load_all(cli("rbac", *arguments, *TO).stdout))
    roles = [each for each in objects if "rules" in each]
    assert [(role["metadata"].get("namespace"), *role["rules"]) for role in roles] == granted
    assert json.loads(cli("rbac", *arguments, *TO, "-o", "json").stdout)["items"] == objects


def test_an_account_may_be_named_as_the_api_server_names_it(cli):
    short, full = (
        cli("rbac", "x", "-n", "shop", "--service-account", account)
        for account in ("home:app", account_user("home", "app"))
    )
    assert (full.status, full.stdout) == (0, short.stdout)


@pytest.mark.parametrize("name", ["1e3", "y", "x" * 253], ids=["number", "boolean", "longest"])
def test_kubectl_takes_names_that_look_like_something_else(cli, cluster, namespace, name):
    manifest = cli("rbac", name, "-n", namespace, "--service-account", name).stdout
    apply_roles(cluster, manifest, account_user(namespace, name))
    (role,) = cluster.get(f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles")[
        "items"
    ]
    assert role["rules"][0]["resourceNames"] == [name]


async def test_the_role_with_events_is_enough_to_elect_watch_and_record(
    account, cluster, namespace
):
    backend = KubernetesBackend(kubeconfig=account("job", "--events")())
    async with Election("job", backend=backend).running() as election, election.lead():
        await eventually(lambda: cluster.get(f"/api/v1/namespaces/{namespace}/events")["items"])
        user = account_user(namespace, "app")
        await eventually(lambda: cluster.requests(user, verb="watch", status=200))
    assert cluster.holder(namespace, "job") is None
    assert refusals(cluster, namespace, "leases") == []


async def test_the_role_with_pod_label_is_enough_to_move_the_label(account, cluster, namespace):
    pods = f"/api/v1/namespaces/{namespace}/pods"
    for name, labels in {"web-0": {}, "web-1": {"leader": "true"}}.items():
        metadata = {"name": name, "labels": {"app": "web", **labels}}
        spec = {"containers": [{"name": "web", "image": "web"}]}
        cluster.request("POST", pods, {"metadata": metadata, "spec": spec})

    def labelled():
        found = cluster.get(f"{pods}?labelSelector=leader")["items"]
        return [pod["metadata"]["name"] for pod in found]

    backend = KubernetesBackend(kubeconfig=account("job", "--pod-label")())
    election = Election("job", backend=backend)
    async with election.running(), LeaderLabel(election, selector="app=web", pod="web-0"):
        await eventually(lambda: labelled() == ["web-0"])
        cluster.request("PATCH", f"{pods}/web-1", {"metadata": {"labels": {"leader": "true"}}})
        await eventually(lambda: labelled() == ["web-0"])
    assert labelled() == []
    assert refusals(cluster, namespace, "pods") == []


def follow_advice(cli, cluster, user, message):
    command = re.search(r"`aioleader (rbac [^`]*)`", message)[1]
    apply_roles(cluster, cli(*shlex.split(command)).stdout, user)


async def test_the_command_in_a_keyed_locks_refusal_grants_all_that_it_needs(
    cli, cluster, namespace, tmp_path
):
    async def take():
        async with leader("export", key=1, backend=backend, acquire_timeout=0):
            pass

    token = cluster.service_account(namespace, "app")
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    backend = KubernetesBackend(kubeconfig=config)
    with pytest.raises(BackendError, match="--keys") as refusal:
        await take()
    follow_advice(cli, cluster, account_user(namespace, "app"), str(refusal.value))
    await take()


async def test_the_command_in_a_heartbeats_refusal_grants_all_that_it_needs(
    cli, cluster, namespace, tmp_path
):
    name = f"node-{namespace}"
    node = cluster.request("POST", "/api/v1/nodes", {"metadata": {"name": name}})
    config = cluster.kubeconfig(
        tmp_path / "config", token=cluster.service_account(namespace, "app")
    )
    heartbeat = NodeHeartbeat(name, backend=KubernetesBackend(kubeconfig=config))
    with pytest.raises(BackendError) as refusal:
        await heartbeat.beat()
    follow_advice(cli, cluster, account_user(namespace, "app"), str(refusal.value))
    await heartbeat.beat()
    created = cluster.lease("kube-node-lease", name)
    await heartbeat.beat()
    assert created["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"]
    assert cluster.lease("kube-node-lease", name)["spec"] != created["spec"]


async def test_the_commands_in_an_elections_refusals_work_for_an_account_from_elsewhere(
    cli, cluster, namespace, tmp_path, caplog
):
    home = cluster.namespace()
    config = cluster.kubeconfig(tmp_path / "config", token=cluster.service_account(home, "app"))
    election = Election("job", backend=KubernetesBackend(namespace, kubeconfig=config))
    follow = partial(follow_advice, cli, cluster, account_user(home, "app"))
    caplog.set_level(logging.INFO, "aioleader")
    async with election.running():
        follow(str(await eventually(lambda: election.report().error)))
        await eventually(lambda: election.is_leader)
        (advice, *_) = await eventually(lambda: [m for m in caplog.messages if "--events" in m])
    follow(advice)
    async with election.running():
        await eventually(lambda: cluster.get(f"/api/v1/namespaces/{namespace}/events")["items"])
