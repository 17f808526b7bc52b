import asyncio
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from aioleader import ConfigurationError, Election
from aioleader.backends import LocalBackend
from aioleader.heartbeat import NodeHeartbeat
from aioleader.labels import LeaderLabel
from aioleader.testing import FakeCluster
from aioleader.upstream import ClusterUpstream, UpstreamSelector
from tests.support.paths import IMPORT_ROOT


async def announce(member, elected):
    pass


def hub(name="east", announce=announce):
    return SimpleNamespace(name=name, announce=announce)


def label(election=None, **options):
    return LeaderLabel(election or Election("web"), **{"selector": "a=b", "pod": "web-0"} | options)


def selector(upstreams=None, **options):
    return UpstreamSelector(
        [hub()] if upstreams is None else upstreams, **{"member": "m"} | options
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NodeHeartbeat("Node_1"), "not a valid Node name.*node-1"),
        (lambda: NodeHeartbeat("n", lease_duration=1.5), "whole seconds"),
        (lambda: NodeHeartbeat("n", interval=timedelta(minutes=1)), "try interval=10"),
        (lambda: NodeHeartbeat("n", interval=0), "out of range"),
        (lambda: NodeHeartbeat("n", update_attempts=0), "update_attempts=0"),
        (lambda: NodeHeartbeat("n", update_attempts=True), "update_attempts=True"),
        (lambda: NodeHeartbeat("n", backend="local"), "needs a Kubernetes cluster"),
        (lambda: NodeHeartbeat("n", backend=FakeCluster()), "FakeCluster is not"),
        (lambda: NodeHeartbeat("n", backend=""), "not a backend"),
        (lambda: label("web"), "follows an Election"),
        (lambda: label(Election("web", backend="standalone")), "needs a Kubernetes cluster"),
        (lambda: label(selector=""), "every pod of the namespace"),
        (lambda: label(selector="  "), "every pod of the namespace"),
        (lambda: label(selector={"app": "web"}), "must be a string"),
        (lambda: label(selector=","), "not a label selector"),
        (lambda: label(selector="app in (web"), "not a label selector"),
        (lambda: label(selector="app=we b"), "not a label selector"),
        (lambda: label(selector="app=w/b"), "not a valid value"),
        (lambda: label(selector="app=web,leader=true"), "take 'leader' out"),
        (lambda: label(key="is leader"), "not a valid label key"),
        (lambda: label(pod=""), "not a valid pod name"),
        (lambda: label(namespace="a.b"), "not a valid namespace"),
        (lambda: ClusterUpstream(""), "printable"),
        (lambda: ClusterUpstream("east", LocalBackend()), "needs a Kubernetes cluster"),
        (lambda: ClusterUpstream("east", lease_duration=0), "out of range"),
        (lambda: selector([]), "one or more upstreams"),
        (lambda: selector(hub()), "a list of"),
        (lambda: selector(["east"]), "a str is not an upstream"),
        (lambda: selector([hub(), hub()]), "two upstreams are named 'east'"),
        (lambda: selector([hub(name=7)]), "the name of"),
        (lambda: selector([hub(announce=lambda member, elected: None)]), "async def announce"),
        (lambda: selector([hub(announce=asyncio.Event().wait)]), r"f\(member, elected\)"),
        (lambda: selector(member=""), "member is ''"),
        (lambda: selector([ClusterUpstream("east")], member="Edge 7"), "edge-7"),
        (lambda: selector(interval="10"), "not a duration"),
        (lambda: selector(timeout=0), "out of range"),
        (lambda: selector(failure_threshold=0), "failure_threshold=0"),
        (lambda: selector(cleanup_grace=-1), "out of range"),
        (lambda: selector().job(label), "async def"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


async def test_a_label_refuses_an_election_that_defaults_to_another_backend(monkeypatch):
    monkeypatch.setenv("AIOLEADER_BACKEND", "standalone")
    election = Election("web")
    with pytest.raises(ConfigurationError, match="StandaloneBackend is not"):
        async with election.running(), label(election):
            pass


@pytest.mark.parametrize(
    "make", [lambda: NodeHeartbeat("n"), lambda: selector([ClusterUpstream("east", "kubernetes")])]
)
async def test_a_missing_kubeconfig_is_reported_on_each_entry(make):
    component = make()
    for _ in range(2):
        with pytest.raises(ConfigurationError, match=r"(?i)kubeconfig"):
            async with component:
                pass


def test_the_pod_defaults_to_pod_name_and_then_to_the_host_name(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "host-1")
    assert "pod='host-1'" in repr(label(pod=None))
    monkeypatch.setenv("POD_NAME", "web-7")
    assert "pod='web-7'" in repr(label(pod=None))


async def test_a_component_runs_once_at_a_time_and_can_be_left_from_another_task():
    component = selector()
    await asyncio.create_task(component.__aenter__())
    with pytest.raises(RuntimeError, match="already running"):
        await component.__aenter__()
    await asyncio.create_task(component.__aexit__(None, None, None))
    async with component, component.use() as upstream:
        assert upstream.name == "east"


def test_importing_the_components_leaves_the_slow_client_unimported(spawn):
    code = (
        "import sys, aioleader.heartbeat, aioleader.labels, aioleader.upstream;"
        "print(sys.modules.keys() & {'aiohttp', 'kubernetes_asyncio'})"
    )
    child = spawn([sys.executable, "-c", code], cwd=IMPORT_ROOT)
    assert (child.wait(), child.stdout) == (0, "set()\n")
