"""One spell of leadership, as users see it."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from aioleader._core.errors import ConfigurationError
from aioleader._runtime.work import caller_gave_up

if TYPE_CHECKING:
    from aioleader._runtime.term_state import TermState

T = TypeVar("T")
P = ParamSpec("P")


class Term:
    """One spell of leadership. Elections make terms; you receive them.

    All but `to_thread` do no I/O and work from any thread.
    """

    def __init__(self, state: "TermState") -> None:
        self._state = state

    def __repr__(self) -> str:
        return f"Term(token={self.token}, valid={self.valid})"

    @property
    def token(self) -> int:
        """A fencing token: higher in each later term of this Lease, whoever holds it."""
        return self._state.token

    @property
    def remaining(self) -> float:
        """The seconds until the deadline, which each renewal moves; 0 once the term is over."""
        return self._state.remaining

    @property
    def valid(self) -> bool:
        """Whether this process may act as the leader now. Once false, it stays false."""
        return self._state.valid

    @property
    def stopping(self) -> bool:
        """Whether the work should wind down, for sync code, which no cancellation reaches.

        It is true from a voluntary stop on, while the term is still valid, and after a loss.
        Within `to_thread` it is also true once that call has been cancelled.
        """
        return not self._state.leads or caller_gave_up()

    def check(self) -> None:
        """Raise `LeadershipLost` unless the term is valid. Call it before each side effect."""
        if not self.valid:
            raise self._state.error()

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
        state = self._state
        cleanup = state.work.caller_is_cleaning_up

        def run() -> T:
            if not cleanup or state.expired:
                self.check()
            return fn(*args, **kwargs)

        if not cleanup:
            self.check()
        return await state.work.to_thread(run)
