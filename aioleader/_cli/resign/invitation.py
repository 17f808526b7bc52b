"""`aioleader resign --to`: invite a successor, and withdraw that if it does not accept.

The holder also withdraws an unanswered invitation, but only after its own wait. The command may end
sooner, by `--timeout` or Ctrl-C. It withdraws the invitation itself, so that the successor cannot
accept after the command has reported that nothing changed.
"""

import asyncio

import attrs
import click

from aioleader._aio import Notifier, move_on_after, wait_uncancellable
from aioleader._cli.edit import Edit
from aioleader._cli.leases import read_lease
from aioleader._core.errors import BackendError
from aioleader._core.names import printable, quoted
from aioleader._core.preference import is_named
from aioleader._core.record import Invitation, Record
from aioleader._core.store import NameFilter, Store
from aioleader._core.timing import invitation_wait

WATCH_WAIT = 1.0
"""How long to wait for the watch to start. If it fails, a read at the end shows the outcome."""


class SuccessorInvitation:
    """Invites the replica or pod `to` to take the Lease `record` over from its holder."""

    def __init__(self, store: Store, name: str, record: Record, to: str) -> None:
        self._store, self._name, self._first, self._to = store, name, record, to
        self._term = record.term or ""
        self._holder = printable(record.spec.holder or "")
        self._latest: Record | None = record
        self._version = 0  # The resource version of `_latest`.
        self._accepted_by: str | None = None
        self._changed = Notifier()

    def is_successor(self, holder: str) -> bool:
        """Whether `holder` is the replica that was invited.

        If the user named a pod, we learn its replica's identity only when that replica accepts.
        """
        return holder == self._accepted_by if self._accepted_by else is_named(self._to, holder)

    async def offer(self, timeout: float) -> None:
        """Invite the successor, and return once the holder's term is ending. Raise if the term goes
        on, or if we cannot tell."""
        wait = min(invitation_wait(self._first.longest_duration(unknown=0)), timeout)
        self._store.watch(NameFilter(self._name), self)  # It ends when the store closes.
        # Let the watch start before inviting. A whole handover can take less time than that start,
        # and we would then miss the successor's acceptance.
        with move_on_after(WATCH_WAIT):
            await self._changed.until(lambda: self._version)
        try:
            await self._invite()
            with move_on_after(wait):
                await self._changed.until(lambda: not self._is_open)
        except asyncio.CancelledError:
            await wait_uncancellable(asyncio.ensure_future(self._withdraw()))
            raise
        await self._withdraw()
        if self._term_goes_on:
            raise click.ClickException(
                f"{quoted(self._to)} did not accept within {wait:g} s, so {self._holder} keeps the "
                "Lease: see that it is running, is eligible, and has that identity or pod name"
            )

    @property
    def _term_goes_on(self) -> bool:
        """Whether the holder's term is still current, and nobody has asked it to resign."""
        record = self._latest
        return record is not None and record.term == self._term != record.resign

    @property
    def _is_open(self) -> bool:
        invitation = self._latest.current_invitation if self._latest else None
        return self._term_goes_on and invitation is not None and invitation.to == self._to

    async def _invite(self) -> None:
        def change(latest: Record) -> Record | None:
            self._take(latest)
            invitation = Invitation(self._term, latest.spec.transitions, self._to)
            return attrs.evolve(latest, invitation=invitation) if self._term_goes_on else None

        edit = Edit(self._store, self._name, "invitation", "aioleader status")
        if written := await edit.apply(self._first, change):
            self._take(written)
        elif not edit.may_have_arrived:
            raise click.ClickException(
                f"the term of {self._holder} was ending already, so nobody was invited: see "
                "'aioleader status'"
            )

    async def _withdraw(self) -> None:
        """Remove the invitation, unless it has been accepted.

        Our removal and the successor's acceptance are both conditional writes to the Lease, so only
        one of them is stored (rule 'choice 4' in docs/protocol.md).
        """

        def change(latest: Record) -> Record | None:
            self._take(latest)
            return attrs.evolve(latest, invitation=None) if self._is_open else None

        if not self._term_goes_on:
            return
        try:
            record = await read_lease(self._store, self._name)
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

    # The store's watch calls these.

    def saw(
        self, name: str, record: Record | None, version: int, deleted: Record | None = None
    ) -> None:
        invitation = record.invitation if record else None
        if invitation and (invitation.term, invitation.to) == (self._term, self._to):
            self._accepted_by = invitation.accepted_by or self._accepted_by
        if version >= self._version:
            self._latest, self._version = record, version
            self._changed.notify()

    def watching(self, live: bool) -> None:
        """Called when the watch on the Lease breaks or works again. That needs no handling, since
        `_withdraw` reads the Lease anyway when the wait for the successor ends."""
