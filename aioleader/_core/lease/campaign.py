"""One candidate's campaign for one Lease, as a pure state machine.

A *candidate* is a process that wants to hold the Lease. It reads the Lease, waits until no other
holder can still be working, and writes its own name into it. Each write is conditional on the
version that the candidate last saw, so of two candidates that write together only one succeeds.
That one begins a *term*: it runs the user's work, renews the Lease in each retry period, and stops
the work if no renewal is confirmed within the renew deadline. The others wait for the lease
duration, which is longer. The gap between those two times is what keeps two leaders apart.

`Campaign` makes all of those decisions and carries none of them out. It has no clock and no
network. Its caller passes `step` one event, such as a reply or a timer's tick, with the time, and
gets back a list of actions, such as "send this write" or "cancel the work". `wake_at` then says
when to send the next `Tick`. The runtime does this on asyncio, and the simulation on a virtual
network, so both run the same code. `messages.py` lists the events and actions.

A candidate is in one of four roles:

                 own write confirmed              StepDown
     FOLLOWER ------------------------> LEADER --------------> STEPPING_DOWN
        ^                                 |                      |       |
        |       deadline, deletion or     v                      |       |
        |       another writer's spec    LOST <------------------+       |
        |                                 |                              |
        +------------ WorkEnded ----------+------------------------------+

Only a FOLLOWER acquires or releases, and only `WorkEnded` leads back to FOLLOWER. So there can be
no release and no new term while work runs.

Each step has three parts. It first ends the term if the deadline has passed. It then records what
the event says. Last, `_act` works out from the state alone which request is due, and when to wake.
A candidate has at most one write in flight, and repeats it unchanged until it is seen in the Lease
or can no longer land. That is how a lost reply costs nothing.

This file keeps the role. The rest of the state belongs to the parts below. Labels such as
"holder 2", here and in comments, are the numbered rules of docs/protocol.md.

    View           what the Lease shows, and when it is free           follower 2 to 4, proof 4
    Renewals       for how long the holder's address can be trusted    follower 6
    OwnWrites      our write in flight, and our write that is current  holder 1 and 2
    Takeover       when to try to acquire                              follower 5, holder 7
    Succession     the delay of a rank; asking the holder to resign    choices 1 to 3, 5 and 6
    Inviter        whom the leader invites to succeed it               choices 3, 4 and 6
    RetrySchedule  when to send a request again                        holder 4
    WatchHealth    when to read, and when to replace the watch         follower 1
    Saves          what the holder has saved, and has yet to save      saves 1 to 6
    Restorer       saved data that the Lease has lost                  save 7
    Departure      when a stopped candidate gives up its release       holder 6
"""

from enum import Enum, auto
from math import inf
from typing import Any

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import VOLUNTARY, BackendError, LeadershipLost, LossReason
from aioleader._core.lease.departure import Departure
from aioleader._core.lease.interference import removed_saves
from aioleader._core.lease.inviter import Inviter
from aioleader._core.lease.restorer import Restorer
from aioleader._core.lease.retries import RetrySchedule
from aioleader._core.lease.saves import Saves
from aioleader._core.lease.succession import Succession
from aioleader._core.lease.takeover import Takeover
from aioleader._core.lease.view import View
from aioleader._core.lease.watch_health import WatchHealth
from aioleader._core.lease.writes import OwnWrite, OwnWrites, Writer
from aioleader._core.preference import NO_PREFERENCE, Preference
from aioleader._core.record import ProcessId, Record
from aioleader._core.saved import Saved, Section
from aioleader._core.store import Purpose
from aioleader._core.timing import RELEASE_BOUND, Instant, Timing

MOST_FOLLOWED = 3
"""How many holders' processes fast failover watches at once. Each needs a watch on a pod, and
someone who keeps editing the Lease could name any number of them."""


class Role(Enum):
    FOLLOWER = auto()
    """No work runs."""
    LEADER = auto()
    STEPPING_DOWN = auto()
    """The work was asked to stop, and the Lease is renewed while it cleans up."""
    LOST = auto()
    """The term is lost, and its work has not ended yet."""


@attrs.define
class OwnTerm:
    """This candidate's current term, or its last one if it is a FOLLOWER."""

    role: Role = Role.FOLLOWER
    began: float = -inf
    deadline: float = inf
    """When the term is lost unless a renewal is confirmed first. `inf` if there is no term."""
    renew_at: float = inf
    reply_due: float = -inf
    """The watch can confirm a write before its reply arrives. The next renewal waits for that
    reply until this time, so that it can use the same connection."""
    renew_until: float = inf
    """The end of the shutdown grace. Renewals stop then, or work that never ends would keep the
    Lease for ever."""
    ended_by: LossReason | None = None
    """The first reason for which the term ended. It decides how soon we try to acquire again."""


class Campaign:
    def __init__(
        self,
        identity: str,
        address: str | None,
        timing: Timing,
        seed: int,
        route: m.Route | None = None,
        preference: Preference = NO_PREFERENCE,
        remembered: Record | None = None,
        note: m.Note | None = None,
        *,
        deletable: bool = False,
        guards_lost_work: bool = True,
    ) -> None:
        """`seed` is a random number. It makes term ids unique, and spreads out candidates' retries.

        `remembered` is what `copy_to_remember` returned at the end of this process's last campaign
        for the Lease. `note` is extra data that each term's writes carry, until `SetNote` replaces
        it for that term. `deletable` says that holders delete this Lease after use, as those of a
        keyed lock do. With `guards_lost_work`, a blank Lease is made to look held while the work of
        a lost term still runs (rule 'save 7' in docs/protocol.md). A caller that has another way to
        make newcomers wait turns that off.
        """
        self._remembered = remembered or Record()
        jitter = seed % 1000 / 1000
        self.view = View(timing.lease_duration, deletable=deletable)
        self.wake_at = -inf
        self.finished = False
        """True once the candidate was stopped and has released the Lease, or given up trying to.
        The caller must then send no more events."""
        self._timing, self._route, self._guards_lost_work = timing, route, guards_lost_work
        self._term = OwnTerm()
        self._writes = OwnWrites(Writer(identity, address, timing, f"{seed:016x}", note))
        self.takeover = Takeover(self.view, timing, jitter)
        self._writes.writer.rank = preference.rank
        self._succession = Succession(self.view, self.takeover, timing, identity, preference)
        self._inviter = Inviter(self.view, self._writes, timing)
        self._retries = RetrySchedule(timing, jitter)
        self._watch = WatchHealth(self.view, timing.retry_period)
        self._saves = Saves(timing.retry_period, self._remembered.saved)
        self._restorer = Restorer(self.view, timing.retry_period)
        self._renews_without_saves = False
        """True if the last write met a conflict when a renewal was already due. The next renewal
        then carries no new saves: if writes with saves hang, it would hang too, and we would miss
        the deadline."""
        self._stopped = self._draining = False
        self._stopped_in_lost_term = False  # We were stopped, and our term missed its deadline.
        self._departure: Departure | None = None
        # The time of the step in progress, and the actions that it has produced so far.
        self._now = Instant(-inf, 0.0)
        self._actions: list[m.Action] = []

    # What the runtime reads.

    @property
    def role(self) -> Role:
        return self._term.role

    @property
    def holding(self) -> bool:
        """Whether this candidate has a term that is not lost."""
        return self._term.role in (Role.LEADER, Role.STEPPING_DOWN)

    @property
    def holds_nothing(self) -> bool:
        """Whether no work runs, there is nothing to release, and no write of ours is awaited."""
        idle = self.role is Role.FOLLOWER and not self._awaited_write
        return idle and not self._writes.may_release(self.view.record)

    @property
    def has_saves_to_restore(self) -> bool:
        return bool(self._restorer.missing)

    @property
    def error(self) -> BackendError | None:
        """The error of the latest failed request, until a request succeeds."""
        return self._retries.failures.error

    @property
    def round_trip(self) -> float:
        return self._writes.round_trip

    @property
    def round_trip_had_failure(self) -> bool:
        return self._writes.round_trip_had_failure

    @property
    def shows_own_term(self) -> bool:
        """Whether the Lease's term annotation was written by this campaign."""
        record = self.view.record
        return bool(record and self._writes.writer.wrote(record.term_annotation))

    @property
    def trusted_record(self) -> Record | None:
        """The Lease as last seen, or `None` if it would name the wrong leader in a report.

        It names the wrong leader if it still shows our write after our term has ended. It may also
        do so if we are a follower whose requests fail, because what we last saw can then be out of
        date.
        """
        doubtful = not self.holding and (self._writes.current or self.error)
        return None if doubtful else self.view.record

    def address_trusted_until(self, now: Instant, *, strict: bool = False) -> float:
        """Until when HTTP requests may be forwarded to the holder's address.

        With `strict`, a follower trusts no address until it has seen the holder write again.
        """
        if self.holding:
            return inf
        if (record := self.view.record) is None:
            return -inf
        period, polling = self._timing.retry_period, self._watch.polling
        return self.view.renewals.trusted_until(record, now, period, polling, strict=strict)

    @property
    def renewal_due_by(self) -> float:
        """By when we will have seen the holder write again, if it is alive and has an address."""
        return self.view.renewals.next_due_by(self._timing.retry_period, self._watch.polling)

    @property
    def acquire_at(self) -> float:
        """When this candidate will try to acquire, if nothing changes."""
        preferred_at = self._succession.acquire_at(shows_own_write=bool(self._writes.current))
        return max(self.available_at, preferred_at)

    @property
    def available_at(self) -> float:
        """When this candidate would try to acquire if it were eligible and had rank 0."""
        return self.takeover.due_at(
            # Safety rule (holder 1): own-name-frees-no-lease
            shows_own_write=bool(self._writes.current)
        )

    def vacant_for(self, now: float) -> float:
        """For how long the Lease has been free. It is negative while the Lease is held."""
        return now - self._succession.vacant_at

    @property
    def is_inviting(self) -> bool:
        return self._inviter.call is not None

    def saved(self, section: Section) -> Saved:
        return self._saves.own[section]

    def copy_to_remember(self) -> Record:
        """Our copy of the saved data, for this process's next campaign for the Lease."""
        version = self.view.version or self._remembered.version
        return Record(version=version, saved=dict(self._saves.own))

    def processes_to_follow(self, now: float) -> list[ProcessId]:
        """The processes whose death, reported as `Died`, would let this candidate lead sooner."""
        awaited = [] if self.holding or self._stopped else self.view.awaited_processes(now)
        return [each for each in awaited if each != self._writes.writer.process][:MOST_FOLLOWED]

    def silent_views(self, now: float) -> list[View]:
        """`[self.view]` if the Lease has not changed for half a lease duration, or else `[]`."""
        return [self.view] if now >= self.view.silent_at else []

    # Events.

    def step(self, event: m.Event, now: Instant) -> list[m.Action]:
        self._now, self._actions = now, []
        # Check the deadline before looking at the event. Otherwise a confirmation that arrives
        # after the deadline would extend a term that the work already regards as lost.
        # Safety rule (holder 2): late-confirmation-revives-no-term
        # Safety rule (holder 3): deadline-ends-term
        if now.time >= self._term.deadline:
            self._lose_term(LossReason.DEADLINE)
        if self.error:
            self._inviter.on_store_failing(now.time)
        match event:
            case m.Answered(request, result):
                if isinstance(result, BackendError):
                    self._on_failure(request, result)
                else:
                    self._on_reply(request, result if isinstance(result, Record) else None)
            case m.Watched():
                self._on_watched(event)
            case m.Queued() | m.Leaving():
                if isinstance(event, m.Queued):
                    self._retries.on_queued(event.request, event.waits, now.time)
                elif isinstance(event.request, m.Write):
                    self._writes.on_leaving(event.request.record, now.time)
                if now.time < self.wake_at and not self._stopped:
                    # An overloaded process gets three `Queued` or `Leaving` events for each
                    # request. They can only move the time of the next retry, so skip `_act` to save
                    # CPU.
                    self.wake_at = min(self.wake_at, self._request_at())
                    return self._actions
            case m.WatchOpened():
                self._watch.may_have_missed = True
            case m.Watching(live):
                self._watch.reset(live=live)
            case m.StepDown(reason):
                self._on_step_down(reason)
            case m.BackOff(seconds):
                self.takeover.back_off(until=now.time + seconds)
            case m.Save():
                self._on_save(event)
            case m.Invite():
                self._actions += self._inviter.on_invite(event, now.time)
            case m.Checked(eligible):
                self._succession.on_checked(eligible, now.time)
                if self._succession.must_step_down:
                    self._on_step_down(LossReason.INELIGIBLE)
            case m.Terminating():
                self._succession.terminating = self._inviter.open_to_anyone = True
            case m.Draining(has_successor):
                self._draining = self._succession.terminating = self._inviter.open_to_anyone = True
                if has_successor:
                    self._succession.has_withdrawn = True
                    self._on_step_down(LossReason.RESIGNED)
            case m.SetNote(note):
                self._writes.writer.note = note
            case m.OwnProcess(process):
                self._writes.writer.process = process
            case m.Died(process):
                if process in self.view.awaited_processes(now.time):
                    self._succession.freed_at = now.time
                self.view.on_death(process)
            case m.WorkEnded():
                self._become_follower()
        self._act()
        return self._actions

    def _on_save(self, save: m.Save) -> None:
        # Checkpoints are accepted until the shutdown grace ends (rule 'save 4' in
        # docs/protocol.md). A schedule may save even later, because it has to record that its run
        # was cancelled.
        in_time = self._now.time < self._term.renew_until or save.section is Section.SCHEDULES
        if self.holding and in_time:
            self._actions += self._saves.add(save)
        else:
            lost = LeadershipLost(self._term.ended_by or LossReason.DEADLINE)
            self._actions.append(m.SaveAnswered(save, lost))

    def _on_failure(self, request: m.Request, error: BackendError) -> None:
        pending = self._writes.pending
        is_pending = isinstance(request, m.Write) and pending and request.record is pending.record
        if is_pending and self._take_out_saves(error):
            self._retries.start_new_request(self._now.time)
            return
        if isinstance(request, m.Write) and request.purpose is Purpose.RENEW:
            self._actions.append(m.RenewalFailed(error))
        if request.id == self._retries.request_id:
            self._writes.pending_has_failed = True
            self._retries.on_failure(request, error, self._now.time, self._term.deadline)

    def _take_out_saves(self, error: BackendError) -> bool:
        """The write in flight failed or hangs, so send it again without its saves.

        The saves may be the cause, as when a webhook rejects their content, and they must not cost
        us the term. Returns whether any of the saves has now failed for good.
        """
        pending = self._writes.pending
        if not (pending and self._saves.carries_saves(pending.record)):
            return False
        # Safety rule (save 5): failed-save-costs-no-term
        self._writes.take_out_saves(self._saves.own)
        now, timing = self._now.time, self._timing
        # Each retry of a save also renews the Lease. After the shutdown grace the Lease is meant to
        # expire (rule 'holder 5' in docs/protocol.md), so a save is then retried only briefly.
        patience = timing.renew_deadline if now < self._term.renew_until else timing.retry_period
        given_up = self._saves.on_write_failed(error, now, patience)
        self._actions += given_up
        return bool(given_up)

    def _on_reply(self, request: m.Request, record: Record | None) -> None:
        """The store answered. `record` is `None` if a read found no Lease or a write conflicted."""
        now, pending = self._now.time, self._writes.pending
        is_current = request.id == self._retries.request_id
        if is_current:
            self._retries.on_success(now)
        # If the server stripped the saves from our write, it would do so again, so fail them now.
        if error := removed_saves(request, record):
            self._actions += self._saves.on_write_failed(error, now, patience=0)
        self._term.reply_due = -inf
        self._see_reply(request, record)
        if not is_current:
            return
        if pending is None or pending is not self._writes.pending:
            self._retries.reset_back_off()
        elif isinstance(request, m.Write):
            # The conflict may be with an earlier attempt at this very write, whose reply was lost.
            # So read the Lease to find out, and do not end the term yet.
            # Rule (holder 1): conflict-ends-no-term
            self._writes.needs_read = True
        else:
            # The read shows the version that our write is conditional on, so send the write again.
            if record is None and self._writes.needs_read:
                # Our create got a conflict, but the read found no Lease. So one existed and was
                # deleted in between, and its holder may still be working.
                # Safety rule (follower 3): unseen-deletion-starts-wait
                self.view.on_missed_reset(now)
            self._writes.needs_read = False
            self._retries.back_off(now, self._term.deadline)

    def _see_reply(self, request: m.Request, record: Record | None) -> None:
        """Take in the Lease that a reply shows, unless we have already seen a later version."""
        now, version = self._now.time, record.version if record else 0
        asked_after = request.observations if isinstance(request, m.Read) else None
        is_newer = self.view.is_newer(version, asked_after)
        self._watch.last_reply, self._watch.may_have_missed = now, False
        if isinstance(request, m.Read) and (is_newer or record):
            self._watch.last_read = now
        # Safety rule (holder 1): superseded-write-starts-no-term
        if is_newer:
            if self.view.observations and record != self.view.record:
                self._watch.expect_event(now)
            self._see(record, version)

    def _on_watched(self, event: m.Watched) -> None:
        self._watch.reset()
        if not self.view.observations and event.version < self._remembered.version:
            # A watch starts from the server's cache, which can be behind what this process saw in
            # its last campaign. That old version would look as if the Lease had lost saved data.
            return
        if self.view.is_newer(event.version):
            current = self._writes.current
            self._see(event.record, event.version, event.deleted)
            if self._writes.current is not current:
                # The watch confirmed our write before its reply came. A renewal sent now would
                # find the connection busy and have to open another, so wait briefly for the reply.
                self._term.reply_due = self._now.time + self._timing.hedge_delay / 10
        if event.deleted and self.view.deletable:
            # Use a deletion event even if it is late, since nothing else shows whether the Lease
            # was released before it was deleted.
            self.view.on_deletion_event(event.deleted, self._now.time)

    def _on_step_down(self, reason: LossReason) -> None:
        if reason is LossReason.STOPPED:
            self._stopped = True
        if reason not in VOLUNTARY:
            self._lose_term(reason)
        elif self.role is Role.LEADER:
            # Safety rule (holder 5): no-release-during-cleanup
            self._term.role, self._term.ended_by = Role.STEPPING_DOWN, reason
            self._term.renew_until = self._now.time + self._timing.shutdown_grace
            is_shutdown = self._draining and reason is LossReason.RESIGNED
            self._actions.append(m.End(LossReason.STOPPED if is_shutdown else reason, lost=False))
            self._actions += self._inviter.on_term_ending(reason)

    def _see(self, record: Record | None, version: int, deleted: Record | None = None) -> None:
        """Take in a newer state of the Lease, from a reply or from the watch."""
        now, writes, pending = self._now.time, self._writes, self._writes.pending
        observation = self.view.see(record, version, now, deleted)
        self._succession.see(observation, now)
        restorer = self._restorer
        if pending and record:
            self._actions += restorer.restored_by(pending.record, record)
        was_holder = writes.current is not None and now < writes.current.expiry
        restorer.see(observation, self._saves.own, now, was_holder=was_holder)
        confirmed = writes.see(observation, now)
        ours = writes.may_release(record)
        self._actions += self._saves.see(record, ours=ours, restoring=restorer.missing)
        if writes.pending is not pending:
            self._retries.start_new_request(now)
            self._renews_without_saves = not confirmed and now >= self._term.renew_at
            confirmed_by = record if confirmed else None
            self._actions += self._saves.on_write_finished(confirmed_by, now, self.round_trip)
        if confirmed:
            self._on_confirmed(confirmed, record or confirmed.record)
        if not writes.current:
            # The Lease shows no write of ours, so if we had a term, it is lost.
            self._lose_term(LossReason.DELETED if observation.replaced else LossReason.OVERWRITTEN)
            if record and record.is_held:
                self.takeover.on_other_holder(observation, now)
        elif record and record.resign == writes.current.record.term:
            self._on_step_down(LossReason.RESIGNED)

    def _on_confirmed(self, write: OwnWrite, shown_by: Record) -> None:
        """The Lease shows our `write`. Extend the term or begin one, if it is not too late."""
        now = self._now.time
        self._retries.reset_back_off()
        if write.purpose is not Purpose.ACQUIRE:
            if self.holding:
                # Safety rule (holder 2): deadline-counts-from-send
                self._term.deadline = write.deadline
                self._term.renew_at = write.sent + self._timing.retry_period
                times = (write.deadline, write.expiry, self.round_trip)
                self._actions.append(m.Extend(*times, write.note, shown_by.version))
            return
        if self._stopped or not self._succession.eligible:
            # We stopped, or became ineligible, while this write was in flight. `_act` will release
            # the Lease without our having started a term.
            return
        # A write that creates the Lease names no version. So it can land after another holder's
        # Lease was deleted, while that holder may still be working. We then release the Lease
        # without starting a term.
        # Safety rule (follower 3): creation-after-reset-starts-no-term
        if now < self.view.reset_ends_at:
            return
        # Safety rule (holder 1): late-acquisition-starts-no-term
        if now < self._latest_start(write):
            self._become_leader(write, shown_by)
        else:
            self.takeover.on_late_start(now)

    def _latest_start(self, acquisition: OwnWrite) -> float:
        """The last moment to begin a term that leaves its first renewal time to be confirmed."""
        return acquisition.deadline - self._timing.hedge_delay

    # Changes of role.

    def _become_leader(self, write: OwnWrite, record: Record) -> None:
        renew_at = write.sent + self._timing.retry_period
        self._term = OwnTerm(Role.LEADER, write.sent, write.deadline, renew_at)
        self.takeover.on_term_begun()
        self._inviter.term = record.term
        # The fencing token is the version at which we first saw our acquiring write. The store's
        # versions only rise, even when the Lease is deleted, so each term gets a higher token.
        # Safety rule (follower 5): token-is-version
        token, by_proof = record.version, self.takeover.by_proof
        self._actions.append(m.Begin(token, write.deadline, write.expiry, record, by_proof))

    def _lose_term(self, reason: LossReason) -> None:
        if self.holding:
            term = self._term
            term.role, term.deadline, term.ended_by = Role.LOST, inf, term.ended_by or reason
            self._saves.drop_all()
            self._actions.append(m.End(reason, lost=True))
            self._actions += self._inviter.on_term_ending(reason)

    def _become_follower(self) -> None:
        term, now = self._term, self._now.time
        term.role, term.deadline = Role.FOLLOWER, inf
        self._stopped_in_lost_term = self._stopped and term.ended_by is LossReason.DEADLINE
        # Safety rule (save 2): no-save-outlives-work
        self._saves.drop_all()
        self.takeover.on_term_ended(term.ended_by, lasted=now - term.began, now=now)

    # Deciding what to do next, at the end of every step.

    def _act(self) -> None:
        """Send whatever is due, and set `wake_at` to the next time at which something will be."""
        now, failures = self._now.time, self._retries.failures
        self._actions += self._inviter.update(now)
        if self.role is Role.FOLLOWER:
            # An invited successor with no watch polls faster while it waits for the holder to
            # release. At the usual pace, others would see the release first.
            is_next, timing = self._succession.awaits_handover(now), self._timing
            self._watch.poll_period = timing.rank_step if is_next else timing.retry_period
            self._drop_outdated_write()
            if self._stopped and self._has_departed():
                self.finished, self.wake_at = True, inf
                return
        if not self._writes.pending and (write := self._next_write()):
            self._writes.send(write)
            self._retries.start_new_request(now)
        if now >= self._request_at():
            self._send()
        if now >= self._watch.rewatch_at:
            self._watch.reset()
            self._actions.append(m.Rewatch(silent_for=self._timing.retry_period))
        if now >= failures.report_at and failures.error:
            failures.reported = True
            self._actions.append(m.Refused(failures.error))
        address_until = self.address_trusted_until(self._now)
        self.wake_at = min(
            # Wake when the holder's address stops being trusted, so that observers hear of it.
            address_until if now < address_until else inf,
            self._term.deadline,
            self._departure.give_up_at(now) if self._departure else inf,
            self._watch.rewatch_at,
            failures.report_at,
            self._request_at(),
            inf if self._awaited_write else min(self._write_at(), self._ask_at()),
            inf if self._writes.pending else self._restore_at(),
            self._inviter.wake_at(now),
        )

    def _drop_outdated_write(self) -> None:
        """Stop repeating a follower's write that is no longer wanted.

        Only two kinds of write can be dropped, since neither makes us the holder if it lands late.
        A request that the holder resign is dropped once we could not succeed it. A write that
        restores saved data is dropped when another write is due, so that its failures cannot delay
        a takeover.
        """
        pending, now = self._writes.pending, self._now.time
        match pending and pending.purpose:
            case Purpose.ASK:
                is_outdated = self._stopped or not self._succession.could_follow(now)
            case Purpose.RESTORE:
                is_outdated = now >= min(self._write_at(), self._ask_at())
            case _:
                return
        if is_outdated:
            self._writes.pending = None
            self._retries.start_new_request(now)

    @property
    def _awaited_write(self) -> OwnWrite | None:
        """The write in flight, unless it only restores saved data: that delays no other write."""
        pending = self._writes.pending
        return None if pending and pending.purpose is Purpose.RESTORE else pending

    def _has_departed(self) -> bool:
        """Whether a stopped candidate may finish.

        It may once it has released the Lease and restored any lost data. It gives up on both when
        the time limit for a release (`Departure`) has passed, or when the store has kept refusing
        its requests.
        """
        now, retries = self._now.time, self._retries
        if self._departure is None:
            missed = self._stopped_in_lost_term
            self._departure = Departure.start(
                retries.queue, self._timing, now, self.round_trip, missed_deadline=missed
            )
            retries.hurry(now, hedge_delay=RELEASE_BOUND / 4 + self.round_trip)
        hopeless = now >= retries.failures.lasting_refusal_at
        is_done = (
            self.holds_nothing
            # Safety rule (save 7): restore-before-leaving
            and not self.has_saves_to_restore
        )
        return is_done or hopeless or now >= self._departure.give_up_at(now)

    def _write_at(self) -> float:
        """When the holder next renews or saves, or when a follower tries to acquire."""
        term = self._term
        if self.holding:
            is_urgent = self._writes.note_changed or self._inviter.needs_write(self._now.time)
            renew_at = -inf if is_urgent else max(term.renew_at, term.reply_due)
            in_grace = max(renew_at, self._now.time) < term.renew_until
            return min(renew_at if in_grace else inf, self._saves.due_at)
        # Safety rule (holder 7): no-new-term-while-work-runs
        return inf if self.role is Role.LOST or self._stopped else self.acquire_at

    def _ask_at(self) -> float:
        """When a follower asks the holder to resign in its favour.

        Lost saved data is written back first, as that could not be done while the request is in
        flight.
        """
        is_busy = self._stopped or self._writes.current or self.has_saves_to_restore
        is_idle = self.role is Role.FOLLOWER and not is_busy
        return self._succession.ask_at(self._now.time) if is_idle else inf

    def _restore_at(self) -> float:
        """When to write back saved data that the Lease has lost.

        A holder never needs a separate write for that, since each of its renewals carries the data.
        """
        work_runs = self.role is Role.LOST and self._guards_lost_work
        # Safety rule (save 7): lost-data-is-restored
        return inf if self.holding else self._restorer.due_at(self._now.time, work_runs=work_runs)

    def _next_write(self) -> OwnWrite | None:
        """Build the write that is due now, if any. The most important kind is tried first."""
        writer, current = self._writes.writer, self._writes.current
        record, due = self.view.record, self._now.time >= self._write_at()
        if self.holding and record and current:
            if not due:
                return None
            saved = dict(self._saves.own)
            if not self._renews_without_saves:
                saved = self._saves.send(self._now.time, record.version)
            invitation = self._inviter.wanted(self._now.time)
            record = attrs.evolve(record, saved=saved, invitation=invitation)
            return writer.renew(record, current, self._now)
        if due:
            self.takeover.by_proof = self.view.holder_has_died(self._now.time)
            # Safety rule (save 7): acquisition-carries-own-saves
            return self._with_own_saves(writer.acquire(record, current, self._now))
        # Safety rule (holder 5): no-release-while-lost-work-runs
        if self.role is Role.FOLLOWER and record and self._writes.may_release(record):
            # Safety rule (save 3): release-carries-own-saves
            return self._with_own_saves(writer.release(record, self._now))
        if record and self._now.time >= self._ask_at():
            request = self._succession.request(record, self._now.time)
            # Safety rule (choice 3): acceptance-starts-no-term
            return OwnWrite(Purpose.ASK, request, self._now.time)
        if self._now.time >= self._restore_at():
            return OwnWrite(Purpose.RESTORE, self._restorer.write(self._now.time), self._now.time)
        return None

    def _with_own_saves(self, write: OwnWrite) -> OwnWrite:
        """Make `write` carry our copy of the saved data.

        Our copy is what the Lease shows, unless the Lease has lost data that we still have.
        """
        return attrs.evolve(write, record=attrs.evolve(write.record, saved=dict(self._saves.own)))

    def _request_at(self) -> float:
        """When to send the next request: the write in flight again, or else a read."""
        # With no write in flight, we keep reading after a failure to learn when the store is back.
        if self._writes.pending or self.error:
            return self._retries.due_at
        return inf if self.holding else max(self._retries.due_at, self._watch.read_at)

    def _send(self) -> None:
        """Send the pending write. Read instead if there is none, or if it has met a conflict."""
        now = self._now.time
        if joins_unanswered := self._retries.send(now, self._term.deadline):
            # Safety rule (save 5): unanswered-save-costs-no-term
            self._take_out_saves(
                BackendError("the backend gave no answer to writes with this save")
            )
        pending = self._writes.pending
        purpose, useful_until = self._need(pending)
        common: dict[str, Any] = {
            "id": self._retries.request_id,
            "fresh": joins_unanswered,
            "purpose": purpose,
            "useful_for": useful_until - now,
            "route": self._route,
        }
        if pending and not self._writes.needs_read:
            self._writes.copies += 1
            self._actions.append(m.Write(record=pending.record, **common))
        else:
            self._actions.append(m.Read(observations=self.view.observations, **common))

    def _need(self, pending: OwnWrite | None) -> tuple[Purpose, float]:
        """The purpose of the next request, and the time after which its answer is useless.

        A store that cannot send all requests at once uses these to decide which goes first.
        """
        if pending is None:
            return Purpose.READ, inf
        if not pending.makes_us_holder:
            return pending.purpose, inf
        if self._departure:
            # The release cannot be sent until this write has finished, so it is just as urgent.
            return Purpose.RELEASE, inf
        if pending.purpose is Purpose.ACQUIRE:
            return Purpose.ACQUIRE, self._latest_start(pending)
        # Once the term is over its renewal is useless, so we then return a time in the past.
        return Purpose.RENEW, self._term.deadline if self.holding else pending.sent
