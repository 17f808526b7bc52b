"""A command that makes a few requests should not fail on one that would work a moment later."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aioleader._core.errors import BackendError
from aioleader._core.timing import backoff
from aioleader._log import LogLimiter

T = TypeVar("T")

TIMEOUT = 10.0
"""The timeout of one request, in seconds."""
PATIENCE = 10.0
"""For how many seconds after the first try a request is retried. This equals the default renew
deadline, so a command outlasts the same restarts of the API server as a leader does."""
WARN_AFTER = 1.0


async def retrying(request: Callable[[], Awaitable[T]], *, expects_403: bool = False) -> T:
    """Call `request` again after a failure that is usually temporary, such as a 429.

    That includes a 403, as an API server that is starting refuses everyone for a moment. With
    `expects_403`, a 403 on the first try is taken as the real answer, and raised at once.
    """
    now = asyncio.get_running_loop().time
    began, failures, limiter = now(), 0, LogLimiter()
    while True:
        try:
            return await request()
        except BackendError as error:
            failures += 1
            may_be_starting = error.status == 403 and (failures > 1 or not expects_403)
            pause = max(backoff(failures, first=0.1, longest=1.0), error.retry_after)
            if (error.refused and not may_be_starting) or now() + pause > began + PATIENCE:
                raise
            if now() >= began + WARN_AFTER:
                limiter.warn(None, "trying again for up to %g s: %s", PATIENCE, error)
        await asyncio.sleep(pause)


async def probing(request: Callable[[], Awaitable[T]]) -> T:
    """Like `retrying`, for a request to which 403 Forbidden is an ordinary answer."""
    return await retrying(request, expects_403=True)
