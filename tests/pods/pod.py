"""A pod on the node, seen from two sides: through the API server, and as the processes it has.

The processes and the output do not come through the kubelet. So they stay true while the kubelet
is frozen, and after the pod is deleted.
"""

import contextlib
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

TIMEOUT = 120  # Seconds for anything that a kubelet does.


class Pod:
    """`pod[NAME]` is one of its containers, and `pod.main` the first."""

    def __init__(self, node, manifest):
        self._cluster = node.cluster
        metadata = manifest["metadata"]
        self.name, self.uid = metadata["name"], metadata["uid"]
        self.path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{self.name}"
        specs = manifest["spec"]["containers"] + manifest["spec"].get("initContainers", [])
        self.containers = [Container(node, self, spec["name"]) for spec in specs]
        self.main = self.containers[0]

    def __repr__(self):
        return f"Pod({self.name!r})"

    def __getitem__(self, name):
        return {container.name: container for container in self.containers}[name]

    def get(self):
        """Return the pod as the API server has it, or None once it is deleted."""
        found = self._cluster.get(self.path)
        return found if found and found["metadata"]["uid"] == self.uid else None

    def wait_until_ready(self):
        def ready():
            conditions = self.get()["status"].get("conditions", ())
            return ("Ready", "True") in [(each["type"], each["status"]) for each in conditions]

        wait_until(ready, TIMEOUT)

    def delete(self, *, force=False):
        """Ask for the deletion. With `force` the pod is gone at once, and its processes are not."""
        self._cluster.request("DELETE", self.path, {"gracePeriodSeconds": 0} if force else {})

    def wait_until_gone(self):
        wait_until(lambda: not self.get(), TIMEOUT)
        for container in self.containers:
            wait_until(lambda each=container: not each.processes(), TIMEOUT)


class Container:
    """A container of a pod, across its restarts. Times are `time.monotonic()`."""

    def __init__(self, node, pod, name):
        self._node, self._pod, self.name = node, pod, name

    def status(self):
        """Return what the kubelet last reported, which is empty before the first report."""
        status = (self._pod.get() or {}).get("status", {})
        reports = status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
        return next((each for each in reports if each["name"] == self.name), {})

    # Processes

    def processes(self):
        """Return a `psutil.Process` for each that lives, parents before their children."""
        # Only this container has its termination log mounted.
        log = f"/pods/{self._pod.uid}/containers/{self.name}/"
        return [process for process in self._node.processes() if log in _mounts(process)]

    def kill(self):
        """SIGKILL the first process, which ends the container. Return the time just before."""
        first, now = self.processes()[0], time.monotonic()
        first.kill()
        return now

    def freeze(self):
        """Stop every process. SIGKILL still ends them."""
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def run(self, *command):
        """Run a command in the container, as `kubectl exec` does. Return a `CompletedProcess`."""
        first = self.processes()[0]
        enter = ["nsenter", f"--target={first.pid}", "--all", "--root", "--wd"]
        enter += [f"--set{kind}={_id_inside(first, kind)}" for kind in ("uid", "gid")]
        only_env = ["/bin/env", "-i", *map("=".join, first.environ().items())]
        return subprocess.run(
            [*enter, *only_env, *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )

    def _signal_all(self, number):
        processes = self.processes()
        assert processes, f"{self.name} of {self._pod.name} is not running"
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    # Output

    def runs(self):
        """Return a list of `Line`s for each run so far."""
        return self._node.logs.read(self._pod.uid, self.name)

    def find(self, pattern="", *, after=0.0):
        """Return the lines of all runs that match `pattern` and were printed later than `after`."""
        lines = (line for run in self.runs() for line in run)
        return [line for line in lines if line.time > after and re.search(pattern, line.text)]

    def wait_for(self, pattern, timeout=TIMEOUT, *, after=0.0):
        """Return the first line that `find` gives."""
        return wait_until(lambda: self.find(pattern, after=after), timeout)[0]

    def describe(self, last=20):
        lines = (f"  {line.time:.3f} {line.stream} | {line.text}" for line in self.find()[-last:])
        return "\n".join([f"{self.name} of {self._pod.name}: {self.status()}", *lines])


def _mounts(process):
    try:
        return Path(f"/proc/{process.pid}/mountinfo").read_text()
    except OSError:  # It has ended.
        return ""


def _id_inside(process, kind):
    outside = (process.uids() if kind == "uid" else process.gids()).real
    for row in Path(f"/proc/{process.pid}/{kind}_map").read_text().splitlines():
        first_inside, first_outside, count = map(int, row.split())
        if 0 <= outside - first_outside < count:
            return first_inside + outside - first_outside
    raise AssertionError(f"{kind} {outside} is not one of the node's")
