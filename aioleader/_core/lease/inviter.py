"""The leader's side of choosing its successor.

To hand over to a particular replica, the leader writes an *invitation* into the Lease and goes on
working. The invitee accepts by asking it to resign. If nobody accepts in time, the leader withdraws
the invitation and keeps its term.

These are the rules 'choice 3', 'choice 4' and 'choice 6' in docs/protocol.md.
"""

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
        """The user's call of `resign(to=)` that has no answer yet."""
        self.open_to_anyone = False
        """True once this replica's pod is terminating. As the leader it then invites anyone."""
        self.term: str | None = None
        """The id of our term, while we lead and are not stepping down."""
        self._view, self._writes, self._wait = view, writes, timing.invitation_wait
        self._patience = timing.renew_deadline
        # When the replica named in `resign(to=)` runs out of time to accept.
        self._call_ends_at = inf
        self._latest_end = inf  # The limit to which an outage can postpone `_call_ends_at`.
        # The invitation to succeed us in this term, as the Lease shows it.
        self._shown: Invitation | None = None
        self._shown_ends_at = inf

    def on_invite(self, call: m.Invite, now: float) -> list[m.InviteAnswered]:
        self.call, self._call_ends_at = call, now + self._wait
        self._latest_end = self._call_ends_at + self._patience
        return [] if self.term else self._answer(None)

    def on_store_failing(self, now: float) -> None:
        """Called on each event while requests to the backend are failing.

        The successor named in `resign(to=)` cannot accept during an outage, so its time limit
        starts again.
        """
        if self.call:
            self._call_ends_at = min(now + self._wait, self._latest_end)

    def update(self, now: float) -> list[m.InviteAnswered]:
        """Answer `resign(to=)` if the invitee's time is up, and note what the Lease shows.

        The call gets its `TimeoutError` only once the invitation is in neither the Lease nor our
        write in flight, because until then it could still be accepted. If a tool keeps adding the
        invitation again, the call gets a `BackendError` after a renew deadline.
        """
        call, pending, answers = self.call, self._writes.pending, []
        if call and now >= self._call_ends_at:
            # Rule (choice 4): withdrawal-covers-write-in-flight
            records = (self._view.record, pending and pending.record)
            invitations = (record.invitation for record in records if record)
            if not any(each and each.to == call.to for each in invitations):
                answers = self._answer(_not_accepted(call, self._wait))
            elif now >= self._call_ends_at + self._patience:
                answers = self._answer(_not_withdrawn(call))

        # If `aioleader resign --to` wrote the invitation, its time limit starts when we see it.
        shown = self._view.record.invitation if self._view.record else None
        if shown and shown.term != self.term:
            shown = None
        if shown != self._shown:
            self._shown, self._shown_ends_at = shown, now + self._wait
        if self.call:
            self._shown_ends_at = -inf  # Our own invitation is timed by `_call_ends_at` instead.
        return answers

    def wanted(self, now: float) -> Invitation | None:
        """The invitation to a successor that our next renewal should carry, if any.

        While we are stepping down, it is whichever invitation the Lease has already.
        """
        record, term = self._view.record or Record(), self.term
        if term is None:
            return record.invitation
        shown, transitions = self._shown, record.spec.transitions
        if self.call and now < self._call_ends_at:
            return Invitation(term, transitions, self.call.to)
        # Keep an invitation from `aioleader resign --to` only until its time is up. That command
        # withdraws it itself, but it may have been killed.
        if shown and shown.to is not None and now < self._shown_ends_at:
            return shown
        return Invitation(term, transitions) if self.open_to_anyone else None

    def needs_write(self, now: float) -> bool:
        """Whether to renew early in order to add or withdraw an invitation to a successor.

        We do not if our last write already had the invitation that we want. Otherwise a webhook
        that removes the annotation would make us renew in a tight loop.
        """
        record, current = self._view.record, self._writes.current
        if self.call and current and current.sent < self._call_ends_at <= now:
            return True  # The invitee's time is up, and `resign(to=)` waits for the withdrawal.
        if not (self.call or self.open_to_anyone or self._shown or (record and record.invitation)):
            return False
        known = (record and record.invitation, current and current.record.invitation)
        return self.wanted(now) not in known

    def wake_at(self, now: float) -> float:
        if self.call is None:
            return inf
        ends_at = self._call_ends_at
        return ends_at if now < ends_at else ends_at + self._patience

    def on_term_ending(self, reason: LossReason) -> list[m.InviteAnswered]:
        """Called when our term starts to end, or is lost.

        A waiting `resign(to=)` succeeds if we end the term ourselves, and fails if we lose it.
        """
        self.term = None
        if self.call is None:
            return []
        if reason is LossReason.DEADLINE:
            return self._answer(_not_withdrawn(self.call))
        return self._answer(None if reason in VOLUNTARY else LeadershipLost(reason))

    def _answer(self, error: Exception | None) -> list[m.InviteAnswered]:
        call, self.call = self.call, None
        return [m.InviteAnswered(call, error)] if call else []


def _not_accepted(call: m.Invite, wait: float) -> TimeoutError:
    return TimeoutError(
        f"{quoted(call.to)} did not accept within {wait:g} s, so this replica goes on leading: "
        "see that it is running, is eligible, and has that identity or pod name"
    )


def _not_withdrawn(call: m.Invite) -> BackendError:
    return BackendError(
        f"the invitation to {quoted(call.to)} could not be withdrawn, as the backend confirmed no "
        "write: it may yet be accepted"
    )
