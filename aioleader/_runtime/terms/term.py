"""A term, as users see it."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from aioleader._core.errors import ConfigurationError, LossReason
from aioleader._core.saved import Section, check_key, copy_as_json
from aioleader._core.units import term_name

if TYPE_CHECKING:
    from aioleader._runtime.terms.state import TermState

T = TypeVar("T")
P = ParamSpec("P")


class Term:
    """One period of leadership, or of owning a shard or a key. You never make one yourself.

    Its properties and `check` do no I/O, and work from any thread.
    """

    def __init__(self, state: "TermState") -> None:
        self._state = state

    def __repr__(self) -> str:
        return f"Term(token={self.token}, valid={self._state.valid})"

    @property
    def name(self) -> str:
        """The name to pair with `token` when fencing writes. It is the same on every replica.

        It is `NAMESPACE/NAME` for an election. A shard adds `/shard/3`, and a key `/key/acme`, in
        which the key is percent-encoded.
        """
        return term_name(self._state.lease.name, self._state.unit)

    @property
    def token(self) -> int:
        """A fencing token: higher in each later term that has this `name`, whoever holds it.

        There is one exception: a key that is removed from `keys=` and listed again keeps its token,
        unless its shard has moved in between.
        """
        return self._state.token

    @property
    def remaining(self) -> float:
        """The seconds until the deadline, which each renewal moves; 0 once the term is over."""
        if not (remaining := self._state.remaining):
            self._state.note_seen_stop()
        return remaining

    @property
    def valid(self) -> bool:
        """Whether this process may act as the leader now. Once false, it stays false."""
        return self.remaining > 0

    @property
    def stopping(self) -> bool:
        """Whether the work should wind down. It is for sync code, which no cancellation reaches.

        It becomes true after a loss, and when a voluntary stop such as a shutdown begins, although
        the term is still valid then. In a thread, it also becomes true when the task that awaits
        the thread is cancelled. It stays false while `uninterrupted()` holds the stop back.
        """
        if stopping := self._state.is_stopping_for_caller:
            self._state.note_seen_stop()
        return stopping

    @property
    def reason(self) -> LossReason | None:
        """The first reason for which the term is ending or has ended, or `None`."""
        if self._state.reason:
            self._state.note_seen_stop(from_any_thread=False)
        return self._state.reason if self.valid else self._state.reason or LossReason.DEADLINE

    def check(self) -> None:
        """Raise `LeadershipLost` unless the term is valid. Call it before each side effect."""
        self._state.check()

    def uninterrupted(self) -> AbstractAsyncContextManager[None]:
        """A block that a voluntary stop, such as a shutdown or resignation, waits for.

        The stop waits for at most `shutdown_grace`, and a loss does not wait at all. The stop
        cancels the surrounding job, or `leader()` or `lead()` block, when the outermost
        `uninterrupted()` exits. That also works from a child task of the job. A cancel that does
        not come from aioleader is not held back.

        Raises:
            LeadershipLost: The term is ending, and no such block is open around this one.
        """
        return self._state.uninterrupted()

    async def save(self, key: str, value: object) -> None:
        """Store a JSON value in the Lease, where the next leader is sure to find it.

        `None` removes the key. A save that raises `LeadershipLost` or `BackendError`, or is
        cancelled, may still have been stored.

        Raises:
            ConfigurationError: The value is not JSON, or exceeds
                [a limit](elections.md#checkpoints). Or the number of shards has changed, as for
                `load`. Nothing was written.
            BackendError: The server refused the value, or failed the save for a whole
                `renew_deadline`. Or the stored state cannot be read.
            LeadershipLost: The term is over, or so is its `shutdown_grace`.
        """
        value = copy_as_json(check_key(key), value)
        if not self.valid:
            await self._state.refuse()
        await self._state.checkpoints.write(Section.STATE, key, value)

    async def load(self, key: str, default: Any = None) -> Any:
        """The value that this or an earlier leader last saved, else `default`.

        It does not contact the backend, except for the first `load` or `save` of a shard's term.

        Raises:
            ConfigurationError: This is a shard's term, and newer checkpoints were saved with a
                different number of shards.
            BackendError: The stored state is garbled, or from a newer version. Or the server
                refused to read a shard's checkpoints, or failed to for a whole `renew_deadline`.
            LeadershipLost: The term is over.
        """
        if not self.valid:
            await self._state.refuse()
        check_key(key)
        await self._state.checkpoints.load()
        self.check()
        value = self._state.checkpoints.read(Section.STATE).get(key)
        return default if value is None else copy.deepcopy(value)

    async def to_thread(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `fn(*args, **kwargs)` in a thread of its own, as work that the term waits for.

        A thread cannot be cancelled: a cancellation is raised here once `fn` has returned, and
        the Lease is not released before that. A long `fn` should look at `stopping` as it goes.

        Raises:
            LeadershipLost: The term ended before `fn` started. Cancelled work may still start
                threads for its cleanup, until the Lease is about to expire.
        """
        if inspect.iscoroutinefunction(fn):
            raise ConfigurationError(f"to_thread runs sync code, and {fn!r} is async: await it")
        state = self._state
        cleanup = state.work.caller_is_cleaning_up

        def run() -> T:
            if not cleanup or state.lease.expired:
                self.check()
            return fn(*args, **kwargs)

        if not cleanup:
            self.check()
        return await state.work.to_thread(run)


def term_of(state: "TermState") -> Term:
    """The `Term` that users get for `state`. It is always the same object."""
    if state.public is None:
        state.public = Term(state)
    return cast(Term, state.public)


def state_of(term: Term) -> "TermState":
    """The internal state behind a public `Term`, for use by aioleader's integrations."""
    return term._state  # noqa: SLF001  This function is the interface.
