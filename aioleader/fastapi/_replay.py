"""What `ForwardToOwner` needs in order to send a request again, without ever running it twice."""

import attrs
from starlette.types import Message, Receive

MAX_REPLAYED_BODY = 2**20

OUTCOME = "aioleader.outcome"
"""The key of an `Outcome` in a request's ASGI scope."""


@attrs.define
class Outcome:
    """How `require_owner` tells `ForwardToOwner` that it has refused a request.

    The response cannot tell: a 503 may also come from a handler that has done its work.
    """

    refused: bool = False
    key: str | None = None
    """The key by which the middleware routed the request, if its `paths` cover it."""


class RecordedRequest:
    """Keeps the messages of a request that have been received, up to `MAX_REPLAYED_BODY`."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: list[Message] = []
        self._size = 0

    @property
    def can_replay(self) -> bool:
        return self._size <= MAX_REPLAYED_BODY

    def from_start(self) -> Receive:
        """Return a `receive` that gives the recorded messages, and then the client's next ones."""
        replayed = iter(self._messages.copy())

        async def receive() -> Message:
            if message := next(replayed, None):
                return dict(message)
            message = await self._receive()
            self._size += len(message.get("body", b""))
            if not self.can_replay:
                self._messages.clear()
            elif message["type"] == "http.request":  # A server repeats `http.disconnect` itself.
                self._messages.append(dict(message))
            return message

        return receive


def starting_with(first: Message, receive: Receive) -> Receive:
    """Return a `receive` that gives `first`, which was taken from `receive`, and then the rest."""
    pending = [first]

    async def receive_again() -> Message:
        return pending.pop() if pending else await receive()

    return receive_again
