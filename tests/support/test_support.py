"""The harness does what the other tests rely on."""

import asyncio
import contextlib
import http.client
import itertools
import json
import queue
import signal
import socket
import socketserver
import ssl
import sys
import threading
import time

import psutil
import pytest

from tests.pods import recordings
from tests.support.cluster import ApiError, account_user, lease_rule
from tests.support.paths import IMPORT_ROOT
from tests.support.ports import HOST, free_port
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, wait_until

PATIENCE = 30
SILENCE = 0.15


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while data := self.request.recv(65536):
                self.server.heard.put(data)
                self.request.sendall(data)


@pytest.fixture
def echo():
    with socketserver.ThreadingTCPServer((HOST, 0), Echo) as server:
        server.heard = queue.SimpleQueue()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def link(echo):
    with Proxy(echo.server_address[1]) as proxy:
        yield proxy


@pytest.fixture
def connect(echo, link):
    """Open a connection through `link`; a warm one has made a round trip."""

    def connect(warm=True):
        client = clients.enter_context(socket.create_connection((HOST, link.port), PATIENCE))
        if warm:
            client.sendall(b"hello")
            assert client.recv(5) == echo.heard.get(timeout=PATIENCE) == b"hello"
        return client

    with contextlib.ExitStack() as clients:
        yield connect


@pytest.fixture
def https(cluster):
    """Open a connection to the cluster through a port."""

    def https(port, certificate=None):
        tls = ssl.create_default_context(cafile=cluster.ca_file)
        if certificate:
            tls.load_cert_chain(certificate.cert_file, certificate.key_file)
        connection = http.client.HTTPSConnection(HOST, port, timeout=PATIENCE, context=tls)
        return connections.enter_context(contextlib.closing(connection))

    with contextlib.ExitStack() as connections:
        yield https


def assert_silent(client):
    client.settimeout(SILENCE)
    with pytest.raises(TimeoutError):
        client.recv(1)


def leases(namespace):
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


def send_as_admin(cluster, connection, method, path, body=None):
    headers = {"Authorization": f"Bearer {cluster.admin_token}"}
    connection.request(method, path, body and json.dumps(body), headers)


def get_as_admin(cluster, connection, path):
    send_as_admin(cluster, connection, "GET", path)
    return connection.getresponse()


def test_proxy_passes_a_large_stream_and_counts_connections(link, connect):
    payload = bytes(range(256)) * 40_000
    client = connect()
    client.sendall(payload)
    with client.makefile("rb") as replies:
        assert replies.read(len(payload)) == payload
    assert link.open_connections == 1
    client.close()
    wait_until(lambda: link.open_connections == 0)
    assert link.total_connections == 1


def test_a_refusing_proxy_resets_open_connections_and_refuses_new_ones_until_healed(link, connect):
    old = connect()
    link.refuse()
    with pytest.raises(ConnectionResetError):
        old.recv(1)
    with pytest.raises(ConnectionRefusedError):
        connect()
    link.heal()
    connect()


def test_a_proxy_refuses_while_a_starting_child_has_a_copy_of_its_socket(link, connect):
    with link._listener.dup():
        link.refuse()
        with pytest.raises(ConnectionRefusedError):
            connect()


def test_a_black_hole_proxy_never_delivers_what_it_swallowed(echo, link, connect):
    old = connect()
    link.black_hole()
    new = connect(warm=False)
    for client in (old, new):
        client.sendall(b"swallowed")
        assert_silent(client)
    wait_until(lambda: link.total_connections == 2)
    link.heal()
    for client in (old, new):
        client.sendall(b"after the gap")
        assert_silent(client)
    connect()
    assert echo.heard.empty()


def test_proxy_kill_open_silences_only_the_open_connections(echo, link, connect):
    old = connect()
    link.kill_open()
    old.sendall(b"lost")
    assert_silent(old)
    connect()
    assert echo.heard.empty()


def test_proxy_mute_replies_passes_a_request_on_a_new_tls_connection(
    cluster, namespace, proxy, https
):
    muted = proxy()
    muted.mute_replies()
    connection = https(muted.port)
    send_as_admin(cluster, connection, "POST", leases(namespace), {"metadata": {"name": "a"}})
    wait_until(lambda: cluster.lease(namespace, "a"))
    assert_silent(connection.sock)


def test_replies_that_the_proxy_delays_keep_their_order_and_the_delays_do_not_add_up(
    echo, link, connect
):
    client = connect()
    link.delay_replies(0.5)
    start = time.monotonic()
    for number in range(100):
        client.sendall(bytes([number]))
        echo.heard.get(timeout=PATIENCE)
    with client.makefile("rb") as replies:
        assert replies.read(100) == bytes(range(100))
    assert 0.5 <= time.monotonic() - start < 25


def test_proxy_lose_next_reply_spares_handshakes_and_loses_one_reply(
    cluster, namespace, proxy, https
):
    lossy = proxy()
    established = https(lossy.port)
    get_as_admin(cluster, established, "/version").read()
    lossy.lose_next_reply()
    https(lossy.port).connect()
    send_as_admin(cluster, established, "POST", leases(namespace), {"metadata": {"name": "a"}})
    with pytest.raises(ConnectionResetError):
        established.getresponse()
    assert cluster.lease(namespace, "a")
    fresh = https(lossy.port)
    for _ in range(2):
        assert get_as_admin(cluster, fresh, "/version").read()
    assert lossy.lost_replies == 1


def test_proxy_kill_watches_spares_pooled_connections_and_new_watches(
    cluster, namespace, proxy, https
):
    path = f"{leases(namespace)}?watch=true&resourceVersion=0"
    faulty = proxy()
    pooled, watching = https(faulty.port), https(faulty.port)
    get_as_admin(cluster, pooled, "/version").read()
    assert get_as_admin(cluster, watching, path).status == 200
    faulty.kill_watches()
    new_watch = get_as_admin(cluster, https(faulty.port), path)
    cluster.create_lease(namespace, "a")
    assert json.loads(new_watch.readline())["type"] == "ADDED"
    assert get_as_admin(cluster, pooled, "/version").read()
    assert_silent(watching.sock)


def test_service_account_has_only_its_rights_and_is_audited(cluster, namespace):
    token = cluster.service_account(namespace, "app", [lease_rule("get", names=["a"])])
    cluster.create_lease(namespace, "a")
    cluster.request("GET", f"{leases(namespace)}/a", token=token)
    with pytest.raises(ApiError, match="403"):
        cluster.request("GET", f"{leases(namespace)}/b", token=token)
    wait_until(lambda: len(cluster.requests(namespace=namespace)) == 2)
    logged = cluster.requests(account_user(namespace, "app"), verb="get")
    assert {(request.name, request.status) for request in logged} == {("a", 200), ("b", 403)}


def test_client_certificate_carries_its_user_and_groups(cluster, https):
    connection = https(cluster.port, cluster.client_certificate("operator", ["one", "two"]))
    connection.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", "{}")
    user = json.load(connection.getresponse())["status"]["userInfo"]
    assert user["username"] == "operator"
    assert {"one", "two"} <= set(user["groups"])


def test_child_dies_with_a_parent_that_is_killed(spawn):
    program = (
        "from tests.support.processes import Process\n"
        "child = Process(['sleep', '100'])\n"
        "print(child.pid)\n"
        "child.wait(100)"
    )
    parent = spawn([sys.executable, "-c", program], cwd=IMPORT_ROOT)
    child = psutil.Process(int(parent.wait_for(r"^\d+$").text))
    parent.signal(signal.SIGKILL)

    def child_is_dead():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(child_is_dead)


def test_wait_for_shows_the_output_of_a_process_that_ended_without_the_line(spawn):
    process = spawn(["sh", "-c", "echo $WORD >&2; exit 3"], env={"WORD": "broken"})
    with pytest.raises(AssertionError, match=r"stderr \| broken"):
        process.wait_for("ready")
    assert process.wait() == 3


@pytest.mark.looptime
async def test_eventually_runs_on_virtual_time():
    hour = asyncio.create_task(asyncio.sleep(3600, "over"))
    await asyncio.sleep(3599)
    assert await eventually(lambda: hour.done() and hour.result()) == "over"


@pytest.mark.parametrize("fate", recordings.FATES)
def test_a_replay_shows_a_watcher_what_the_kubelet_reported(cluster, namespace, fate):
    def states(events):
        statuses = (event["object"]["status"]["containerStatuses"] for event in events)
        states = ([(each["state"], each["lastState"]) for each in found] for found in statuses)
        return [state for state, _ in itertools.groupby(states)]

    replay = recordings.Replay(cluster, namespace, fate)
    pods = f"/api/v1/namespaces/{namespace}/pods"
    since = cluster.get(pods)["metadata"]["resourceVersion"]
    played = replay.play("ours")
    with cluster.watch(pods, since) as watch:
        left = cluster.get(f"{pods}/{replay.name}")
        watch.wait_for(f'"{left["metadata"]["resourceVersion"]}"' if left else '"DELETED"')
        seen = [json.loads(line) for line in watch.stdout.splitlines()]
    assert states(seen) == states(played)
    assert seen[-1]["type"] == played[-1]["type"]
    main_reported_dead = fate not in ("deleted_by_force", "sidecar_killed")
    assert (("main", "ours") in recordings.reported_deaths(seen)) == main_reported_dead


def test_two_processes_are_never_given_the_same_port(spawn):
    code = "from tests.support.ports import free_port; print(*(free_port() for _ in range(600)))"
    ours = {free_port() for _ in range(600)}
    other = spawn([sys.executable, "-c", code], cwd=IMPORT_ROOT)
    assert other.wait() == 0
    theirs = set(map(int, other.stdout.split()))
    assert theirs
    assert not ours & theirs
