"""A leader's side of choosing its successor: which invitation the Lease should show, and what came
of `resign(to=)` (choices 3, 4 and 6). The leader works on until someone accepts."""

from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import VOLUNTARY, BackendError, LeadershipLost, LossReason
from aioleader._core.lease.view import View
from aioleader._core.lease.writes import OwnWrites
from aioleader._core.names import quoted
from aioleader._core.record import Invitation, Record
from aioleader._core.timing import Timing


class Inviter:
    def __init__(self, view: View, writes: OwnWrites, timing: Timing) -> None:
        self.call: m.Invite | None = None
        """The `resign(to=)` that has no answer yet."""
        self.open_to_anyone = False
        """Choice 6: whether this leader is terminating."""
        self._view, self._writes, self._wait = view, writes, timing.invitation_wait
        self._term: str | None = None  # While it leads, and is not stepping down.
        self._patience = timing.renew_deadline
        self._call_ends_at = self._latest_end = inf
        self._shown: Invitation | None = None
        self._shown_ends_at = inf

    def on_term_begun(self, term: str | None) -> None:
        self._term = term

    def on_invite(self, call: m.Invite, now: float) -> list[m.InviteAnswered]:
        self.call, self._call_ends_at = call, now + self._wait
        self._latest_end = self._call_ends_at + self._patience
        return [] if self._term else self._answer(None)

    def on_store_failing(self, now: float) -> None:
        """Choice 4: nobody can accept during an outage, so the invitee's time starts after it."""
        if self.call:
            self._call_ends_at = min(now + self._wait, self._latest_end)

    @property
    def _give_up_at(self) -> float:
        """An outage ends the term before this. But a tool may keep adding the invitation again."""
        return self._call_ends_at + self._patience

    def note_shown(self, now: float) -> None:
        """Choice 4: an invitation's time runs from when the leader first sees it in the Lease."""
        shown = self._view.record.invitation if self._view.record else None
        if shown and shown.term != self._term:
            shown = None
        if shown != self._shown:
            self._shown, self._shown_ends_at = shown, now + self._wait
        if self.call:
            self._shown_ends_at = -inf  # Ours is withdrawn when the call's own time is up.

    def wanted(self, now: float) -> Invitation | None:
        """What the holder's next write is to carry. Once it steps down, that stays as it is."""
        record, term = self._view.record or Record(), self._term
        if term is None:
            return record.invitation
        shown, transitions = self._shown, record.spec.transitions
        if self.call and now < self._call_ends_at:
            return Invitation(term, transitions, self.call.to)
        # One from `aioleader resign --to` is withdrawn too, in case that command has died.
        if shown and shown.to is not None and now < self._shown_ends_at:
            return shown
        return Invitation(term, transitions) if self.open_to_anyone else None

    def has_news(self, now: float) -> bool:
        """Whether that is worth an early renewal. What our own last write said is not said again
        early, or a webhook that removes it could make us spin."""
        record, standing = self._view.record, self._writes.standing
        if self.call and standing and standing.sent < self._call_ends_at <= now:
            return True  # Its caller waits for the withdrawal, whoever wrote the invitation.
        if not (self.call or self.open_to_anyone or self._shown or (record and record.invitation)):
            return False
        known = (record and record.invitation, standing and standing.record.invitation)
        return self.wanted(now) not in known

    def wake_at(self, now: float) -> float:
        if self.call is None:
            return inf
        return self._call_ends_at if now < self._call_ends_at else self._give_up_at

    def settle(self, now: float) -> list[m.InviteAnswered]:
        """Choice 4: it is withdrawn once neither the Lease nor a write on its way shows it."""
        call, pending = self.call, self._writes.pending
        if call is None or now < self._call_ends_at:
            return []
        # Rule (choice 4): withdrawal-covers-write-in-flight
        records = (self._view.record, pending and pending.record)
        if not any(each and each.invitation and each.invitation.to == call.to for each in records):
            return self._answer(
                TimeoutError(
                    f"{quoted(call.to)} did not accept within {self._wait:g} s, so this replica "
                    "goes on leading: see that it is running, is eligible, and has that identity "
                    "or pod name"
                )
            )
        return self._answer(_unconfirmed(call)) if now >= self._give_up_at else []

    def on_term_ending(self, reason: LossReason) -> list[m.InviteAnswered]:
        self._term = None
        if self.call is None:
            return []
        if reason is LossReason.DEADLINE:
            return self._answer(_unconfirmed(self.call))
        return self._answer(None if reason in VOLUNTARY else LeadershipLost(reason))

    def _answer(self, error: Exception | None) -> list[m.InviteAnswered]:
        call, self.call = self.call, None
        return [m.InviteAnswered(call, error)] if call else []


def _unconfirmed(call: m.Invite) -> BackendError:
    return BackendError(
        f"the invitation to {quoted(call.to)} could not be withdrawn, as the backend confirmed no "
        "write: it may yet be accepted"
    )
