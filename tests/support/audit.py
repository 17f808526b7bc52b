"""The API server's own record of the requests that it answered."""

import datetime
import json

import attrs


@attrs.frozen
class Request:
    """A request. `time` is `time.time()` at its arrival, and `answered` at the server's reply.
    `user` is None after a 401."""

    time: float
    answered: float
    user: str | None
    verb: str
    resource: str | None
    namespace: str | None
    name: str | None
    status: int | None
    uri: str
    user_agent: str


def policy(ignored_users):
    """Return an audit policy that records only what an election and its components touch."""
    resources = [
        {"group": "coordination.k8s.io", "resources": ["leases"]},
        {"group": "events.k8s.io", "resources": ["events"]},
        {"group": "", "resources": ["pods", "pods/status", "nodes", "nodes/status", "events"]},
    ]
    return {
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "None", "users": ["system:apiserver", *ignored_users]},
            {"level": "Metadata", "resources": resources},
            {"level": "Metadata", "nonResourceURLs": ["*"]},
        ],
    }


class AuditLog:
    """Reads a growing audit log."""

    def __init__(self, path):
        self.path = path
        self._searches = {}  # For each text: how far the log has been read, and what was found.

    def read(self, containing=""):
        """Return the requests whose line contains this text.

        All tests share the log, so decoding every line would cost each of them seconds.
        """
        offset, requests = self._searches.get(containing, (0, {}))
        text = containing.encode()
        with self.path.open("rb") as log:
            log.seek(offset)
            for line in log:
                if not line.endswith(b"\n"):
                    break
                offset += len(line)
                if text in line:
                    event = json.loads(line)
                    # A watch is logged when it starts and again when it ends.
                    requests.setdefault(event["auditID"], _request(event))
        self._searches[containing] = offset, requests
        return list(requests.values())


def _request(event):
    target = event.get("objectRef", {})
    return Request(
        time=datetime.datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp(),
        answered=datetime.datetime.fromisoformat(event["stageTimestamp"]).timestamp(),
        user=event["user"].get("username"),
        verb=event["verb"],
        resource=target.get("resource"),
        namespace=target.get("namespace"),
        name=target.get("name"),
        status=event.get("responseStatus", {}).get("code"),
        uri=event["requestURI"],
        user_agent=event.get("userAgent", ""),
    )
