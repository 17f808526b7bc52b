"""What a real kubelet reported about pods that met each fate, for tests that have no kubelet.

record.py made the files in fixtures/. Each has

    kubelet   its version
    story     what was done
    marks     what each run of the container "main" wrote to its termination log, in order
    actions   {"at", "action"}: what was done to the pod, and when its first run was seen to end
    events    {"at", "type", "object"}: the pod's watch events, from its creation on

`at` is in seconds from the first action, so the events that led up to a ready pod are negative.
"""

import json
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
FATES = sorted(path.stem for path in FIXTURES.glob("*.json"))


def load(fate):
    return json.loads((FIXTURES / f"{fate}.json").read_text())


def reported_deaths(events):
    """Return (container, message) for each run that the events report as ended."""
    return {
        (status["name"], status[field]["terminated"].get("message"))
        for event in events
        for status in event["object"]["status"].get("containerStatuses", ())
        for field in ("state", "lastState")
        if "terminated" in status[field]
    }


class Replay:
    """Stands in for the kubelet on a `Cluster`. It begins with the recorded pod, running.

    Attributes:
        name, uid: The pod's.
    """

    def __init__(self, cluster, namespace, fate, name="holder", *, sidecars=0):
        self._cluster, self._recording, self.name = cluster, load(fate), name
        self._path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        ready = [event for event in self._recording["events"] if event["at"] < 0][-1]["object"]
        first = ready["spec"]["containers"][0]
        ready["spec"]["containers"] += [first | {"name": f"more-{n}"} for n in range(sidecars)]
        pod = {"metadata": {"name": name}, "spec": ready["spec"]}
        self.uid = cluster.request("POST", self._path.rpartition("/")[0], pod)["metadata"]["uid"]
        self._report(ready["status"])

    def play(self, message=None):
        """Apply every event from the first action on. See `steps`."""
        return list(self.steps(message))

    def steps(self, message=None):
        """Apply those events one at a time, and yield each as it was applied.

        `message` takes the place of what the first run wrote to its termination log.
        """
        text = json.dumps([event for event in self._recording["events"] if event["at"] >= 0])
        if message is not None:
            text = text.replace(json.dumps(self._recording["marks"][0] + "\n"), json.dumps(message))
        for event in json.loads(text):
            if event["type"] == "DELETED":
                self._delete(grace=0)
            else:
                if grace := event["object"]["metadata"].get("deletionGracePeriodSeconds"):
                    self._delete(grace)
                self._report(event["object"]["status"])
            yield event

    def _report(self, status):
        pod = self._cluster.get(self._path)
        self._cluster.request("PUT", f"{self._path}/status", pod | {"status": status})

    def _delete(self, grace):
        self._cluster.request("DELETE", self._path, {"gracePeriodSeconds": grace})
