"""How commands change a Lease that its holder goes on writing."""

import asyncio
from collections.abc import Callable

import click

from aioleader._cli.leases import read_lease
from aioleader._cli.retries import TIMEOUT, retrying
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.store import Conflict, Store
from aioleader._log import LogLimiter

PAUSE = 0.02
"""The seconds between tries. There is no back-off, because a holder that saves all the time leaves
only short gaps between its writes, and one of our tries has to fall into such a gap."""
LEAST_TIME = 10.0
"""A write that conflicts is retried for a lease duration, or for these seconds if that is more."""
WARN_AFTER = 3.0


class Edit:
    """One conditional write, made again from the latest Lease after each conflict.

    Args:
        what: What to call the write in an error message, such as "invitation".
        command: The command that such a message suggests, to see whether the write was stored.
    """

    def __init__(self, store: Store, name: str, what: str, command: str) -> None:
        self.may_have_arrived = False
        """Whether a write failed in a way that leaves open if it was stored."""
        self._store, self._name, self._what, self._command = store, name, what, command

    async def apply(
        self, record: Record, change: Callable[[Record], Record | None]
    ) -> Record | None:
        """Store `change(record)` and return it.

        After a conflict, read the Lease again and call `change` on that. Return `None` if `change`
        returns `None`, or if the Lease has been deleted.
        """
        try:
            return await self._apply(record, change)
        except BackendError as error:
            if not self.may_have_arrived:
                raise
            raise self.unsure(str(error)) from None

    def unsure(self, why: str) -> click.ClickException:
        return click.ClickException(
            f"the {self._what} may or may not have arrived ({why}): see '{self._command}'"
        )

    async def _apply(
        self, record: Record, change: Callable[[Record], Record | None]
    ) -> Record | None:
        now = asyncio.get_running_loop().time
        # A holder that saves all the time pauses its writes once in each retry period. We do not
        # know that period, but it is shorter than the lease duration. So if we keep trying for a
        # lease duration, we meet at least one pause.
        longest = max(record.longest_duration(unknown=0), LEAST_TIME)
        began, limiter = now(), LogLimiter()
        latest: Record | None = record
        while latest and (changed := change(latest)):
            if isinstance(written := await self._write(changed), Record):
                return written
            if now() > began + longest:
                raise BackendError(
                    "the Lease changes faster than this link can write to it: run this nearer to "
                    "the cluster",
                    refused=True,
                )
            if now() > began + WARN_AFTER:
                limiter.warn(
                    None,
                    "our write to the Lease keeps conflicting with others: retrying for up to %g s",
                    longest,
                )
            await asyncio.sleep(PAUSE)
            latest = await read_lease(self._store, self._name)
        return None

    async def _write(self, record: Record) -> Record | Conflict:
        async def write() -> Record | Conflict:
            try:
                return await self._store.write(self._name, record, timeout=TIMEOUT)
            except BackendError as error:
                # A 4xx says that nothing was stored. After any other failure, nobody knows.
                self.may_have_arrived |= not error.refused and not 400 <= (error.status or 0) < 500
                raise

        # Retrying is safe: the write is conditional, so it conflicts if an earlier try was stored.
        return await retrying(write)
