"""A cluster with one real node: a kubelet, containerd and runc, with no Docker and no privilege.

The control plane is the usual `Cluster` on loopback. The node runs in user, network, mount, PID,
UTS and IPC namespaces of its own (namespaces.py), where boot.sh starts its programs. Its network
has no uplink, its files are in memory, and it makes no cgroup, so no limit on memory applies.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from tests.pods import image, namespaces, programs, settings
from tests.pods.logs import Logs
from tests.pods.pod import TIMEOUT, Pod
from tests.support.certificates import SERVICE_ADDRESS
from tests.support.cluster import Cluster
from tests.support.descendants import descendants
from tests.support.ports import HOST
from tests.support.processes import Process
from tests.support.waiting import wait_until

_START_TIMEOUT = 300


class Node:
    """Up for the length of a `with` block. Raises `UnavailableError` where it cannot run.

    Its image has aioleader's extra `fastapi`, and any further `extras`.

    Attributes:
        cluster: Its `Cluster`, with a scheduler and the controllers that a Deployment needs.
        logs: The output of all containers.
    """

    def __init__(self, extras=()):
        self._extras = extras

    def __enter__(self):
        namespaces.require()
        with contextlib.ExitStack() as self._cleanup:
            directory = tempfile.TemporaryDirectory(prefix="aioleader-node-")
            folder = self._folder = Path(self._cleanup.enter_context(directory))
            _install(folder, self._extras)
            self.cluster = self._cleanup.enter_context(Cluster(mount_tokens=True))
            self.cluster.start_pod_controllers()
            settings.write(folder, self.cluster)
            self._boot(folder)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.__exit__(*exc_info)

    # Pods

    def namespace(self):
        """Create a namespace, and return its name once pods can start in it."""
        name = self.cluster.namespace()
        for needed in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
            path = f"/api/v1/namespaces/{name}/{needed}"
            wait_until(lambda path=path: self.cluster.get(path), TIMEOUT)
        return name

    def start_pod(self, namespace, name, *containers, **spec):
        """Create a pod of `container()`s, with further fields of its spec, and return its `Pod`."""
        manifest = {"metadata": {"name": name}, "spec": {"containers": containers, **spec}}
        return Pod(self, self.cluster.request("POST", _pods(namespace), manifest))

    def pods(self, namespace, selector=""):
        """Return a `Pod` for each that the API server has now."""
        found = self.cluster.get(f"{_pods(namespace)}?labelSelector={selector}")
        return [Pod(self, manifest) for manifest in found["items"]]

    def clear(self, namespace):
        """End the namespace's Deployments and pods, so that they cost later tests no time."""
        self.cluster.request("DELETE", f"/apis/apps/v1/namespaces/{namespace}/deployments")
        self.cluster.request("DELETE", f"/apis/apps/v1/namespaces/{namespace}/replicasets")
        self.cluster.request("DELETE", _pods(namespace), {"gracePeriodSeconds": 0})

    # Processes

    def processes(self):
        """Return a `psutil.Process` for everything on the node, parents before their children."""
        return self._init.children(recursive=True)

    def kubelet(self):
        # What the kubelet forks has its name for an instant, so only direct children count.
        (kubelet,) = descendants(self._init, lambda each: each.name() == "kubelet", recursive=False)
        return kubelet

    @contextlib.contextmanager
    def kubelet_frozen(self):
        """Stop the kubelet for the block. Containers run on, and nothing about them is reported."""
        kubelet = self.kubelet()
        kubelet.suspend()
        try:
            yield
        finally:
            kubelet.resume()

    def describe(self):
        """Return the end of the kubelet's and containerd's output, for a failure report."""
        return self._process.describe(last=30)

    def relay(self, name, port):
        """Return a socket file that leads from the node to one of our servers on loopback."""
        socket = self._folder / f"{name}.sock"
        listen = f"UNIX-LISTEN:{socket},fork,mode=666,backlog=128"
        relay = [self._folder / "bin" / "socat", listen, f"TCP:{HOST}:{port},nodelay"]
        self._cleanup.enter_context(Process(relay, env=_environment(self._folder)))
        wait_until(socket.exists)
        return socket

    def _boot(self, folder):
        self.relay("api", self.cluster.port)
        boot, env = ["sh", folder / "boot.sh", folder, SERVICE_ADDRESS], _environment(folder)
        self._process = self._cleanup.enter_context(namespaces.start(boot, folder, env))
        self._process.wait_for("Successfully registered node", _START_TIMEOUT)
        (self._init,) = psutil.Process(self._process.pid).children()
        self._cleanup.callback(self._halt)
        self.logs = Logs(Path(f"/proc/{self._init.pid}/root/var/log/pods"))
        self._cleanup.callback(self.logs.close)
        wait_until(self._takes_pods, _START_TIMEOUT)

    def _takes_pods(self):
        return not self.cluster.get("/api/v1/nodes/node")["spec"].get("taints")

    def _halt(self):
        # The kernel ends every other process of the node before this one counts as ended.
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._process.wait(TIMEOUT)


def container(name, *command, **fields):
    """Return the spec of a container of the node's one image, with further `fields`."""
    return {"name": name, "image": image.NAME, "command": command, **fields}


def _environment(folder):
    return {"PATH": f"{folder}/bin:{os.defpath}", "LD_LIBRARY_PATH": folder / "bin"}


def _install(folder, extras):
    # Copies, because the node's root may not be able to read the cache or the checkout.
    (folder / "bin").mkdir()
    for program in programs.fetch():
        shutil.copy(program, folder / "bin")
    shutil.copy(Path(__file__).with_name("boot.sh"), folder)
    image.build(folder / "image.tar", folder / "bin" / "busybox", extras)


def _pods(namespace):
    return f"/api/v1/namespaces/{namespace}/pods"
