"""Keeps a backend open between calls of `leader()`, and deletes the Leases of keyed locks.

Opening a backend costs far more than taking a lock, and closing it waits for its Events. So the
calls on one event loop share an open store, which stays open for some seconds after the last.
"""

import asyncio
import traceback
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import islice, takewhile
from math import inf

import attrs

from aioleader._aio import Shared, Tasks, wait_uncancellable
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.store import Store
from aioleader._core.timing import RELEASE_BOUND
from aioleader._log import LogLimiter, log
from aioleader.backends._base import Provider

KEEP_OPEN = 5.0
MOST_KEPT_OPEN = 8
"""A program that makes a new backend object for each `leader()` call must not run out of
connections."""
DELETE_AFTER = 5.0
"""A Lease is deleted once it has stayed released for this many seconds. A key that is in demand
keeps its Lease, so contenders seldom meet a deletion."""
DELETE_AT_EXIT_AFTER = 0.1
"""Even at exit, a released Lease is kept for this many seconds. A waiter on a backend that polls
has to see the release, or it would take the deletion for an outside one and wait a lease
duration."""
DELETIONS_AT_ONCE = 32

_refusals = LogLimiter()
_lingering: list["asyncio.Task[None]"] = []


@attrs.frozen
class _Release:
    record: Record
    since: float
    was_refused: bool = False


class LockStore:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.calls = 0
        self.lingering: asyncio.Task[None] | None = None
        """The task that keeps the backend open for a while after the last `leader()` call."""
        self._now = asyncio.get_running_loop().time
        self._used_at = -inf
        # The released Leases that are yet to be deleted, by name, the oldest first.
        self._releases: dict[str, _Release] = {}
        self._tasks = Tasks()
        self._deleter: asyncio.Task[None] | None = None

    def on_call_ended(self) -> None:
        self.calls -= 1
        self._used_at = self._now()

    async def wait_until_idle(self) -> None:
        while self.calls or self._releases or self._now() < self._used_at + KEEP_OPEN:
            await asyncio.sleep(1)

    def delete_later(self, name: str, release: Record, *, was_refused: bool = False) -> None:
        """Delete the Lease `name` in a few seconds, unless it has changed since `release`."""
        self._releases.pop(name, None)
        self._releases[name] = _Release(release, self._now(), was_refused)
        if self._deleter is None or self._deleter.done():
            self._deleter = self._tasks.spawn(self._delete_when_due())

    async def _delete_when_due(self) -> None:
        while self._releases:
            oldest = next(iter(self._releases.values()))
            await asyncio.sleep(oldest.since + DELETE_AFTER - self._now())
            until = max(oldest.since, self._now() - DELETE_AFTER)
            await self._delete_some(until, may_retry=True)

    async def aclose(self) -> None:
        """Delete the released Leases of keyed locks now, even if the caller is cancelled."""
        try:
            await self._tasks.close()
        finally:
            if self._releases:
                await wait_uncancellable(self._tasks.spawn(self._delete_the_rest()))

    async def _delete_the_rest(self) -> None:
        """Delete all released Leases of keyed locks. Stop at the first failure, so as not to delay
        the exit."""
        latest = next(reversed(self._releases.values()))
        await asyncio.sleep(latest.since + DELETE_AT_EXIT_AFTER - self._now())
        while self._releases and await self._delete_some(inf, may_retry=False):
            pass

    async def _delete_some(self, until: float, *, may_retry: bool) -> bool:
        """Delete a batch of the Leases released by `until`. Returns whether all went well."""
        due = takewhile(lambda each: each[1].since <= until, self._releases.items())
        batch = list(islice(due, DELETIONS_AT_ONCE))
        return all(await asyncio.gather(*(self._delete(*each, may_retry) for each in batch)))

    async def _delete(self, name: str, release: _Release, may_retry: bool) -> bool:
        error = None
        try:
            # A conflict means that someone has used the Lease since, and will delete it in turn.
            await self.store.delete(name, release.record, timeout=RELEASE_BOUND)
        except BackendError as failure:
            error = failure
        if self._releases.get(name) is not release:
            return True  # A later `leader()` call has released the Lease again in the meantime.
        del self._releases[name]
        # An API server that is starting refuses everyone, so one refusal does not show that we lack
        # the permission to delete.
        if error and may_retry and not (error.refused and release.was_refused):
            self.delete_later(name, release.record, was_refused=error.refused)
        elif error and error.refused:
            message = "the Leases of leader(key=...) cannot be deleted, so they pile up: %s"
            _refusals.warn(self.store.location, message, error)
        elif error:
            log.info(
                "could not delete %s, so it stays until leader() is next called with its key: %s",
                self.store.place(name),
                error,
            )
        return error is None


@asynccontextmanager
async def _open(provider: Provider, namespace: str | None) -> AsyncIterator[LockStore]:
    async with provider.open(namespace) as store, aclosing(LockStore(store)) as opened:
        yield opened


_stores = Shared(_open)


@asynccontextmanager
async def open_lock_store(
    provider: Provider, namespace: str | None, *, must_delete: bool
) -> AsyncIterator[LockStore]:
    """Open the backend for one call of `leader()`, or reuse it if it is open on this loop."""
    async with _stores.use(provider, namespace) as opened:
        opened.calls += 1
        is_lingering = opened.lingering and not opened.lingering.done()
        is_worth_keeping = must_delete or not opened.store.is_in_memory
        if is_worth_keeping and not is_lingering and _loop_cancels_at_exit():
            opened.lingering = task = Tasks().spawn(_linger(provider, namespace))
            _lingering.append(task)
            task.add_done_callback(_lingering.remove)
            for oldest in _lingering[:-MOST_KEPT_OPEN]:
                with suppress(RuntimeError):  # Its loop has been closed.
                    oldest.get_loop().call_soon_threadsafe(_stop_lingering, oldest)
        try:
            yield opened
        finally:
            opened.on_call_ended()


async def _linger(provider: Provider, namespace: str | None) -> None:
    async with _stores.use(provider, namespace) as opened:
        await opened.wait_until_idle()


def _stop_lingering(task: "asyncio.Task[None]") -> None:
    if not task.cancelling():  # A second cancel would interrupt the closing of the store.
        task.cancel()


def _loop_cancels_at_exit() -> bool:
    """Whether `asyncio.run`, or another `asyncio.Runner`, runs the loop and is not closing it yet.

    It cancels all tasks at the end and waits for them, which is our chance to close the store. A
    loop that is run by other means may stop for good at any moment, so there the last `leader()`
    call closes the store itself.
    """
    run = asyncio.Runner.run.__code__
    return any(frame.f_code is run for frame, _ in traceback.walk_stack(None))
