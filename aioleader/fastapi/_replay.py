"""What `ForwardToOwner` needs in order to send a request again, without ever running it twice."""

from starlette.requests import HTTPConnection
from starlette.types import Message, Receive, Scope

MAX_REPLAYED_BODY = 2**20

OUTCOME = "aioleader.outcome"
"""The key of an `Outcome` in a request's ASGI scope."""


class Outcome:
    """How `require_owner` tells `ForwardToOwner` that it has refused a request.

    The response does not show that: a 503 may also come from a handler that has done its work.
    """

    def __init__(self, scope: Scope, key: str | None = None) -> None:
        self.refused = False
        self.key = key
        """The key by which the middleware routed the request, if its `paths` cover it."""
        self._target = scope.get("method"), scope["path"]
        self._connection: HTTPConnection | None = None

    def belongs_to(self, scope: Scope, connection: HTTPConnection | None = None) -> bool:
        """Whether this is the request that was routed, and not a sub-request.

        A handler may call the application again with a copy of its scope, as a batch endpoint does.
        The refusal of such a sub-request must not count, since the handler has run. It differs in
        its method or path, or else in FastAPI's `connection`, of which we remember the first.
        """
        self._connection = self._connection or connection
        is_same_target = (scope.get("method"), scope["path"]) == self._target
        return is_same_target and connection is self._connection


class RecordedRequest:
    """Keeps what has been received of a request's body, up to `MAX_REPLAYED_BODY`.

    It keeps the bytes, not the ASGI messages: even a tiny message takes hundreds of bytes.
    """

    def __init__(self, receive: Receive) -> None:
        self.can_replay = True
        self._receive = receive
        self._body, self._more_body = bytearray(), True

    def from_start(self) -> Receive:
        """Return a `receive` that gives the recorded body, and then the client's next messages."""
        if self._more_body and not self._body:
            return self._record
        first = {"type": "http.request", "body": bytes(self._body), "more_body": self._more_body}
        return starting_with(first, self._record)

    async def _record(self) -> Message:
        message = await self._receive()
        # `http.disconnect` needs no recording: the ASGI server returns it again on each later call.
        if self.can_replay and message["type"] == "http.request":
            self._body += message.get("body", b"")
            self._more_body = message.get("more_body", False)
            if len(self._body) > MAX_REPLAYED_BODY:
                self.can_replay = False
                self._body.clear()
        return message


def starting_with(first: Message, receive: Receive) -> Receive:
    """Return a `receive` that gives `first`, which was taken from `receive`, and then the rest."""
    pending = [first]

    async def receive_again() -> Message:
        return pending.pop() if pending else await receive()

    return receive_again
