"""Following Leases as they change, without joining an election.

A watch brings the changes. While it is broken or silent, we poll with lists instead. Whether a
holder is stale depends on when its renewals arrive here, so no two clocks are compared.
A holder that was dead when we began therefore counts as held for its first lease duration, and
while we poll we can miss a brief state.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from math import inf
from typing import NamedTuple

import attrs

from aioleader._aio import Notifier, move_on_after
from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.retries import TIMEOUT
from aioleader._core.errors import BackendError
from aioleader._core.lease.view import View
from aioleader._core.record import Record
from aioleader._core.store import Listing, NameFilter, Store
from aioleader._log import log

POLL_PERIOD = 1.0
LONGEST_PAUSE = 60.0
# A watch whose connection has died looks like one with nothing to report. So after some seconds of
# silence we list, and after more we replace the watch.
LIST_AFTER, REWATCH_AFTER = 5.0, 30.0


class Update(NamedTuple):
    name: str
    record: Record | None
    status: LeaseStatus


def updates_by_clock(listing: Listing) -> list[Update]:
    """The status of each Lease in a single listing, going by the timestamps in it."""
    records = sorted(listing.records.items())
    return [Update(name, record, LeaseStatus.by_clock(record)) for name, record in records]


@attrs.define
class _Lease:
    """What is known of one Lease. Times are on the loop's clock."""

    view: View = attrs.Factory(lambda: View(own_duration=1))
    silent_since: float = 0.0
    """When we first saw the Lease's present `renewTime`."""
    silent_until: float = 0.0
    """When a list request to the backend last confirmed that `renewTime` had not changed. A silent
    watch proves nothing: if our connection is broken, the holder may be renewing unseen."""
    saw_renewal: bool = False
    """Whether `silent_since` is the time of a write, and not merely of our first read."""

    def status(self, until: float) -> LeaseStatus:
        silence = until - self.silent_since
        return LeaseStatus.by_renewals(self.view.record, silence, saw_renewal=self.saw_renewal)


class LeaseMonitor:
    """Follows the Leases `names`, starting from `first`, a listing of them that was just made."""

    def __init__(self, store: Store, names: NameFilter, first: Listing) -> None:
        self.error: BackendError | None = None
        """Why the latest request to list the Leases failed, or `None` if it worked."""
        self._store, self._names = store, names
        self._leases: dict[str, _Lease] = {}
        self._unreadable: set[str] = set()  # Leases that cannot be parsed. We warn once for each.
        self._pending: deque[list[Update]] = deque()
        self._changed = Notifier()
        self._watch_works = True
        self._now = asyncio.get_running_loop().time
        self._heard_at = self._now()
        self._next_check_at = self._now() + POLL_PERIOD
        self._take_listing(first, self._now(), observations={})
        for lease in self._leases.values():
            lease.saw_renewal = False

    def status(self, name: str) -> LeaseStatus:
        return self._leases[name].status(self._leases[name].silent_until)

    def silence(self, name: str) -> float:
        """The seconds for which the Lease is known to have gone without renewal."""
        return self._leases[name].silent_until - self._leases[name].silent_since

    async def run(
        self,
        listener: Callable[[Sequence[Update]], None],
        until: Callable[[], bool] = lambda: False,
        timeout: float = inf,
    ) -> None:
        """Watch the Leases, and call `listener` with updates on them.

        The first call has every Lease, and later ones have the Lease that has changed. When the
        watch is broken or silent, or a renewal seems overdue, we also list the Leases from the
        backend, and pass on all of them, changed or not.

        This returns once `until()` is true, or `timeout` seconds have passed.
        """
        with move_on_after(timeout), closing(self._store.watch(self._names, self)) as watch:
            while not until():
                if self._pending:
                    listener(self._pending.popleft())
                elif (wait := self._next_check_at - self._now()) > 0:
                    with move_on_after(wait):
                        await self._changed.until(lambda: self._pending)
                else:
                    # `_needs_list` checks every Lease, so call it once a period, not at each event.
                    self._next_check_at = self._now() + POLL_PERIOD
                    watch.rewatch(silent_for=REWATCH_AFTER)
                    if self._needs_list():
                        await self._list()

    def saw(
        self, name: str, record: Record | None, version: int, deleted: Record | None = None
    ) -> None:
        self._heard_at = self._now()
        lease = self._leases.setdefault(name, _Lease())
        if self._take(lease, record, version, asked_after=None):
            self._pending.append([Update(name, record, self.status(name))])
            self._changed.notify()

    def watching(self, live: bool) -> None:
        self._watch_works = live

    def _needs_list(self) -> bool:
        now = self._now()
        if self.error or not self._watch_works or now - self._heard_at > LIST_AFTER:
            return True
        # A holder may seem overdue only because the watch missed its renewals.
        return any(
            lease.status(now).state is LeaseState.STALE
            and lease.status(lease.silent_until).state is LeaseState.HELD
            for name, lease in self._leases.items()
            if name not in self._unreadable
        )

    async def _list(self) -> None:
        asked_at, pause = self._now(), POLL_PERIOD
        observations = {name: lease.view.observations for name, lease in self._leases.items()}
        try:
            listing = await self._store.list(self._names, timeout=TIMEOUT)
        except BackendError as error:
            if not self.error:
                log.warning("cannot see the Leases for now: %s", error)
            self.error, pause = error, max(pause, min(error.retry_after, LONGEST_PAUSE))
        else:
            if self.error:
                log.warning("the backend answers again")
            self._take_listing(listing, asked_at, observations)
            self.error, self._heard_at = None, self._now()
        self._next_check_at = self._now() + pause

    def _take_listing(
        self, listing: Listing, asked_at: float, observations: dict[str, int]
    ) -> None:
        """Merge a listing into what we know, except where the watch has brought something newer.

        `asked_at` is when the list request was sent. `observations` says how many times we had seen
        each Lease by then, which shows whether the watch has reported it since.
        """
        for name in sorted(listing.unreadable.keys() - self._unreadable):
            log.warning("%s", listing.unreadable[name])
        self._unreadable = set(listing.unreadable)
        updates = []
        for name in sorted((listing.records.keys() | self._leases.keys()) - self._unreadable):
            lease, record = self._leases.setdefault(name, _Lease()), listing.records.get(name)
            if self._take(
                lease, record, record.version if record else 0, observations.get(name, 0)
            ):
                lease.silent_until = max(lease.silent_until, asked_at)
                updates.append(Update(name, record, self.status(name)))
        self._pending.append(updates)

    def _take(
        self, lease: _Lease, record: Record | None, version: int, asked_after: int | None
    ) -> bool:
        """Record one observation of a Lease, or return False if we already have a newer one."""
        if not lease.view.is_newer(version, asked_after):
            return False
        if _renewal(record) != _renewal(lease.view.record):
            lease.silent_since = lease.silent_until = self._now()
            # If the backend was unreachable until now, this renewal may have been made long ago.
            lease.saw_renewal = not self.error
        lease.view.see(record, version, self._now())
        return True


def _renewal(record: Record | None) -> object:
    """What changes with each renewal or takeover, but not with an edit of the metadata."""
    return record and (record.uid, record.spec.holder, record.spec.renewed)
