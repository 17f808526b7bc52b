"""`aioleader resign --to`: invite a successor, and withdraw that if it does not accept.

The holder would withdraw it too, but only after its own wait. The command may end sooner, by
`--timeout` or Ctrl-C, and no acceptance must land after it has said that nothing changed.
"""

import asyncio

import attrs
import click

from aioleader._aio import Notifier, move_on_after, wait_uncancellable
from aioleader._cli.edit import Edit
from aioleader._cli.retries import TIMEOUT, retrying
from aioleader._core.errors import BackendError
from aioleader._core.names import printable, quoted
from aioleader._core.preference import is_named
from aioleader._core.record import Invitation, Record
from aioleader._core.store import NameFilter, Store
from aioleader._core.timing import invitation_wait

WATCH_WAIT = 1.0
"""How long the watch may take to begin. Without it, one read at the end shows the outcome."""


class SuccessorInvitation:
    """Invites `to` to follow the holder of `record`."""

    def __init__(self, store: Store, name: str, record: Record, to: str) -> None:
        self._store, self._name, self._first, self._to = store, name, record, to
        self._term = record.term or ""
        self._holder = printable(record.spec.holder or "")
        self._latest: Record | None = record
        self._version = 0  # Of the latest sighting.
        self._accepted_by: str | None = None
        self._changed = Notifier()

    def is_successor(self, holder: str) -> bool:
        """Only the acceptance ties a pod's name to an identity that its program has chosen."""
        return holder == self._accepted_by if self._accepted_by else is_named(self._to, holder)

    async def offer(self, timeout: float) -> None:
        """Return once the term is ending. Raise if it goes on, or if that is unknown."""
        wait = min(invitation_wait(self._first.longest_duration(unknown=0)), timeout)
        self._store.watch(NameFilter(self._name), self)  # It ends when the store closes.
        with move_on_after(WATCH_WAIT):  # A whole handover takes less than opening a watch.
            await self._changed.until(lambda: self._version)
        try:
            await self._invite()
            with move_on_after(wait):
                await self._changed.until(lambda: not self._stands)
        except asyncio.CancelledError:
            await wait_uncancellable(asyncio.ensure_future(self._withdraw()))
            raise
        await self._withdraw()
        if self._goes_on:
            raise click.ClickException(
                f"{quoted(self._to)} did not accept within {wait:g} s, so {self._holder} keeps the "
                "Lease: see that it is running, is eligible, and has that identity or pod name"
            )

    @property
    def _goes_on(self) -> bool:
        """Whether the term stands, and nobody has asked it to end."""
        record = self._latest
        return record is not None and record.term == self._term != record.resign

    @property
    def _stands(self) -> bool:
        invitation = self._latest.current_invitation if self._latest else None
        return self._goes_on and invitation is not None and invitation.to == self._to

    async def _invite(self) -> None:
        def change(latest: Record) -> Record | None:
            self._take(latest)
            invitation = Invitation(self._term, latest.spec.transitions, self._to)
            return attrs.evolve(latest, invitation=invitation) if self._goes_on else None

        edit = Edit(self._store, self._name, "invitation", "aioleader status")
        if written := await edit.apply(self._first, change):
            self._take(written)
        elif not edit.may_have_arrived:
            raise click.ClickException(
                f"the term of {self._holder} was ending already, so nobody was invited: see "
                "'aioleader status'"
            )

    async def _withdraw(self) -> None:
        """Choice 4: the write is conditional, so either it lands or an acceptance does."""

        def change(latest: Record) -> Record | None:
            self._take(latest)
            return attrs.evolve(latest, invitation=None) if self._stands else None

        if not self._goes_on:
            return
        try:
            record = await retrying(lambda: self._store.read(self._name, timeout=TIMEOUT))
            if record is None:
                self._latest = None
            else:
                await Edit(self._store, self._name, "withdrawal", "aioleader status").apply(
                    record, change
                )
        except BackendError as error:
            raise click.ClickException(
                f"the invitation could not be withdrawn, so it may yet be accepted ({error}): see "
                "'aioleader status'"
            ) from None

    def _take(self, record: Record) -> None:
        self.saw("", record, record.version)

    # As the Lease's watcher.

    def saw(self, name: str, record: Record | None, version: int) -> None:
        invitation = record.invitation if record else None
        if invitation and (invitation.term, invitation.to) == (self._term, self._to):
            self._accepted_by = invitation.accepted_by or self._accepted_by
        if version >= self._version:
            self._latest, self._version = record, version
            self._changed.notify()

    def watching(self, live: bool) -> None:
        """The read before the withdrawal makes up for a broken watch."""
