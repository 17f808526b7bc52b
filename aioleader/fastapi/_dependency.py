"""Leader-only routes: a request as part of a term's work."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Annotated, Any

import attrs
from fastapi import Depends, WebSocketException, status
from fastapi.requests import HTTPConnection

from aioleader._core.errors import LeadershipLost
from aioleader._election.election import Election, candidate_of
from aioleader._runtime.stacks import awaiting_frames
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import Term, term_of
from aioleader._runtime.work.callers import note_application_function
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._started import checked_report, refuse_shards


@attrs.define
class _LeaderRequest:
    term: TermState
    task: "asyncio.Task[Any] | None" = attrs.Factory(asyncio.current_task)
    handler_returned: bool = False

    def is_streaming(self) -> bool:
        """A dependency never gets to see the response, so look at what the task is awaiting."""
        frames = awaiting_frames(self.task) if self.task and self.handler_returned else ()
        return any(hasattr(frame.f_locals.get("self"), "body_iterator") for frame in frames)


def require_leader(election: Election) -> Callable[..., Awaitable[Term]]:
    """A dependency for leader-only routes: `term: Term = Depends(require_leader(election))`.

    A follower answers 503 at once, with `Retry-After` and the holder. On the leader the request
    is leader work, up to the end of its response and background tasks. A voluntary stop lets it
    finish, within `shutdown_grace`, unless it is a stream or a WebSocket. A loss cancels it, and
    it is answered 500. The Lease is not released before it has ended.

    Raises:
        ConfigurationError: `election` is a `Shards`.
    """
    refuse_shards(election, "require_leader")

    async def around_request(connection: HTTPConnection) -> AsyncIterator[_LeaderRequest]:
        driver = candidate_of(election).driver
        term = driver.terms.term if driver else None
        if term is None or term.is_stopping_for_caller:
            raise _error(connection, Refusal.NOT_LEADER, election)
        note_application_function(connection.scope.get("endpoint"))
        request = _LeaderRequest(term)
        was_answered = was_cancelled = False
        try:
            with term.work.block() as scope:
                try:
                    async with _finishing(connection, request):
                        yield request
                    was_answered = True
                except asyncio.CancelledError:  # Also the server's, when it shuts down.
                    was_cancelled = True
                    raise
                finally:
                    # What is left after a response is no work. What a cancel leaves behind is.
                    if term.valid and not (was_cancelled or scope.cancels):
                        term.work.disown(scope)
        except LeadershipLost as lost:
            if not was_answered:
                raise _error(connection, Refusal.LEADERSHIP_LOST, election) from lost

    async def around_handler(
        request: Annotated[_LeaderRequest, Depends(around_request)],
    ) -> AsyncIterator[Term]:
        term = request.term
        yield term_of(term)
        request.handler_returned = True
        if term.is_stopping_for_caller:
            raise term.error()  # It was told to stop, so it may have returned half done.

    async def leader_term(term: Annotated[Term, Depends(around_handler, scope="function")]) -> Term:
        return term

    return leader_term


def _finishing(
    connection: HTTPConnection, request: _LeaderRequest
) -> AbstractAsyncContextManager[None]:
    """Makes a voluntary stop wait for the request, unless it may go on for ever."""
    if connection.scope["type"] == "websocket":
        return nullcontext()
    return request.term.work.uninterrupted(ends_in_cancel=False, gives_way=request.is_streaming)


def _error(connection: HTTPConnection, refusal: Refusal, election: Election) -> Exception:
    if connection.scope["type"] == "websocket":
        return WebSocketException(status.WS_1013_TRY_AGAIN_LATER, refusal.value)
    return refusal.error(checked_report(election).holder)
