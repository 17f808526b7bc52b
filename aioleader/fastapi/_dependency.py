"""Routes that run only on the leader or on a key's owner. A handover waits for their requests, and
a loss of the Lease cancels them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Annotated, Any

import attrs
from fastapi import Depends, WebSocketException, status
from fastapi.requests import HTTPConnection

from aioleader._core.errors import ConfigurationError, LeadershipLost
from aioleader._core.names import quoted
from aioleader._election.election import Election, candidate_of
from aioleader._log import LogLimiter
from aioleader._runtime.stacks import awaiting_frames
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import Term, state_of, term_of
from aioleader._runtime.work.callers import note_application_function
from aioleader.fastapi._checks import check_election, check_shards, warn_if_never_started
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._replay import OUTCOME, Outcome
from aioleader.shards._shards import Shards

_KEYS_DIFFER = (
    "%s: ForwardToOwner took the key %s from a request's path, but the route has %s, so such "
    "requests can reach the wrong replica: write the parameter alike in paths= and in the route, "
    "with the same converter, such as {key:int} or {key:path}"
)


def require_leader(election: Election) -> Callable[..., Awaitable[Term]]:
    """A dependency for leader-only routes: `term: Term = Depends(require_leader(election))`.

    A follower answers 503 at once, with `Retry-After` and the leader's identity. On the leader, the
    request is part of the term's work, including its response and background tasks. So a shutdown
    or resignation lets it finish, within `shutdown_grace`, unless it is a stream or a WebSocket. A
    loss cancels it, and it is answered 500.
    """
    check_election(election, "require_leader")

    def find_term(connection: HTTPConnection) -> Term | None:
        driver = candidate_of(election).driver
        return term_of(driver.terms.term) if driver and driver.terms.term else None

    def find_holder(connection: HTTPConnection) -> str | None:
        warn_if_never_started(election)
        return election.report().holder

    return _require_term(find_term, find_holder, Refusal.NOT_LEADER)


def require_owner(shards: Shards, parameter: str) -> Callable[..., Awaitable[Term]]:
    """Like `require_leader`, for routes that must run on a key's owner.

    `parameter` names the route's path parameter that holds the key, and the handler gets
    `shards.term_for(key)`. A move of the key waits for the request, as a shutdown does. A request
    to a route without that parameter raises `ConfigurationError`.
    """
    check_shards(shards, "require_owner")
    if not (isinstance(parameter, str) and parameter.isidentifier()):
        raise ConfigurationError(
            f"require_owner needs the name of a path parameter, and got {quoted(parameter)}: for "
            "the route '/tenants/{tenant}', pass 'tenant'"
        )
    limiter = LogLimiter()

    def find_key(connection: HTTPConnection) -> str:
        if parameter not in connection.path_params:
            raise ConfigurationError(
                f"require_owner looks for the key in the path parameter {parameter!r}, but this "
                f"route's parameters are {list(connection.path_params)}: pass one of those"
            )
        return str(connection.path_params[parameter])

    def find_term(connection: HTTPConnection) -> Term | None:
        key, outcome = find_key(connection), _outcome_of(connection)
        if outcome and outcome.key not in (key, None):
            limiter.warn(None, _KEYS_DIFFER, shards.name, quoted(outcome.key), quoted(key))
        return shards.term_for(key)

    def find_holder(connection: HTTPConnection) -> str | None:
        warn_if_never_started(shards)
        owner = shards.owner_of(find_key(connection))
        return owner.identity if owner else None

    return _require_term(find_term, find_holder, Refusal.NOT_OWNER)


def _outcome_of(connection: HTTPConnection) -> Outcome | None:
    outcome: Outcome | None = connection.scope.get(OUTCOME)
    return outcome if outcome and outcome.belongs_to(connection.scope, connection) else None


@attrs.define
class _Request:
    public: Term
    term: TermState
    task: "asyncio.Task[Any] | None" = attrs.Factory(asyncio.current_task)
    handler_returned: bool = False

    def is_streaming(self) -> bool:
        """Whether a streaming response is being sent. A dependency never gets to see the response.
        So look for a `StreamingResponse`, which has a `body_iterator`, among the frames that the
        request's task is awaiting."""
        frames = awaiting_frames(self.task) if self.task and self.handler_returned else ()
        return any(hasattr(frame.f_locals.get("self"), "body_iterator") for frame in frames)


def _require_term(
    find_term: Callable[[HTTPConnection], Term | None],
    find_holder: Callable[[HTTPConnection], str | None],
    without_term: Refusal,
) -> Callable[..., Awaitable[Term]]:
    """Make a dependency that refuses an HTTP request unless `find_term` returns a term. Otherwise
    a handover waits for the request, and a loss of that term cancels it.

    It takes two generators, because FastAPI closes them at different moments: `around_handler`
    when the handler has returned, and `around_request` after the response and background tasks.
    """

    def error(connection: HTTPConnection, refusal: Refusal) -> Exception:
        if connection.scope["type"] == "websocket":
            return WebSocketException(status.WS_1013_TRY_AGAIN_LATER, refusal.value)
        return refusal.error(find_holder(connection))

    async def around_request(connection: HTTPConnection) -> AsyncIterator[_Request]:
        public = find_term(connection)
        if public is None or (term := state_of(public)).is_stopping_for_caller:
            if without_term is Refusal.NOT_OWNER and (outcome := _outcome_of(connection)):
                outcome.refused = True
            raise error(connection, without_term)
        note_application_function(connection.scope.get("endpoint"))
        request = _Request(public, term)
        was_answered = was_cancelled = False
        try:
            with term.work.block() as scope:
                try:
                    async with _finishing(connection, request):
                        yield request
                    was_answered = True
                except asyncio.CancelledError:  # The server also cancels, when it shuts down.
                    was_cancelled = True
                    raise
                finally:
                    # If the request finished, the Lease's release does not wait for tasks that it
                    # left running. If it was cancelled, the release does wait for them.
                    if term.valid and not (was_cancelled or scope.cancels):
                        term.work.disown(scope)
        except LeadershipLost as lost:
            if not was_answered:
                raise error(connection, Refusal.LEADERSHIP_LOST) from lost

    async def around_handler(
        request: Annotated[_Request, Depends(around_request)],
    ) -> AsyncIterator[Term]:
        term = request.term
        yield request.public
        request.handler_returned = True
        if term.is_stopping_for_caller:
            # The term began to end while the handler ran, so it may have returned half done.
            raise term.error()

    async def get_term(term: Annotated[Term, Depends(around_handler, scope="function")]) -> Term:
        return term

    return get_term


def _finishing(connection: HTTPConnection, request: _Request) -> AbstractAsyncContextManager[None]:
    """Make a shutdown or resignation wait for the HTTP request, unless it is a WebSocket or a
    stream, which may never end."""
    if connection.scope["type"] == "websocket":
        return nullcontext()
    return request.term.work.uninterrupted(ends_in_cancel=False, gives_way=request.is_streaming)
