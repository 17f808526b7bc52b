"""`FakeCluster`, as users' tests use it."""

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from aioleader import ConfigurationError, Election, leader
from aioleader.heartbeat import NodeHeartbeat
from aioleader.labels import LeaderLabel
from aioleader.testing import FakeCluster
from aioleader.upstream import ClusterUpstream
from tests.support.waiting import wait_until


def test_a_test_steers_an_app_that_runs_on_the_test_clients_thread():
    election = Election("work")
    with FakeCluster().as_default() as cluster, TestClient(FastAPI(lifespan=election.lifespan)):
        wait_until(lambda: election.is_leader)
        assert cluster.holder("work") == election.identity
        cluster.hand_over("work", to="rival")
        wait_until(lambda: election.report().holder == "rival")
        cluster.release("work")
        wait_until(lambda: election.is_leader)
    assert cluster.holder("work") is None


def test_a_test_freezes_and_kills_an_app_on_another_thread():
    election = Election("work")
    with FakeCluster().as_default() as cluster, TestClient(FastAPI(lifespan=election.lifespan)):
        wait_until(lambda: election.is_leader)
        cluster.freeze(election)
        cluster.hand_over("work")
        assert election.is_leader
        cluster.thaw(election)
        wait_until(lambda: not election.is_leader)
        cluster.release("work")
        wait_until(lambda: election.is_leader)
        cluster.kill(election)
        wait_until(lambda: not election.is_leader)
    assert cluster.holder("work") == election.identity


async def test_only_an_outsider_can_be_made_to_release():
    cluster = FakeCluster()
    async with leader("work", backend=cluster):
        with pytest.raises(ConfigurationError, match="resign"):
            cluster.release("work")


async def test_as_default_ends_with_its_block():
    with FakeCluster().as_default() as cluster:
        async with leader("work", backend="kubernetes", identity="a"):
            assert cluster.holder("work") == "a"
    async with leader("work", backend="local"):
        assert cluster.holder("work") is None


@pytest.mark.parametrize("options", [{}, {"backend": "kubernetes"}], ids=["default", "named"])
@pytest.mark.parametrize("made", ["inside", "before"])
@pytest.mark.parametrize("kind", ["heartbeat", "upstream", "label"])
async def test_under_as_default_no_component_reaches_a_cluster(
    kubeconfig, monkeypatch, kind, made, options
):
    def make():
        if kind == "label":
            return LeaderLabel(Election("work", **options), selector="app=a", pod="pod")
        if kind == "upstream":
            return ClusterUpstream("hub", **options)
        return NodeHeartbeat("node", **options)

    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    monkeypatch.setenv("AIOLEADER_BACKEND", "kubernetes")
    component = make() if made == "before" else None
    with FakeCluster().as_default(), pytest.raises(ConfigurationError, match="FakeCluster"):
        component = component or make()
        if kind == "upstream":
            await component.announce("member", None)
        else:
            async with component:
                pass
