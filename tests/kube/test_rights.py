"""Roles that lack something, and namespaces that are missing."""

import pytest

from aioleader import BackendError, leader
from aioleader.backends import KubernetesBackend
from tests.support.cluster import lease_rule
from tests.support.probes import follows, leads, logged
from tests.support.replicas import LEASE, timings
from tests.support.waiting import eventually


async def refusal(backend):
    with pytest.raises(BackendError) as caught:
        async with leader(LEASE, backend=backend, acquire_timeout=30, **timings(3, 1.5, 0.3)):
            pass
    assert caught.value.refused
    return str(caught.value)


async def test_a_role_without_update_gives_an_error_that_says_how_to_grant_it(
    new_account, namespace
):
    message = await refusal(new_account("get create watch").backend())
    assert 'cannot update resource "leases"' in message
    assert f'in the namespace "{namespace}"' in message
    assert f"aioleader rbac {LEASE} --namespace {namespace} --service-account account-0" in message


async def test_an_account_in_another_namespace_is_named_with_it(account, cluster, namespace):
    other = cluster.namespace()
    message = await refusal(KubernetesBackend(other, kubeconfig=account.kubeconfig()))
    assert f"{LEASE} --namespace {other} --service-account {namespace}:account-0`" in message


async def test_a_missing_namespace_gives_an_error_that_names_it(kubeconfig):
    message = await refusal(KubernetesBackend("nowhere", kubeconfig=kubeconfig))
    assert 'namespaces "nowhere" not found. Create that namespace' in message


async def test_an_election_leads_and_watches_once_its_role_arrives(
    new_account, candidate, cluster, namespace
):
    account = new_account("get")
    async with candidate(account.backend()).running() as election:
        await eventually(lambda: account.requests(verb="watch", status=403))
        assert (await eventually(lambda: election.report().error)).status == 403
        cluster.grant(account.user, [lease_rule("create", "update", "watch")], namespace)
        await leads(election)
        await eventually(lambda: account.requests(verb="watch", status=200))


async def test_without_the_right_to_watch_a_follower_polls_and_says_so_once(
    account, new_account, candidate, caplog
):
    blind = new_account("get create update")
    first, second = candidate(account.backend(), identity="first"), candidate(blind.backend())
    async with first.running():
        await leads(first)
        async with second.running():
            await follows(second, "first")
            await eventually(lambda: len(blind.requests(verb="watch", status=403)) >= 2)
            await first.resign()
            await leads(second)
    (warning,) = logged(caplog, "no right to watch")
    assert warning.levelname == "WARNING"
    assert f"aioleader rbac {LEASE} --namespace" in warning.getMessage()
