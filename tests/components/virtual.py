"""An API server in memory, so that the components' timing can be tested on virtual time.

It stands in for the connection's client. What the real server does is tested on the real one.
"""

import asyncio
import contextlib
import copy
import types

import attrs

from aioleader import BackendError
from aioleader._aio import Tasks
from aioleader._kube.replies import Reply, failure
from aioleader.backends import KubernetesBackend
from aioleader.backends._kubernetes import KubernetesProvider
from aioleader.backends._kubernetes.cluster import OpenCluster

PODS = "/api/v1/namespaces/default/pods"


def now():
    return round(asyncio.get_running_loop().time(), 3)


@attrs.frozen
class Call:
    time: float
    method: str
    resource: str
    name: str
    body: dict | None
    fresh: bool


class Server:
    def __init__(self):
        self.objects = {}
        self.events = []
        self._changed = asyncio.Event()

    def store(self, path, metadata, **fields):
        version = str(len(self.events) + 1)
        name = path.rpartition("/")[2]
        uid = self.objects[path]["metadata"]["uid"] if path in self.objects else f"uid-{version}"
        metadata = {"uid": uid, **metadata, "name": name, "resourceVersion": version}
        self.objects[path] = {**fields, "metadata": metadata}
        self._emit("MODIFIED", path, self.objects[path])
        return self.objects[path]

    def delete(self, path):
        self._emit("DELETED", path, self.objects.pop(path))

    def set_label(self, pod, value, manager="kubectl"):
        path = f"{PODS}/{pod}"
        metadata = self.objects.get(path, {"metadata": {}})["metadata"]
        owned = {"manager": manager, "fieldsV1": {"f:metadata": {"f:labels": {"f:leader": {}}}}}
        return self.store(path, metadata | {"labels": {"leader": value}, "managedFields": [owned]})

    def labelled(self):
        pods = [each["metadata"] for each in self.objects.values()]
        return {pod["name"] for pod in pods if pod.get("labels", {}).get("leader")}

    def answer(self, method, path, query, body):
        found = self.objects.get(path)
        if found is None and method != "PUT":
            return Reply(404, {"details": {"kind": path.split("/")[-2]}})
        if method == "GET":
            return Reply(200, found)
        asked = body["metadata"]
        current = found["metadata"] if found else {"resourceVersion": "1"}
        if any(asked[key] != current.get(key) for key in asked.keys() & {"uid", "resourceVersion"}):
            return Reply(409, {})
        if method == "PUT":
            return Reply(200, self.store(path, asked, spec=body["spec"]))
        value = asked["labels"]["leader"]
        if value == current["labels"]["leader"]:
            return Reply(200, found)
        return Reply(200, self.set_label(current["name"], value, query["fieldManager"]))

    async def follow(self, version, on_event):
        while True:
            while version < len(self.events):
                on_event(*self.events[version])
                version += 1
            await self._changed.wait()

    def _emit(self, kind, path, subject):
        self.events.append((kind, path, subject))
        self._changed.set()
        self._changed = asyncio.Event()


class LinkProvider(KubernetesProvider):
    def __init__(self, link):
        super().__init__()
        self._link = link

    @contextlib.asynccontextmanager
    async def _open_cluster(self):
        tasks = Tasks()
        try:
            yield OpenCluster(self._link, "default", tasks, None, {})
        finally:
            await tasks.close()


class Link(KubernetesBackend):
    """One process's way to a `Server`.

    Attributes:
        calls: Every request but lists and watches.
        fault: Called with each. It returns None, an error status, or the seconds that it takes.
        deaf: The resources whose open watches deliver nothing.
    """

    target = types.SimpleNamespace(
        server="memory", source="a test", proxy=None, tls_server_name=None
    )

    def __init__(self, server):
        self._kubernetes = LinkProvider(self)
        self.server = server
        self.calls = []
        self.fault = lambda call: None
        self.deaf = set()
        self.lists = self.watches = self.in_flight = self.most_in_flight = 0

    def times(self, method, resource):
        return [c.time for c in self.calls if (c.method, c.resource) == (method, resource)]

    async def prepare(self):
        pass

    async def request(self, method, path, *, timeout, query=None, body=None, expect=(), **options):
        call = Call(now(), method, *path.split("/")[-2:], body, options.get("fresh", False))
        self.calls.append(call)
        fault = self.fault(call)
        if isinstance(fault, float):
            await self._take(fault, timeout)
        reply = (
            Reply(fault, {})
            if isinstance(fault, int)
            else copy.deepcopy(self.server.answer(method, path, query, body))
        )
        if reply.status < 300 or reply.status in expect:
            return reply
        raise failure(reply, method, path)

    async def _take(self, seconds, timeout):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await asyncio.sleep(min(seconds, timeout))
        finally:
            self.in_flight -= 1
        if seconds >= timeout:
            raise BackendError("no answer")

    async def list(self, path, *, query, **options):
        self.lists += 1
        items = [each for at, each in self.server.objects.items() if _matches(at, path, query)]
        return items, str(len(self.server.events))

    async def stream(self, path, query, headers, seconds, on_open, on_line):
        def deliver(kind, at, subject):
            if _matches(at, path, query) and path.rpartition("/")[2] not in self.deaf:
                on_line({"type": kind, "object": subject})

        self.watches += 1
        on_open()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.server.follow(int(query["resourceVersion"]), deliver)


def _matches(at, path, query):
    folder, _, name = at.rpartition("/")
    return folder == path and query.get("fieldSelector") in (None, f"metadata.name={name}")
