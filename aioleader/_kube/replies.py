"""What the API server answered, and what to do about it."""

import json
import re

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader._core.record import Json

SIZE_LIMIT = 4 * 2**20
"""The longest reply or watch line that is read. etcd stores no object over 1.5 MiB."""


@attrs.frozen
class Reply:
    status: int
    body: Json = attrs.field(repr=False)
    """Empty unless the reply was a JSON object."""

    @property
    def missing(self) -> str | None:
        """The resource, such as `leases`, of which the API server itself says it has none."""
        details = self.body.get("details")
        return details.get("kind") if self.status == 404 and isinstance(details, dict) else None


def parse(content: bytes | bytearray) -> Json:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def too_large() -> BackendError:
    return BackendError(f"refused a reply or watch line of more than {SIZE_LIMIT >> 20} MiB")


def failure(reply: Reply, method: str, path: str, retry_after: str = "") -> BackendError:
    """The error for a reply that the caller has no use for, with its remedy."""
    message = printable(str(reply.body.get("message") or "no details"), longest=600)
    if reply.status < 300:
        message = "its body is not JSON"
    remedy = _remedy(reply, path)
    return BackendError(
        f"{method} {path} answered {reply.status}: {message}" + (f". {remedy}" if remedy else ""),
        status=reply.status,
        refused=bool(remedy),
        retry_after=float(retry_after) if re.fullmatch(r"[0-9]{1,6}", retry_after) else 0.0,
    )


def _remedy(reply: Reply, path: str) -> str | None:
    if reply.missing == "namespaces":
        return "Create that namespace, or name another"
    if reply.status == 401:
        return "The credentials were turned down: check the token, certificate or plugin"
    if reply.status == 403 and "NamespaceTerminating" in str(reply.body.get("details")):
        return "The namespace is being deleted: name another"
    if reply.status == 403:
        command = _rbac_command(path, str(reply.body.get("message")))
        return f"Grant that right; `{command}` prints the Role"
    if reply.status in (400, 422):
        return "Mend what it names, in the options or in the cluster's admission policies"
    return None


def _rbac_command(path: str, message: str) -> str:
    """The `aioleader rbac` command that grants what a request for `path` needs."""
    found = re.search(r"(?:/namespaces/([^/]+))?/(leases|nodes|pods|events)(?:/([^/]+))?$", path)
    namespace, resource, name = found.groups() if found else (None, "leases", None)
    if namespace == "kube-node-lease" and resource == "leases":
        namespace, resource = None, "nodes"
    # A watch has no name in its path, but the server says which one it was asked for.
    named = re.match(r'[a-z0-9.]+ "([a-z0-9.-]+)" is forbidden', message)
    name = name or (named[1] if named else "NAME")
    user = re.search(r"system:serviceaccount:([a-z0-9-]+):([a-z0-9.-]+)", message)
    home, account = user.groups() if user else (namespace, "SA")
    namespace = namespace or home
    words = [
        "aioleader rbac",
        name if resource in ("leases", "nodes") else None,
        f"--namespace {namespace or 'NS'}",
        f"--service-account {account if home == namespace else f'{home}:{account}'}",
        {"pods": "--pod-label", "events": "--events", "nodes": "--heartbeat"}.get(resource),
    ]
    return " ".join(filter(None, words))
