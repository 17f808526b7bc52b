"""How commands change a Lease that its holder goes on writing."""

import asyncio
from collections.abc import Callable

import click

from aioleader._aio import log
from aioleader._cli.retries import TIMEOUT, retrying
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.store import Conflict, Store

PAUSE = 0.02
"""Between tries. A holder that saves all the time pauses only briefly, so there is no back-off."""
LEAST_TIME = 10.0
"""Conflicts are tried again for a lease duration, and for at least this long."""
TELL_AFTER = 3.0


class Edit:
    """One conditional write, made again from the latest Lease after each conflict.

    Args:
        what: Names the write in errors.
        command: The command that shows whether it has arrived.
    """

    def __init__(self, store: Store, name: str, what: str, command: str) -> None:
        self.may_have_arrived = False
        """Whether a write failed in a way that leaves open if it was stored."""
        self._store, self._name, self._what, self._command = store, name, what, command

    async def apply(
        self, record: Record, change: Callable[[Record], Record | None]
    ) -> Record | None:
        """Store `change(record)` and return it; `None` if that gives up, or the Lease is gone."""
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
        # The holder leaves a gap in each retry period, which is shorter than the lease duration.
        longest, began, told = max(record.longest_duration(unknown=0), LEAST_TIME), now(), False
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
            if now() > began + TELL_AFTER and not told:
                told = True
                log.warning("the Lease keeps changing: waiting up to %g s for a gap", longest)
            await asyncio.sleep(PAUSE)
            latest = await retrying(lambda: self._store.read(self._name, timeout=TIMEOUT))
        return None

    async def _write(self, record: Record) -> Record | Conflict:
        async def write() -> Record | Conflict:
            try:
                return await self._store.write(self._name, record, timeout=TIMEOUT)
            except BackendError as error:
                # A 4xx says that nothing was stored. After any other failure, nobody knows.
                self.may_have_arrived |= not error.refused and not 400 <= (error.status or 0) < 500
                raise

        # A repeat is safe: it is conditional, so it conflicts if the first write was stored.
        return await retrying(write)
