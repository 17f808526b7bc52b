"""Labels and an owner on the Leases that the Kubernetes backend writes."""

import pytest

from aioleader import ConfigurationError
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from tests.support.admission import label_policy
from tests.support.waiting import eventually

LABELS = {"app.kubernetes.io/name": "web"}
OWNER = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "1234"}


async def lead_once(election):
    async with election.running():
        await eventually(lambda: election.is_leader)


async def test_a_new_lease_gets_the_labels_and_owner_and_keeps_them_under_other_holders(
    cluster, namespace, on_cluster
):
    owner = {**OWNER, "controller": True}
    await lead_once(on_cluster("a", labels=LABELS, owner_reference=owner))
    await lead_once(on_cluster("b"))
    metadata = cluster.lease(namespace, "web")["metadata"]
    assert (metadata["labels"], metadata["ownerReferences"]) == (LABELS, [owner])


async def test_a_lease_that_exists_gets_the_labels_but_no_owner(cluster, namespace, on_cluster):
    cluster.create_lease(namespace, "web", labels={"made-by": "helm"})
    await lead_once(on_cluster("a", labels=LABELS, owner_reference=OWNER))
    metadata = cluster.lease(namespace, "web")["metadata"]
    assert metadata["labels"] == {"made-by": "helm"} | LABELS
    assert "ownerReferences" not in metadata


async def test_labels_satisfy_an_admission_policy_that_is_newer_than_the_leases(
    cluster, namespace, kubeconfig, on_cluster
):
    async def run_once(team):
        await lead_once(on_cluster("a", labels={"team": team}))
        backend = KubernetesBackend(kubeconfig=kubeconfig, labels={"team": team})
        async with Shards("mail", 1, backend=backend).running() as shards:
            await eventually(lambda: shards.owned)
            await shards.owned[0].save("team", team)

    await run_once("old")
    with label_policy(cluster, namespace, "team", "new"):
        await run_once("new")
    labels = cluster.lease(namespace, "mail.checkpoint-0-of-1")["metadata"]["labels"]
    assert labels == {"team": "new", "aioleader/checkpoint": "true"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["app"]}, "must be a mapping"),
        ({"labels": {"my app": "web"}}, "not a valid label key"),
        ({"labels": {"aioleader/checkpoint": "true"}}, "choose another key"),
        ({"labels": {"replicas": 3}}, "not a valid value"),
        ({"owner_reference": {**OWNER, "uid": ""}}, "apiVersion, kind, name and uid"),
        ({"owner_reference": {**OWNER, "controller": "yes"}}, "at most the booleans"),
    ],
)
def test_wrong_labels_and_owners_are_refused_before_any_request(options, message):
    with pytest.raises(ConfigurationError, match=message):
        KubernetesBackend(**options)
