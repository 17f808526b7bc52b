"""The API server's replies, and the errors that they become. The core never sees an HTTP status."""

import json
import re

import attrs

from aioleader._core.errors import BackendError, ContentRejectedError
from aioleader._core.names import printable
from aioleader._core.record import Json
from aioleader._kube.denials import admission_remedy, rights_remedy

SIZE_LIMIT = 4 * 2**20
"""The longest reply or watch line that is read. etcd stores no object over 1.5 MiB."""

_LONGEST_MESSAGE = 1000
# An admission policy or a webhook may quote the Lease that it denies, with the user's checkpoints.
# The quote may be escaped or cut short, so the message is cut where the checkpoints start.
_SAVED_VALUES = re.compile(r'"values\\*":.*', re.DOTALL)
_REDIRECTS = range(300, 400)
_REFUSALS = (*_REDIRECTS, 400, 401, 403, 422)
_BAD_CONTENT = (400, 413, 422)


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
        """Parse a reply. The token in the request's `authorization` header is removed from any
        error message, because a proxy may repeat it there."""
        body, token = parse(content), authorization.rpartition(" ")[2]

        def redact(text: str) -> str:
            return text.replace(token, "[token]") if token else text

        if status >= 300 and "message" in body:
            return cls(status, body | {"message": redact(str(body["message"] or ""))}, date=date)
        # Keep a plain-text reply only if it is short and not about our headers. Any other might
        # repeat the credentials in a form that `redact` does not recognise.
        if body or len(content) > 200 or status in (400, 401, 407):
            return cls(status, body, date=date)
        text = content.decode(errors="replace").strip()
        return cls(status, body, redact(text) if text.isprintable() else "", date)

    @property
    def stopped_by_admission(self) -> bool:
        """Whether an admission policy or webhook denied the request. A webhook chooses its own
        status, so its 409 does not mean a conflict, nor its 404 that the Lease is gone."""
        return self.status >= 400 and bool(admission_remedy(str(self.body.get("message"))))

    @property
    def missing(self) -> str | None:
        """The kind of object that was not found, such as `leases`. None for a proxy's 404."""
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
    """Make the error for an unexpected reply, with the server's message and any known remedy."""
    message = str(reply.body.get("message") or reply.text or "no details")
    message = _SAVED_VALUES.sub("[saved values left out]", message)
    if reply.status < 300:
        message = "its body is not JSON"
    text = f"{method} {path} answered {reply.status}: {printable(message, _LONGEST_MESSAGE)}"
    remedy = _remedy(reply, message[:_LONGEST_MESSAGE])
    # After a refusal, the same request fails until someone fixes a right, a policy or an option.
    refused = reply.status in _REFUSALS or reply.missing == "namespaces"
    refused |= reply.stopped_by_admission and reply.status != 429 and reply.status < 500
    kind = ContentRejectedError if reply.status in _BAD_CONTENT else BackendError
    return kind(
        f"{text.removesuffix('.')}. {remedy}" if remedy else text,
        status=reply.status,
        refused=refused,
        retry_after=float(retry_after) if re.fullmatch(r"[0-9]{1,6}", retry_after) else 0.0,
    )


def _remedy(reply: Reply, message: str) -> str | None:
    # Admission comes first, because a policy or a webhook may answer with any status below.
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
        return "Fix what it names, in the options or in the cluster's admission policies"
    return None
