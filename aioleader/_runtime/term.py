"""One spell of leadership, as a value that runs out by itself."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._runtime.clock import Clock
from aioleader._runtime.work import Work

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Term:
    """One spell of leadership. Elections make terms; you receive them.

    `token`, `valid`, `remaining` and `check()` read the clock, do no I/O and work from any thread.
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

    def check(self) -> None:
        """Raise `LeadershipLost` unless the term is valid. Call it before each side effect."""
        if not self.valid:
            raise self._lost()

    async def to_thread(self, fn: Callable[[*Args], T], *args: *Args) -> T:
        """Run `fn(*args)` in a thread, as work that the term waits for.

        A thread cannot be cancelled: a cancellation is raised here once `fn` has returned, and
        the Lease is not released before that. A long `fn` should call `check()` as it goes.

        Raises:
            LeadershipLost: The term ended before `fn` started. Cancelled work may still start
                threads for its cleanup, until the Lease expires.
        """
        cleanup = self._work.cancelled and self._work.running

        def run() -> T:
            if not cleanup or self._clock.now() >= self._expiry:
                self.check()
            return fn(*args)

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
