"""The real client, with its queue and pools, on a network and a server that run on virtual time."""

import asyncio
import contextlib
import json
import math
import types

from aioleader._aio import Tasks
from aioleader._kube import transport
from aioleader._kube.client import Client
from aioleader._kube.replies import Reply, failure
from aioleader.backends import KubernetesBackend
from aioleader.backends._kubernetes import KubernetesProvider
from aioleader.backends._kubernetes.cluster import OpenCluster
from tests.components.virtual import Server


def now():
    return asyncio.get_running_loop().time()


async def until(instant):
    """Sleep, to a whole hundredth of a second. Each distinct instant costs real time."""
    await asyncio.sleep(math.ceil(instant * 100) / 100 - now())


class Network(KubernetesBackend):
    """A backend, and what happens between it and an API server in memory.

    Attributes:
        delay: How late each reply, watch event and handshake comes.
        reply_lag: How much later than its watch event a reply comes.
        rate: How many requests the server takes a second.
        down: While it is true, each connection that is used dies silently.
        refuse_watch: Given the name that a watch asks for, or None, it says whether to answer 403.
        connections: Those that are open, watches aside.
        statuses: Of every reply.
        watches: The name, or None, of each open watch.
    """

    def __init__(self, *, delay=0.0, rate=1000):
        self._cost = self._blocked = 0.0
        self._kubernetes = _Provider(self)
        self.server = Server()
        self.delay, self.rate, self.down = delay, rate, False
        self.reply_lag = 0.0
        self.refuse_watch = lambda name: False
        self.connections, self.opened, self.most_open = set(), 0, 0
        self.statuses, self.watches = [], []
        self._busy_until = 0.0

    def kill_open(self):
        for connection in self.connections:
            connection.dead = True

    def pause(self, seconds):
        self._busy_until = max(self._busy_until, now()) + seconds

    def held(self):
        return sum(
            bool(each["spec"].get("holderIdentity")) for each in self.server.objects.values()
        )

    def starve_client(self, seconds, monkeypatch):
        """From now on a request, and a handshake, each block the client's loop for `seconds`."""
        loop = asyncio.get_running_loop()
        loop_time, self._cost = loop.time, seconds
        monkeypatch.setattr(loop, "time", lambda: loop_time() + self._blocked)

    async def compute(self, turns):
        for _ in range(turns if self._cost else 0):
            self._blocked += self._cost / turns
            await asyncio.sleep(0)

    async def serve(self, method, path, query, body):
        self._busy_until = max(self._busy_until, now()) + 1 / self.rate
        await until(self._busy_until)
        reply = self.server.answer(method, path, query, body)
        self.statuses.append(reply.status)
        await asyncio.sleep(self.delay + self.reply_lag)
        return reply


class _Provider(KubernetesProvider):
    def __init__(self, network):
        super().__init__()
        self._network = network

    @contextlib.asynccontextmanager
    async def _open_cluster(self):
        client, tasks = _Client(self._network), Tasks()
        try:
            yield OpenCluster(client, "default", tasks, None, {})
        finally:
            await tasks.close()
            await client.aclose()


class _Client(Client):
    def __init__(self, network):
        async def current():
            return types.SimpleNamespace(tls=None, authorization=None)

        credentials = types.SimpleNamespace(current=current)
        route = {"source": "a test", "proxy": None, "tls_server_name": None}
        super().__init__(types.SimpleNamespace(server="", credentials=credentials, **route))
        self._network, self._transport = network, transport

    async def prepare(self):
        pass

    def _connect(self, tls):
        return _Connection(self._network)

    async def stream(self, path, query, headers, seconds, on_open, on_line):
        network, name = self._network, query.get("fieldSelector", "").partition("=")[2] or None
        await asyncio.sleep(network.delay)
        if network.refuse_watch(name):
            raise failure(Reply(403, {"message": "not yet"}), "WATCH", path)
        events = asyncio.Queue()

        def note(kind, at, subject):
            if not network.down and name in (None, subject["metadata"]["name"]):
                events.put_nowait((now() + network.delay, {"type": kind, "object": subject}))

        following = asyncio.create_task(network.server.follow(len(network.server.events), note))
        network.watches.append(name)
        try:
            on_open()
            while True:
                due, event = await events.get()
                await until(due)
                on_line(event)
        finally:
            network.watches.remove(name)
            following.cancel()


class _Connection:
    tls = None

    def __init__(self, network):
        self.answered = self.dead = self._established = False
        self._network = network
        network.connections.add(self)
        network.opened += 1
        network.most_open = max(network.most_open, len(network.connections))

    async def send(self, method, url, query, headers, body):
        network, self.answered = self._network, False
        if self.dead or network.down:
            await asyncio.Event().wait()
        if not self._established:
            await network.compute(turns=4)
            await asyncio.sleep(network.delay)
        await network.compute(turns=4)
        reply = await network.serve(method, url, query, body)
        self.answered = self._established = True
        content = asyncio.Queue()
        content.put_nowait(json.dumps(reply.body).encode())
        content.put_nowait(b"")
        stream = types.SimpleNamespace(readany=content.get)
        response = types.SimpleNamespace(status=reply.status, headers={}, content=stream)
        response.request_info = types.SimpleNamespace(headers=headers)
        return contextlib.nullcontext(response)

    def aclose(self):
        self._network.connections.discard(self)
        return asyncio.sleep(0)
