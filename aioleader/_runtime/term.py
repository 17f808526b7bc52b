"""One spell of leadership, as a value that runs out by itself."""

import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from aioleader._core.errors import ConfigurationError, LeadershipLost, LossReason
from aioleader._runtime.clock import Clock
from aioleader._runtime.work import Work, caller_gave_up

T = TypeVar("T")
P = ParamSpec("P")


class Term:
    """One spell of leadership. Elections make terms; you receive them.

    All but `to_thread` do no I/O and work from any thread.
    """

    def __init__(
        self, token: int, deadline: float, expiry: float, clock: Clock, on_work: Callable[[], None]
    ) -> None:
        self._token = token
        self._deadline = deadline
        self._expiry = expiry
        self._clock = clock
        self._over = False
        self._reason: LossReason | None = None  # Set once the work has been told to stop.
        self._work = Work(self._lost, lambda: self.valid, on_work)

    def __repr__(self) -> str:
        return f"Term(token={self._token}, valid={self.valid})"

    @property
    def token(self) -> int:
        """A fencing token: higher in each later term of this Lease, whoever holds it."""
        return self._token

    @property
    def remaining(self) -> float:
        """The seconds until the deadline, which each renewal moves; 0 once the term is over."""
        left = self._deadline - self._clock.now()
        if left <= 0:
            self._over = True  # Latched, so that a renewal in another thread revives nothing.
        return 0.0 if self._over else left

    @property
    def valid(self) -> bool:
        """Whether this process may act as the leader now. Once false, it stays false."""
        return self.remaining > 0

    @property
    def stopping(self) -> bool:
        """Whether the work should wind down, for sync code, which no cancellation reaches.

        It is true from a voluntary stop on, while the term is still valid, and after a loss.
        Within `to_thread` it is also true once that call has been cancelled.
        """
        return not self._leads or caller_gave_up()

    def check(self) -> None:
        """Raise `LeadershipLost` unless the term is valid. Call it before each side effect."""
        if not self.valid:
            raise self._lost()

    async def to_thread(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `fn(*args, **kwargs)` in a thread, as work that the term waits for.

        A thread cannot be cancelled: a cancellation is raised here once `fn` has returned, and
        the Lease is not released before that. A long `fn` should look at `stopping` as it goes.

        Raises:
            LeadershipLost: The term ended before `fn` started. Cancelled work may still start
                threads for its cleanup, until the Lease expires.
        """
        if inspect.iscoroutinefunction(fn):
            raise ConfigurationError(f"to_thread runs sync code, and {fn!r} is async: await it")
        cleanup = self._work.cancelled and self._work.running

        def run() -> T:
            if not cleanup or self._clock.now() >= self._expiry:
                self.check()
            return fn(*args, **kwargs)

        if not cleanup:
            self.check()
        return await self._work.to_thread(run)

    @property
    def _leads(self) -> bool:
        return self._reason is None and self.valid

    @property
    def _overruns(self) -> bool:
        return self._work.running and self._clock.now() >= self._expiry

    def _lost(self) -> LeadershipLost:
        return LeadershipLost(self._reason or LossReason.DEADLINE)
