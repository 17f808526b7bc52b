"""Leader-only routes: a request as part of a term's work."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import anyio
import anyio.to_thread
from fastapi import Depends, WebSocketException, status
from fastapi.requests import HTTPConnection

from aioleader._core.errors import LeadershipLost
from aioleader._election import Election
from aioleader._runtime.term import Term
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._started import checked_report


def require_leader(election: Election) -> Callable[..., Awaitable[Term]]:
    """A dependency for leader-only routes: `term: Term = Depends(require_leader(election))`.

    A follower answers 503 at once, with `Retry-After` and the holder. On the leader the request
    is leader work, up to the end of its response and background tasks. If the term ends first,
    the request is cancelled and answered 503, and the Lease is not released before it has ended.
    Code in FastAPI's thread pool cannot be cancelled, so it is waited for.
    """

    async def around_request(connection: HTTPConnection) -> AsyncIterator[Term]:
        term = election.term
        if term is None:
            raise _error(connection, Refusal.NOT_LEADER, election)
        pool = anyio.to_thread.current_default_thread_limiter()
        try:
            with term._work.block(partial(_wait_for_thread, asyncio.current_task(), pool)):
                yield term
        except LeadershipLost as lost:
            raise _error(connection, Refusal.LEADERSHIP_LOST, election) from lost

    async def around_handler(term: Annotated[Term, Depends(around_request)]) -> AsyncIterator[Term]:
        try:
            yield term
        finally:
            if not term._leads:
                # A cancel that waited for a thread lands here, not in a dependency's cleanup.
                await asyncio.sleep(0)
        if not term._leads:
            raise term._lost()  # Now, while the response can still be a 503.

    async def leader_term(term: Annotated[Term, Depends(around_handler, scope="function")]) -> Term:
        return term

    return leader_term


def _wait_for_thread(task: Any, pool: anyio.CapacityLimiter, retry: Callable[[], None]) -> bool:
    """Put off a cancel while `task` awaits a thread of the pool, which the cancel would abandon.

    The retry comes right after the task's next step. A poll would miss the gap between two
    threads, and only `_fut_waiter` tells what a task awaits.
    """
    if task not in pool.statistics().borrowers:
        return False
    if task._fut_waiter is None:
        asyncio.get_running_loop().call_soon(retry)
    else:
        task._fut_waiter.add_done_callback(lambda _: retry())
    return True


def _error(connection: HTTPConnection, refusal: Refusal, election: Election) -> Exception:
    if connection.scope["type"] == "websocket":
        return WebSocketException(status.WS_1013_TRY_AGAIN_LATER, refusal.value)
    return refusal.error(checked_report(election).holder)
