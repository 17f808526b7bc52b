"""Lists, watches and connections, below any election."""

import logging
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest

from aioleader import BackendError
from aioleader._aio import Tasks
from aioleader._component import METADATA_ONLY
from aioleader._kube import client as clients
from aioleader._kube import transport, watch
from aioleader._kube.auth.target import locate
from aioleader._kube.client import Client
from aioleader._kube.watch import Watch
from aioleader.backends._kubernetes.store import leases_path
from tests.support.front import reply
from tests.support.probes import leads
from tests.support.replicas import LEASE
from tests.support.waiting import eventually


@asynccontextmanager
async def connected(kubeconfig):
    client = Client(locate(kubeconfig=kubeconfig, context=None, configuration=None))
    try:
        yield client
    finally:
        await client.aclose()
        await client.target.credentials.aclose()


async def test_a_hundred_pods_with_large_annotations_are_listed(cluster, namespace, kubeconfig):
    path = f"/api/v1/namespaces/{namespace}/pods"
    async with connected(kubeconfig) as client:
        for number in range(101):
            metadata = {"name": f"web-{number}", "annotations": {"note": "x" * 42_000}}
            pod = {"metadata": metadata, "spec": {"containers": [{"name": "a", "image": "a"}]}}
            await client.request("POST", path, body=pod, timeout=30)
        accept = METADATA_ONLY["Accept"].replace("Metadata", "MetadataList")
        pods, _ = await client.list(path, timeout=30, headers={"Accept": accept})
    assert len({pod["metadata"]["name"] for pod in pods}) == 101


@pytest.mark.parametrize(
    ("items", "pages"),
    [([], 500), ([{}] * 10_000, 6), ([{"note": "x" * 2**23}], 8)],
    ids=["empty pages", "many objects", "large objects"],
)
async def test_a_list_that_never_ends_is_refused(front, items, pages):
    front.answers["GET"] = reply(200, {"items": items, "metadata": {"continue": "more"}})
    async with connected(front.kubeconfig()) as client:
        with pytest.raises(BackendError, match="past 500 pages of 100 objects, or past 64 MiB"):
            await client.list("/api/v1/pods", timeout=30)
    assert len(front.calls) == pages


async def test_a_watch_whose_connection_died_silently_is_replaced_and_misses_nothing(
    cluster, namespace, proxy, tmp_path, monkeypatch
):
    assert watch.UNCHECKED_WATCH_SECONDS * 6 / 5 + clients.WATCH_OPEN_TIMEOUT < 60
    monkeypatch.setattr(clients, "WATCH_OPEN_TIMEOUT", 2)
    link, tasks, names, states = proxy(), Tasks(), [], []
    version = cluster.get(leases_path(namespace))["metadata"]["resourceVersion"]

    async def start():
        return version

    async with connected(cluster.kubeconfig(tmp_path / "config", port=link.port)) as client:
        Watch(
            client,
            tasks,
            leases_path(namespace),
            on_event=lambda kind, lease: names.append(lease["metadata"]["name"]),
            on_state=states.append,
            start=start,
            seconds=1,
        )
        await eventually(lambda: None in states)
        link.kill_open()
        cluster.create_lease(namespace, LEASE)
        await eventually(lambda: names)
        await tasks.close()
    assert any("went silent" in str(state) for state in states)


@pytest.mark.looptime
async def test_a_quiet_watch_resumes_from_its_bookmark_unless_that_failed():
    asked = []

    class Scripted:
        async def stream(self, path, query, headers, seconds, on_open, on_line):
            asked.append(query["resourceVersion"])
            on_line({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "70"}}})
            if len(asked) == 2:
                raise BackendError("too old", status=410)

    async def start():
        return "9"

    tasks = Tasks()
    Watch(Scripted(), tasks, "/", on_event=pytest.fail, on_state=lambda error: None, start=start)
    await eventually(lambda: len(asked) >= 3)
    await tasks.close()
    assert asked[:3] == ["9", "70", "9"]


async def test_the_rest_client_sends_on_our_session_and_on_no_other(kubeconfig, monkeypatch):
    """`HttpConnection` replaces the attribute `pool_manager`, which a release might rename."""
    transport._rest_client.cache_clear()
    sessions, used = [], []

    real, send = aiohttp.ClientSession, aiohttp.ClientSession.request

    def new_session(**options):
        sessions.append(real(**options))
        return sessions[-1]

    def request(session, **options):
        used.append(session)
        return send(session, **options)

    monkeypatch.setattr(real, "request", request)
    monkeypatch.setattr(aiohttp, "ClientSession", new_session)
    async with connected(kubeconfig) as client:
        await client.request("GET", "/version", timeout=30)
        constructors, ours = sessions
        assert constructors.closed
        assert used == [ours]
        assert isinstance(ours.cookie_jar, aiohttp.DummyCookieJar)
    assert ours.closed


async def test_building_the_rest_client_leaves_the_applications_loggers_alone(kubeconfig, caplog):
    transport._rest_client.cache_clear()
    for name in ("client", "urllib3"):
        caplog.set_level(logging.DEBUG, name)
    async with connected(kubeconfig) as client:
        await client.prepare()
    assert logging.getLogger("client").level == logging.getLogger("urllib3").level == logging.DEBUG


async def test_the_kernel_probes_each_quiet_connection(kubeconfig):
    found = []

    async def read(response):
        connection = response.connection.transport.get_extra_info("socket")
        found.append(connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        raise BackendError("enough")

    async with connected(kubeconfig) as client:
        with pytest.raises(BackendError, match="enough"):
            query = {"watch": "1", "resourceVersion": "0"}
            await client.request("GET", leases_path("none"), query=query, timeout=30, read=read)
    assert found[0]


async def test_aiohttp_still_has_the_private_hook_that_aborts_a_cancelled_connection():
    async with aiohttp.TCPConnector() as connector:
        assert getattr(connector, transport.PROTOCOL_FACTORY)().transport is None


async def test_requests_work_if_aiohttp_drops_its_private_hook(kubeconfig, monkeypatch):
    monkeypatch.setattr(transport, "PROTOCOL_FACTORY", "_no_longer_there")
    async with connected(kubeconfig) as client:
        assert (await client.request("GET", "/version", timeout=30)).body["major"] == "1"


async def test_an_election_leads_although_the_client_could_not_be_built_at_first(
    account, candidate, monkeypatch
):
    def no_files(target):
        raise OSError(24, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(transport, "build_rest_client", no_files)
        async with candidate(account.backend()).running() as election:
            assert "Too many open files" in str(await eventually(lambda: election.report().error))
            patch.undo()
            await leads(election)
