"""What `ForwardToOwner` needs in order to send a request again, without ever running it twice."""

import attrs
from starlette.types import Message, Receive

MAX_REPLAYED_BODY = 2**20

OUTCOME = "aioleader.outcome"
"""The key of an `Outcome` in a request's ASGI scope."""


@attrs.define
class Outcome:
    """How `require_owner` tells `ForwardToOwner` that it has refused a request.

    The response does not show that: a 503 may also come from a handler that has done its work.
    """

    refused: bool = False
    key: str | None = None
    """The key by which the middleware routed the request, if its `paths` cover it."""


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
