"""The package's logger, and a way to keep a problem that repeats from flooding the log."""

import asyncio
import logging
from collections.abc import Hashable
from math import inf

from aioleader._core.errors import BackendError

log = logging.getLogger("aioleader")

MAX_CAUSES = 100
"""How many causes a limiter remembers. A cause may be a text that is different every time."""


class LogLimiter:
    """Lets each cause of a repeating problem into the log once, or once in each `period`.

    Causes are limited separately, so that a 403 which follows an outage is not hidden by the
    outage. A cause is any hashable value. Exceptions count as one cause if they have the same type
    and HTTP status, because their messages often differ in some detail from one try to the next.

    `period` is in seconds of the running event loop's clock. Without one, no loop is needed.
    """

    __slots__ = ("_period", "_quiet_until")

    def __init__(self, period: float = inf) -> None:
        self._period = period
        self._quiet_until: dict[object, float] = {}

    def allows(self, cause: Hashable = None) -> bool:
        """Return whether to log `cause` now. If so, it counts as logged from here on."""
        key: object = cause
        if isinstance(cause, BaseException):
            key = (type(cause), cause.status if isinstance(cause, BackendError) else None)
        now = 0.0 if self._period == inf else asyncio.get_running_loop().time()
        if now < self._quiet_until.get(key, -inf):
            return False
        self._quiet_until[key] = now + self._period
        if len(self._quiet_until) > MAX_CAUSES:
            del self._quiet_until[next(iter(self._quiet_until))]
        return True

    def warn(self, cause: Hashable, message: str, *args: object) -> None:
        """Log a warning if `cause` is allowed now, and otherwise log the same message at DEBUG."""
        level = logging.WARNING if self.allows(cause) else logging.DEBUG
        log.log(level, message, *args, stacklevel=2)

    def reset(self) -> bool:
        """Forget all causes after a success, so that a problem which comes back is logged again.

        Returns whether there were any, which tells the caller to log the recovery.
        """
        had_causes = bool(self._quiet_until)
        self._quiet_until.clear()
        return had_causes
