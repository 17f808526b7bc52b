"""What the API server answered, and what to do about it."""

import json
import re

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader._core.record import Json
from aioleader._kube.denials import admission_remedy, rights_remedy

SIZE_LIMIT = 4 * 2**20
"""The longest reply or watch line that is read. etcd stores no object over 1.5 MiB."""

_LONGEST_MESSAGE = 1000
# A policy or a webhook may repeat the Lease that it denies, escaped or cut short. Nothing tells
# where the saved values then end, so the rest of the message goes with them.
_SAVED_VALUES = re.compile(r'"values\\*":.*', re.DOTALL)
_REDIRECTS = range(300, 400)
_REFUSALS = (*_REDIRECTS, 400, 401, 403, 422)


@attrs.frozen
class Reply:
    status: int
    body: Json = attrs.field(repr=False)
    """Empty unless the reply was a JSON object."""
    text: str = attrs.field(default="", repr=False)
    """The whole reply, if it was one short line of plain text, as a 429 is."""
    date: str = ""
    """The `Date` header."""

    @classmethod
    def of(
        cls, status: int, content: bytes | bytearray, authorization: str = "", date: str = ""
    ) -> "Reply":
        """`authorization` is the request's header, which a proxy may repeat in its complaint."""
        body, token = parse(content), authorization.rpartition(" ")[2]

        def redact(text: str) -> str:
            return text.replace(token, "[token]") if token else text

        if status >= 300 and "message" in body:
            return cls(status, body | {"message": redact(str(body["message"] or ""))}, date=date)
        # A long page, or a complaint about a header, may hold credentials in some other form.
        if body or len(content) > 200 or status in (400, 401, 407):
            return cls(status, body, date=date)
        text = content.decode(errors="replace").strip()
        return cls(status, body, redact(text) if text.isprintable() else "", date)

    @property
    def stopped_by_admission(self) -> bool:
        """A webhook chooses its own status, so its 409 is no conflict and its 404 no deletion."""
        return self.status >= 400 and bool(admission_remedy(str(self.body.get("message"))))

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
    """The error for a reply that the caller has no use for: what it said, and any remedy."""
    message = str(reply.body.get("message") or reply.text or "no details")
    message = _SAVED_VALUES.sub("[saved values left out]", message)
    if reply.status < 300:
        message = "its body is not JSON"
    text = f"{method} {path} answered {reply.status}: {printable(message, _LONGEST_MESSAGE)}"
    remedy = _remedy(reply, message[:_LONGEST_MESSAGE])
    return BackendError(
        f"{text.removesuffix('.')}. {remedy}" if remedy else text,
        status=reply.status,
        refused=_is_refusal(reply),
        retry_after=float(retry_after) if re.fullmatch(r"[0-9]{1,6}", retry_after) else 0.0,
    )


def _is_refusal(reply: Reply) -> bool:
    """Whether the same request will fail until someone mends something."""
    if reply.status == 429 or reply.status >= 500:
        return False
    return reply.status in _REFUSALS or reply.missing == "namespaces" or reply.stopped_by_admission


def _remedy(reply: Reply, message: str) -> str | None:
    # First, since a policy or a webhook chooses its own status, which may be any of those below.
    if remedy := admission_remedy(message):
        return remedy
    if reply.status in _REDIRECTS:
        return "aioleader does not follow a redirect: give the API server's own URL"
    if reply.missing == "namespaces":
        return "Create that namespace, or name another"
    if reply.status == 401:
        return "The credentials were turned down: check the token, certificate or plugin"
    if reply.status in (400, 403, 422) and not reply.body:
        return "That is no API server's reply: check the server's URL, and any proxy before it"
    if reply.status == 403 and "NamespaceTerminating" in str(reply.body.get("details")):
        return "The namespace is being deleted: name another"
    if reply.status == 403:
        return rights_remedy(message)
    if reply.status in (400, 422):
        return "Mend what it names, in the options or in the cluster's admission policies"
    return None
