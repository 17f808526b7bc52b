"""Leader-only routes: a request as part of a term's work."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import anyio
import anyio.to_thread
import attrs
from fastapi import Depends, WebSocketException, status
from fastapi.requests import HTTPConnection

from aioleader._core.errors import LeadershipLost
from aioleader._election import Election, candidate_of
from aioleader._runtime.term import Term
from aioleader._runtime.term_state import TermState
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._started import checked_report, refuse_shards


@attrs.define
class _LeaderRequest:
    term: TermState
    held: bool = False
    """Whether a dependency's `uninterrupted()` block goes on past the handler, and the response."""


def require_leader(election: Election) -> Callable[..., Awaitable[Term]]:
    """A dependency for leader-only routes: `term: Term = Depends(require_leader(election))`.

    A follower answers 503 at once, with `Retry-After` and the holder. On the leader the request
    is leader work, up to the end of its response and background tasks. If the term ends first,
    the request is cancelled and answered 503, and the Lease is not released before it has ended.
    Code in FastAPI's thread pool cannot be cancelled, so it is waited for.

    Raises:
        ConfigurationError: `election` is a `Shards`.
    """
    refuse_shards(election, "require_leader")

    async def around_request(connection: HTTPConnection) -> AsyncIterator[_LeaderRequest]:
        term = candidate_of(election).term
        if term is None:
            raise _error(connection, Refusal.NOT_LEADER, election)
        pool = anyio.to_thread.current_default_thread_limiter()
        request = _LeaderRequest(term)
        try:
            with term.work.block(partial(_wait_for_thread, asyncio.current_task(), pool)):
                try:
                    yield request
                finally:
                    request.held &= term.valid  # Asked here, as the term ends with its last work.
        except LeadershipLost as lost:
            if request.held:
                return  # The stop that the block held back arrives only now, too late for a 503.
            raise _error(connection, Refusal.LEADERSHIP_LOST, election) from lost

    async def around_handler(
        request: Annotated[_LeaderRequest, Depends(around_request)],
    ) -> AsyncIterator[Term]:
        term = request.term
        try:
            yield term.public
        finally:
            if not term.leads:
                # A cancel that waited for a thread lands here, not in a dependency's cleanup.
                await asyncio.sleep(0)
        request.held = term.valid and term.work.uninterrupted_blocks.cover_caller
        if not (term.leads or request.held):
            raise term.error()  # Now, while the response can still be a 503.

    async def leader_term(term: Annotated[Term, Depends(around_handler, scope="function")]) -> Term:
        return term

    return leader_term


def _wait_for_thread(
    task: "asyncio.Task[Any] | None", pool: anyio.CapacityLimiter, retry: Callable[[], None]
) -> bool:
    """Put off a cancel while `task` awaits a thread of the pool, which the cancel would abandon.

    The cancel is tried again right after the task's next step. A timer would not do: a request
    can go from one thread to the next in a single step, and that thread would then start.
    """
    if task is None or task not in pool.statistics().borrowers:
        return False
    after_next_step(task, retry)
    return True


def after_next_step(task: "asyncio.Task[Any]", callback: Callable[[], None]) -> None:
    """Call `callback` once `task`, which is suspended, has run on to its next await.

    The task is the first callback of the future that it awaits, so a second one runs right after
    it. asyncio has no public way to get that future, and anyio keeps it to itself. The public
    alternative is to poll on every turn of the loop, which spins for as long as a thread runs.
    """
    awaited = task._fut_waiter  # type: ignore[attr-defined]  # noqa: SLF001  See above.
    if awaited is None:  # Its next step is scheduled already.
        asyncio.get_running_loop().call_soon(callback)
    else:
        awaited.add_done_callback(lambda _: callback())


def _error(connection: HTTPConnection, refusal: Refusal, election: Election) -> Exception:
    if connection.scope["type"] == "websocket":
        return WebSocketException(status.WS_1013_TRY_AGAIN_LATER, refusal.value)
    return refusal.error(checked_report(election).holder)
