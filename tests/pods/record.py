"""Records a real kubelet's reports: `python -m tests.pods.record [FATE ...]`.

recordings.py describes the files. Each function of `FATES` is one, and its docstring says what is
done.
"""

import json
import sys
import time

from tests.pods.node import Node, container
from tests.pods.pod import TIMEOUT
from tests.pods.recordings import FIXTURES
from tests.support.waiting import wait_until

# Each run writes a nonce of its own. As process 1 it ignores SIGTERM, unless it sets a trap.
_MARK = 'echo "mark-$(cat /proc/sys/kernel/random/uuid)" | tee -a /dev/termination-log'
_STUBBORN = f"{_MARK}; exec sleep infinity"
_POLITE = f"trap 'exit 0' TERM; {_MARK}; sleep infinity & wait"


class Recorder:
    """Watches one pod, and notes what is done to it."""

    def __init__(self, node, namespace, watch):
        self.node, self._namespace, self._watch = node, namespace, watch
        self._actions = []

    def start(self, script=_STUBBORN, *, sidecar=False, **spec):
        containers = [container("main", "sh", "-c", script)]
        if sidecar:
            containers.append(container("sidecar", "sh", "-c", _STUBBORN))
        self.pod = self.node.start_pod(self._namespace, "holder", *containers, **spec)
        self.pod.wait_until_ready()
        self.pod.main.wait_for("^mark-")
        self._first_process = self.pod.main.processes()[0]
        self._let_watch_catch_up()
        return self.pod

    def note(self, action):
        self._actions.append((time.monotonic(), action))

    def kill(self, victim):
        victim.wait_for("^mark-", after=self._actions[-1][0] if self._actions else 0.0)
        self.note(f"SIGKILL {victim.name}")
        victim.kill()

    def wait_for_end(self):
        wait_until(lambda: not self._first_process.is_running(), TIMEOUT)
        self.note("the first run of main has ended")

    def wait_for_restart(self, victim, count=1):
        def restarted():
            status = victim.status()
            return status["restartCount"] == count and status["ready"]

        wait_until(restarted, TIMEOUT)
        wait_until(lambda: len([run for run in victim.runs() if run]) > count, TIMEOUT)

    def finish(self, story):
        """Return the recording."""
        self._let_watch_catch_up()
        began = self._actions[0][0]
        events = [
            {"at": round(line.time - began, 3), **json.loads(line.text)}
            for line in self._watch.lines
            if line.stream == "stdout"
        ]
        for event in events:
            del event["object"]["metadata"]["managedFields"]  # Half of the bytes.
        node = self.node.cluster.get("/api/v1/nodes/node")
        return {
            "kubelet": node["status"]["nodeInfo"]["kubeletVersion"],
            "story": story,
            "marks": [line.text for line in self.pod.main.find("^mark-")],
            "actions": [{"at": round(at - began, 3), "action": what} for at, what in self._actions],
            "events": events,
        }

    def _let_watch_catch_up(self):
        latest = self.pod.get()
        version = latest and latest["metadata"]["resourceVersion"]
        self._watch.wait_for(f'"resourceVersion":"{version}"' if latest else '"type":"DELETED"')


def killed(recorder):
    """The container got SIGKILL, and was restarted."""
    pod = recorder.start()
    recorder.kill(pod.main)
    recorder.wait_for_end()
    recorder.wait_for_restart(pod.main)


def killed_twice(recorder):
    """The container got SIGKILL, and so did its next run, whose restart was held back."""
    pod = recorder.start()
    for count in (1, 2):
        recorder.kill(pod.main)
        recorder.wait_for_restart(pod.main, count)


def killed_under_frozen_kubelet(recorder):
    """The container got SIGKILL while the kubelet was frozen, and was restarted afterwards."""
    pod = recorder.start()
    with recorder.node.kubelet_frozen():
        recorder.kill(pod.main)
        recorder.wait_for_end()
        time.sleep(3)  # A kubelet that runs looks at its containers once a second.
        recorder.note("thaw the kubelet")
    recorder.wait_for_restart(pod.main)


def killed_with_shared_processes(recorder):
    """In a pod with shareProcessNamespace, the container's first process got SIGKILL."""
    pod = recorder.start(shareProcessNamespace=True)
    recorder.kill(pod.main)
    recorder.wait_for_restart(pod.main)


def sidecar_killed(recorder):
    """Another container of the pod, with a nonce of its own, got SIGKILL. Main ran on."""
    pod = recorder.start(sidecar=True)
    recorder.kill(pod["sidecar"])
    recorder.wait_for_restart(pod["sidecar"])


def deleted(recorder):
    """The pod was deleted, and the container ended on SIGTERM."""
    _delete(recorder, recorder.start(_POLITE))


def deleted_and_killed(recorder):
    """The pod was deleted. The container ignored SIGTERM, and got SIGKILL after its 3 s."""
    _delete(recorder, recorder.start(terminationGracePeriodSeconds=3))


def deleted_by_force(recorder):
    """The pod was deleted by force. The container ignored SIGTERM, and outlived the pod."""
    _delete(recorder, recorder.start(terminationGracePeriodSeconds=3), force=True)


def _delete(recorder, pod, force=False):
    recorder.note("delete the pod by force" if force else "delete the pod")
    pod.delete(force=force)
    recorder.wait_for_end()
    pod.wait_until_gone()


FATES = {
    fate.__name__: fate
    for fate in (
        killed,
        killed_twice,
        killed_under_frozen_kubelet,
        killed_with_shared_processes,
        sidecar_killed,
        deleted,
        deleted_and_killed,
        deleted_by_force,
    )
}


def record(node, namespace, fate):
    with node.cluster.watch(f"/api/v1/namespaces/{namespace}/pods") as watch:
        recorder = Recorder(node, namespace, watch)
        FATES[fate](recorder)
        return recorder.finish(FATES[fate].__doc__)


def _with_a_line_for_each_item(recording):
    def spell(value):
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"

    fields = (f' "{name}": {spell(value)}' for name, value in recording.items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


def main(fates):
    if unknown := set(fates) - set(FATES):
        sys.exit(f"No such fate: {', '.join(unknown)}. Choose from {', '.join(FATES)}.")
    FIXTURES.mkdir(exist_ok=True)
    with Node() as node:
        for fate in fates or FATES:
            namespace = node.namespace()
            recording = record(node, namespace, fate)
            (FIXTURES / f"{fate}.json").write_text(_with_a_line_for_each_item(recording))
            node.clear(namespace)


if __name__ == "__main__":
    main(sys.argv[1:])
