"""A command that makes a few requests should not fail on one that would work a moment later."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aioleader._core.errors import BackendError
from aioleader._core.timing import backoff

T = TypeVar("T")

TIMEOUT = 10.0
"""The time for one request. No retry starts later than this after the first try."""
ATTEMPTS = 5


async def retrying(request: Callable[[], Awaitable[T]]) -> T:
    """Call `request` again after a failure that tends to pass, such as a 429."""
    now = asyncio.get_running_loop().time
    give_up_at = now() + TIMEOUT
    for attempt in range(1, ATTEMPTS):
        try:
            return await request()
        except BackendError as error:
            pause = max(backoff(attempt, first=0.1, longest=1.0), error.retry_after)
            if error.refused or now() + pause > give_up_at:
                raise
        await asyncio.sleep(pause)
    return await request()
