"""Kubernetes Events, on a real API server."""

import asyncio
import http.client
import logging
import re
import select
import socket

import pytest

from aioleader import Election
from aioleader._kube import events as recording
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from tests.support.cluster import ApiError, account_user, lease_rule
from tests.support.front import Front, reply
from tests.support.ports import HOST
from tests.support.replicas import AMPLE
from tests.support.waiting import eventually, wait_until

LEASE_RULE = lease_rule("get", "watch", "create", "update")
EVENT_RULE = {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


@pytest.fixture
def events(cluster, namespace):
    return lambda: cluster.get(f"/api/v1/namespaces/{namespace}/events")["items"]


@pytest.fixture
def account(cluster, namespace, tmp_path):
    """`account(rules)` gives the kubeconfig of the service account "app"."""

    def account(rules):
        token = cluster.service_account(namespace, "app", rules)
        return cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)

    return account


@pytest.fixture
def stalled_events(cluster, namespace):
    """Have the server hold each Event for an admission webhook that never answers.

    The fixture gives a function that says whether one is being held.
    """
    with socket.create_server((HOST, 0)) as listener:
        webhook = {
            "name": "stall.aioleader.test",
            "clientConfig": {"url": f"https://{HOST}:{listener.getsockname()[1]}"},
            "rules": [
                {
                    "apiGroups": [""],
                    "apiVersions": ["v1"],
                    "resources": ["events"],
                    "operations": ["CREATE"],
                }
            ],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        }

        def is_held():
            return bool(select.select([listener], [], [], 0)[0])

        def in_force():
            path = f"/api/v1/namespaces/{namespace}/events?dryRun=All&timeout=300ms"
            probe = {"metadata": {"name": "probe"}, "involvedObject": {"namespace": namespace}}
            try:
                cluster.request("POST", path, probe)
            # The timeout may show as any of these errors.
            except (ApiError, OSError, http.client.HTTPException):
                return is_held()
            return False

        cluster.request("POST", WEBHOOKS, {"metadata": {"name": namespace}, "webhooks": [webhook]})
        try:
            wait_until(in_force)
            while is_held():
                listener.accept()[0].close()
            yield is_held
        finally:
            cluster.request("DELETE", f"{WEBHOOKS}/{namespace}")


async def hand_over(a, b):
    await a.resign()
    await eventually(lambda: b.is_leader)


@pytest.fixture
def two(stack):
    async def two(a, b):
        await stack.enter_async_context(a.running())
        await eventually(lambda: a.is_leader)
        await stack.enter_async_context(b.running())
        await eventually(lambda: b.report().holder)
        return a, b

    return two


async def test_a_handover_shows_in_kubectl_describe_as_client_go_records_it(
    cluster, namespace, on_cluster, account, events, two, monkeypatch
):
    monkeypatch.setenv("POD_NAME", "web-0")
    config = account([LEASE_RULE, EVENT_RULE])
    await hand_over(*await two(*(on_cluster(name, kubeconfig=config) for name in "ab")))
    await eventually(lambda: len(events()) == 3)
    described = cluster.kubectl("describe", "lease", "web", "--namespace", namespace)
    rows = re.findall(r"Normal +LeaderElection +\d+s +web +(.+)", described)
    assert sorted(rows) == ["a became leader", "a stopped leading", "b became leader"], described
    assert [event["source"] for event in events()] == [{"component": "web", "host": "web-0"}] * 3


async def test_an_event_records_the_end_of_a_term_when_the_election_stops(on_cluster, events):
    # The exit waits only half a second for it, so on a busy machine the Event may be missing.
    async def recorded():
        async with on_cluster("a").running() as election:
            await eventually(lambda: election.is_leader)
        return "a stopped leading" in [event["message"] for event in events()]

    await eventually(recorded)


async def test_a_member_of_some_shards_records_events_on_its_seat(kubeconfig, events):
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    async with Election("other", backend=backend).running():  # This keeps the backend open.
        async with Shards("mail", 2, backend=backend, identity="a").running() as shards:
            await eventually(lambda: shards.owned)

        def on_the_seat():
            of_seat = (each for each in events() if each["involvedObject"]["name"] == "mail.seat-0")
            return sorted(each["message"] for each in of_seat)

        await eventually(lambda: on_the_seat() == ["a gave up this seat", "a took this seat"])


async def test_the_longest_lease_name_gets_events_too(kubeconfig, events):
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    async with Election("a" * 235 + "." + "b" * 17, backend=backend).running():
        await eventually(events)


async def test_without_the_right_to_create_events_there_is_one_request_and_one_log_line(
    cluster, namespace, on_cluster, account, two, caplog
):
    caplog.set_level(logging.INFO, "aioleader")
    a, b = await two(on_cluster("a", kubeconfig=account([LEASE_RULE])), on_cluster("b"))
    await eventually(lambda: "recording no Events" in caplog.text)
    await hand_over(a, b)
    await hand_over(b, a)
    assert a.report().error is None
    assert caplog.text.count("recording no Events") == 1
    assert "--service-account app --events" in caplog.text
    user = account_user(namespace, "app")
    assert len(await eventually(lambda: cluster.requests(user, resource="events"))) == 1


async def test_events_are_recorded_again_once_the_right_to_create_them_is_granted(
    cluster, namespace, on_cluster, account, events, two, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "aioleader")
    assert recording.FORBIDDEN_PAUSE <= 60
    monkeypatch.setattr(recording, "FORBIDDEN_PAUSE", 0)
    a, b = await two(on_cluster("a", kubeconfig=account([LEASE_RULE])), on_cluster("b"))
    await eventually(lambda: "recording no Events" in caplog.text)
    cluster.grant(account_user(namespace, "app"), [EVENT_RULE], namespace)
    await hand_over(a, b)
    await eventually(lambda: "recording Events again" in caplog.text)
    assert "a stopped leading" in [event["message"] for event in events()]


async def test_an_event_outlasts_the_403_of_a_server_that_is_starting(
    cluster, namespace, events, tmp_path
):
    token = cluster.service_account(namespace, "app", [LEASE_RULE, EVENT_RULE])

    def messages():
        return [each["message"] for each in events()]

    async with Front(cluster, token, namespace, tmp_path) as front:
        backend = KubernetesBackend(kubeconfig=front.kubeconfig())
        election = Election("web", identity="a", backend=backend, **AMPLE)
        async with election.running():
            await eventually(messages)
            front.answers["POST"] = reply(403, {"message": "the Roles are not loaded yet"})
            await election.resign()
            await eventually(lambda: front.scripted("POST"))
            front.answers.clear()
            await eventually(lambda: "a stopped leading" in messages())


async def test_events_can_be_turned_off(on_cluster, events, two):
    await hand_over(*await two(on_cluster("a", events=False), on_cluster("b")))
    assert [event["message"] for event in await eventually(events)] == ["b became leader"]


async def test_a_stalled_event_holds_up_no_term_handover_or_exit(
    on_cluster, events, stalled_events, two, stack
):
    a, b = await two(on_cluster("a"), on_cluster("b"))
    await eventually(stalled_events)
    await hand_over(a, b)
    async with asyncio.timeout(20):
        await stack.aclose()
    assert events() == []


async def test_a_term_lost_in_an_outage_gets_its_event_afterwards(
    cluster, namespace, proxy, events, tmp_path
):
    link = proxy()
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, port=link.port)
    backend = KubernetesBackend(kubeconfig=config)
    async with Election("web", identity="a", backend=backend, lease_duration=3).running() as a:
        await eventually(events)
        link.refuse()
        await eventually(lambda: not a.is_leader)
        link.heal()
        await eventually(lambda: "a stopped leading" in [event["message"] for event in events()])


async def test_an_event_that_fails_is_sent_again(cluster, namespace, proxy, events, tmp_path):
    link = proxy()
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, port=link.port)
    election = Election("web", identity="a", backend=KubernetesBackend(kubeconfig=config))
    election.on_started_leading(lambda term: link.refuse())
    async with election.running():
        await eventually(lambda: election.report().error)
        assert events() == []
        link.heal()
        assert [event["message"] for event in await eventually(events)] == ["a became leader"]
