"""Watches on PostgreSQL. One connection listens, and each notification prompts a read.

Notifications can stop without any error, and a pooler in transaction mode delivers none. So every
watcher is told that its watch is broken, which makes it poll. Notifications only wake it sooner.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress

import attrs

from aioleader._aio import Tasks, move_on_after
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.store import Listing, NameFilter, Watcher
from aioleader._core.timing import backoff
from aioleader._log import LogLimiter, log
from aioleader.backends._postgres.connection import Connection
from aioleader.backends._postgres.settings import Settings

Query = tuple[str, NameFilter]
"""A namespace, and which of its Leases to read."""

TIMEOUT = 10.0
LONGEST_PAUSE = 5.0
PING_AFTER = 20.0
"""A listening connection that is silent for this long is checked with a statement."""
PROBE_WAIT, PROBE_AGAIN = 1.0, 600.0

NO_NOTIFICATIONS = (
    "notifications do not arrive, as behind a pooler in transaction mode, so a handover takes up "
    "to one retry period"
)


@attrs.define(eq=False)
class Subscription:
    namespace: str
    names: NameFilter
    watcher: Watcher
    last_deletion: int = 0
    """The version of the last deletion that `report_deletion` passed on."""


async def notifications_arrive(listener: Connection, settings: Settings) -> bool:
    """Whether `listener` receives a notification that a second connection sends."""
    await listener.execute("LISTEN aioleader_probe")
    with closing(await Connection.open(settings)) as sender:
        await sender.execute("NOTIFY aioleader_probe")
    with move_on_after(PROBE_WAIT):
        return bool(await listener.notifications())
    return False


class Watches:
    def __init__(
        self, settings: Settings, read: Callable[[Sequence[Query], float], Awaitable[list[Listing]]]
    ) -> None:
        self._settings, self._read = settings, read
        self._tasks = Tasks()
        self._listening: asyncio.Task[None] | None = None
        self._is_connected = False
        self._problems = LogLimiter()
        # By namespace and name. Those that watch a prefix are under the name `None`.
        self._subscriptions: dict[tuple[str, str | None], set[Subscription]] = {}
        # The namespace and name of each Lease that a notification named and we have yet to read.
        self._changed: set[tuple[str, str]] = set()
        self._behind: set[Subscription] = set()  # Subscriptions that need all of their Leases read.
        self._has_work = asyncio.Event()

    async def aclose(self) -> None:
        self._listening = None
        await self._tasks.close()

    def add(self, subscription: Subscription, *, report_existing: bool) -> None:
        key = (subscription.namespace, subscription.names.name)
        self._subscriptions.setdefault(key, set()).add(subscription)
        if report_existing:
            self._behind.add(subscription)
            self._has_work.set()
        if not self._listening:
            self._listening = self._tasks.spawn(self._keep_listening())
            self._tasks.spawn(self._keep_reading())
        subscription.watcher.watching(False)

    def remove(self, subscription: Subscription) -> None:
        key = (subscription.namespace, subscription.names.name)
        self._behind.discard(subscription)
        self._subscriptions[key].remove(subscription)
        if not self._subscriptions[key]:
            del self._subscriptions[key]

    def make_room(self) -> None:
        """Close the LISTEN connection for a while. If the server is at its connection limit, that
        makes room for the connection that renews Leases."""
        if self._listening and self._is_connected:
            self._listening.cancel()
            self._listening = self._tasks.spawn(self._keep_listening(after=LONGEST_PAUSE))

    def report_deletion(self, namespace: str, name: str, deleted: Record) -> None:
        """Report a deleted Lease to the watchers that asked for every change since an earlier
        version. Any read may find one in the SQL table aioleader.deleted. That is how a process
        that waits for a lock learns of a release that it missed."""
        for each in self._covering(namespace, name):
            if each.names.since and max(each.names.since, each.last_deletion) < deleted.version:
                each.last_deletion = deleted.version
                self._report(each, name, None, deleted.version, deleted)

    def _covering(self, namespace: str, name: str) -> list[Subscription]:
        by_prefix = self._subscriptions.get((namespace, None), ())
        by_name = self._subscriptions.get((namespace, name), ())
        return [*by_name, *(each for each in by_prefix if each.names.covers(name))]

    async def _keep_listening(self, after: float = 0.0) -> None:
        await asyncio.sleep(after)
        now, failures = asyncio.get_running_loop().time, 0
        while True:
            began = now()
            try:
                with closing(await Connection.open(self._settings)) as connection:
                    self._is_connected = True
                    try:
                        await self._listen(connection)
                    finally:
                        self._is_connected = False
            except BackendError as error:  # The watchers' own reads report a lasting failure.
                log.debug("cannot LISTEN for changes to Leases in PostgreSQL: %s", error)
                failures = 1 if now() - began > TIMEOUT else failures + 1
                await asyncio.sleep(backoff(failures, first=0.1, longest=LONGEST_PAUSE))
            else:
                if self._problems.allows():
                    log.info("%s: %s", self._settings.place, NO_NOTIFICATIONS)
                await asyncio.sleep(PROBE_AGAIN)

    async def _listen(self, connection: Connection) -> None:
        """Listen until the connection fails. Return if notifications cannot arrive on it."""
        with move_on_after(TIMEOUT) as setting_up:
            # Behind a pooler, try another channel first. In transaction mode, our LISTEN would stay
            # on one of the pooler's sessions, and every write would notify its other clients.
            ((pid,),) = await connection.execute("SELECT pg_backend_pid()")
            is_pooled = int(pid) != connection.announced_pid
            if is_pooled and not await notifications_arrive(connection, self._settings):
                return
            await connection.execute("LISTEN aioleader")
        if setting_up.cancelled_caught:
            raise BackendError("LISTEN got no answer")
        self._behind.update(*self._subscriptions.values())  # They may have missed changes.
        self._has_work.set()
        while True:
            payloads = []
            with move_on_after(PING_AFTER):
                payloads = await connection.notifications()
            for payload in payloads:
                namespace, _, name = payload.partition("/")
                if name and self._covering(namespace, name):
                    self._changed.add((namespace, name))
                    self._has_work.set()
            if not payloads:
                with move_on_after(TIMEOUT) as ping:
                    await connection.execute("SELECT 1")
                if ping.cancelled_caught:
                    raise BackendError("the listening connection went silent")

    async def _keep_reading(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            changed, behind = list(self._changed), list(self._behind)
            self._changed, self._behind = set(), set()
            with suppress(BackendError):  # The watchers also poll, and will see the change.
                await self._read_and_report(changed, behind)

    async def _read_and_report(
        self, changed: list[tuple[str, str]], behind: list[Subscription]
    ) -> None:
        queries = [(namespace, NameFilter(name)) for namespace, name in changed]
        queries += [(each.namespace, each.names) for each in behind]
        listings = await self._read(queries, TIMEOUT) if queries else []
        for (namespace, name), listing in zip(changed, listings, strict=False):
            if name not in listing.unreadable:  # A corrupt row is no deletion.
                record = listing.records.get(name)
                for subscription in self._covering(namespace, name):
                    # With `since`, the watcher has just got the deletion from `report_deletion`.
                    if record or not subscription.names.since:
                        self._report(subscription, name, record, (record or listing).version)
        for subscription, listing in zip(behind, listings[len(changed) :], strict=True):
            for name, record in listing.records.items():
                self._report(subscription, name, record, record.version)

    def _report(
        self,
        subscription: Subscription,
        name: str,
        record: Record | None,
        version: int,
        deleted: Record | None = None,
    ) -> None:
        key = (subscription.namespace, subscription.names.name)
        if subscription in self._subscriptions.get(key, ()):
            subscription.watcher.saw(name, record, version, deleted)
            # Notifications can stop without an error, so the watcher must keep polling. Without
            # this call it would conclude from the event that the watch works.
            subscription.watcher.watching(False)
