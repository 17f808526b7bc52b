"""One candidate's campaign for one Lease, as a pure state machine.

`step` takes an event and an instant and returns what to do; `wake_at` says when it wants a
`Tick`. This file has the roles, and passes each event on to the parts that own the rest of the
state. Comments name the rules of docs/protocol.md.

    View           what the Lease shows, and how long to wait for it   follower 2 to 4, proof 4
    Renewals       for how long the holder's address can be trusted    follower 6
    OwnWrites      which write of ours is on its way, and which stands holder 1 and 2
    OwnTerm        the role, and the times of the term                 holder 3 and 5
    Takeover       when to try for the Lease                           follower 5, holder 7
    Succession     its turn at a vacancy; when to ask for the Lease    choices 1 to 3, 5 and 6
    Inviter        whom the leader invites to follow it                choices 3, 4 and 6
    RetrySchedule  when to send a request again                        holder 4
    WatchHealth    when to read, and when to replace the watch         follower 1
    Saves          what the holder has saved, and has yet to           saves 1 to 6
    Restorer       what the Lease has lost, and when to write it back  save 7
    Departure      when to give up a release                           holder 6

                 own write confirmed              StepDown
     FOLLOWER ------------------------> LEADER --------------> STEPPING_DOWN
        ^                                 |                      |       |
        |       deadline, deletion or     v                      |       |
        |       another writer's spec   LOST <-----------------+       |
        |                                 |                              |
        +------------ WorkEnded ----------+------------------------------+

Only a FOLLOWER acquires or releases, and only `WorkEnded` leads back to FOLLOWER. So no release
and no new term can come while work runs (holder 5 and 7).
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
from aioleader._core.lease.requests import RetrySchedule, WatchHealth
from aioleader._core.lease.restorer import Restorer
from aioleader._core.lease.saves import Saves
from aioleader._core.lease.succession import Succession
from aioleader._core.lease.takeover import Takeover
from aioleader._core.lease.view import View
from aioleader._core.lease.writes import OwnWrite, OwnWrites, Writer
from aioleader._core.preference import NO_PREFERENCE, Preference
from aioleader._core.record import ProcessId, Record
from aioleader._core.saved import Saved, Section
from aioleader._core.store import Purpose
from aioleader._core.timing import RELEASE_BOUND, Instant, Timing

MOST_FOLLOWED = 3
"""Each costs a watch, and an annotation that keeps changing could name any number."""


class Role(Enum):
    FOLLOWER = auto()
    """No work runs."""
    LEADER = auto()
    STEPPING_DOWN = auto()
    """The work was told to stop, and the Lease is renewed while it cleans up."""
    LOST = auto()
    """The term is lost, and its work has not ended yet."""


@attrs.define
class OwnTerm:
    """This candidate's present term. As a FOLLOWER, what is left of its last one."""

    role: Role = Role.FOLLOWER
    began: float = -inf
    deadline: float = inf
    """When the term is lost, unless a renewal is confirmed first. `inf` with none to lose."""
    renew_at: float = inf
    reply_due: float = -inf
    """Until when the next renewal waits for the reply to a write that the watch has confirmed."""
    renew_until: float = inf
    """The end of the shutdown grace. Without it, stuck work would keep the Lease for ever."""
    ended_by: LossReason | None = None
    """The first reason. It decides how long to stand back."""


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
    ) -> None:
        """`seed` is random. It makes term ids unique, and spreads out candidates' retries.
        `remembered` is what `copy_to_remember` gave after this process's last campaign."""
        self._remembered = remembered or Record()
        jitter = seed % 1000 / 1000
        self.view = View(timing.lease_duration)
        self.wake_at = -inf
        self.finished = False
        """Whether it was stopped, and has released or given that up. Send it no more events."""
        self._timing, self._route = timing, route
        self._term = OwnTerm()
        self._writes = OwnWrites(Writer(identity, address, timing, f"{seed:016x}", note))
        self._takeover = Takeover(self.view, timing, jitter)
        self._writes.writer.rank = preference.rank
        self._succession = Succession(self.view, self._takeover, timing, identity, preference)
        self._inviter = Inviter(self.view, self._writes, timing)
        self._retries = RetrySchedule(timing, jitter)
        self._watch = WatchHealth(self.view, timing.retry_period)
        self._saves = Saves(timing.retry_period, self._remembered.saved)
        self._restorer = Restorer(self.view, timing.retry_period)
        self._renews_without_saves = False
        """Save 5: the last write met a conflict, and a renewal is due. Saves that hang would hold
        up each write that follows a conflict anew, and so could use up the term."""
        self._stopped = False
        self._stopped_in_lost_term = False  # By a missed deadline, of which its caller has to hear.
        self._departure: Departure | None = None
        # These two last for one step.
        self._now = Instant(-inf, 0.0)
        self._actions: list[m.Action] = []

    # What the runtime reads.

    @property
    def role(self) -> Role:
        return self._term.role

    @property
    def holding(self) -> bool:
        """Whether it has a term that is not lost."""
        return self._term.role in (Role.LEADER, Role.STEPPING_DOWN)

    @property
    def holds_nothing(self) -> bool:
        """Whether no work runs, and no claim of ours stands or can still land."""
        idle = self.role is Role.FOLLOWER and not self._awaited_write
        return idle and not self._writes.may_release(self.view.record)

    @property
    def has_saves_to_restore(self) -> bool:
        return bool(self._restorer.missing)

    @property
    def error(self) -> BackendError | None:
        """The latest failure, for as long as the store fails."""
        return self._retries.failures.error

    @property
    def round_trip(self) -> float:
        return self._writes.round_trip

    @property
    def shows_own_term(self) -> bool:
        return bool(
            self.view.record and self._writes.writer.wrote(self.view.record.term_annotation)
        )

    @property
    def trusted_record(self) -> Record | None:
        """The record, as long as it says who leads. Our own claim does not once its term is over,
        and a follower's view may be out of date while its requests fail."""
        doubtful = not self.holding and (self._writes.standing or self.error)
        return None if doubtful else self.view.record

    def address_trusted_until(self, now: Instant, *, strict: bool = False) -> float:
        """Follower 6: until when the holder's address may be used. `Renewals` explains `strict`."""
        if self.holding:
            return inf
        if (record := self.view.record) is None:
            return -inf
        period, polling = self._timing.retry_period, self._watch.polling
        return self.view.renewals.trusted_until(record, now, period, polling, strict=strict)

    @property
    def renewal_due_by(self) -> float:
        """By when a living holder that has an address will have been seen to write again."""
        return self.view.renewals.next_due_by(self._timing.retry_period, self._watch.polling)

    @property
    def acquire_at(self) -> float:
        turn_at = self._succession.turn_at(own_claim_stands=bool(self._writes.standing))
        return max(self.available_at, turn_at)

    @property
    def available_at(self) -> float:
        """When it would acquire, were it eligible and of the first rank."""
        return self._takeover.due_at(
            # Safety rule (holder 1): own-name-frees-no-lease
            own_claim_stands=bool(self._writes.standing)
        )

    def vacant_for(self, now: float) -> float:
        return now - self._succession.vacant_at

    @property
    def is_inviting(self) -> bool:
        return self._inviter.call is not None

    @property
    def stand_back_until(self) -> float:
        return self._takeover.stand_back_until

    def saved(self, section: Section) -> Saved:
        return self._saves.own[section]

    def copy_to_remember(self) -> Record:
        version = self.view.version or self._remembered.version
        return Record(version=version, saved=dict(self._saves.own))

    def processes_to_follow(self, now: float) -> list[ProcessId]:
        """Those whose death, reported as `Died`, would let this candidate lead sooner."""
        awaited = [] if self.holding or self._stopped else self.view.awaited_processes(now)
        return [each for each in awaited if each != self._writes.writer.process][:MOST_FOLLOWED]

    def silent_views(self, now: float) -> list[View]:
        """The view of the Lease, once that has not changed for half a duration."""
        return [self.view] if now >= self.view.silent_at else []

    # Events.

    def step(self, event: m.Event, now: Instant) -> list[m.Action]:
        self._now, self._actions = now, []
        # Holder 2: this comes before the event, so that a late confirmation revives nothing.
        # Safety rule (holder 2): late-confirmation-revives-no-term
        # Safety rule (holder 3): deadline-ends-term
        if now.time >= self._term.deadline:
            self._become_ousted(LossReason.DEADLINE)
        if self.error:
            self._inviter.on_store_failing(now.time)
        match event:
            case m.Answered(request, result):
                if isinstance(result, BackendError):
                    self._on_failure(request, result)
                else:
                    self._on_reply(request, result if isinstance(result, Record) else None)
            case m.Watched(record, version):
                self._on_watched(record, version)
            case m.Queued() | m.Leaving():
                self._on_queue_news(event)
                if now.time < self.wake_at and not self._stopped:
                    # A busy process gets three of these for each request. They make nothing due.
                    self.wake_at = min(self.wake_at, self._request_at())
                    return self._actions
            case m.Watching(live):
                self._watch.reset(live=live)
            case m.StepDown(reason):
                self._on_step_down(reason)
            case m.StandBack(seconds):
                self._takeover.stand_back_until = now.time + seconds
            case m.BackOff(seconds):
                self._takeover.rest(until=now.time + seconds)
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
            case m.SetNote(note):
                self._writes.writer.note = note
            case m.OwnProcess(process):
                self._writes.writer.process = process
            case m.Died(process):
                if process in self.view.awaited_processes(now.time):
                    self._succession.on_freed(now.time)
                self.view.on_death(process)
            case m.WorkEnded():
                self._become_follower()
        self._act()
        return self._actions

    def _on_queue_news(self, event: m.Queued | m.Leaving) -> None:
        if isinstance(event, m.Queued):
            self._retries.on_queued(event.request, event.waits, self._now.time)
        elif isinstance(event.request, m.Write):
            self._writes.on_leaving(event.request.record, self._now.time)

    def _on_save(self, save: m.Save) -> None:
        # Save 4. A schedule may save after the grace, to record that its run was cancelled.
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
            self._retries.on_failure(request, error, self._now.time, self._term.deadline)

    def _take_out_saves(self, error: BackendError) -> bool:
        """Save 5: the pending write failed or hangs. Its saves may be the cause, and must not cost
        the term, so it goes on without them. Returns whether they were given up."""
        pending = self._writes.pending
        if not (pending and self._saves.carries_saves(pending.record)):
            return False
        # Safety rule (save 5): failed-save-costs-no-term
        self._writes.take_out_saves(self._saves.own)
        now, timing = self._now.time, self._timing
        # Each try renews the Lease, and holder 5 allows little of that after the grace.
        patience = timing.renew_deadline if now < self._term.renew_until else timing.retry_period
        given_up = self._saves.on_write_failed(error, now, patience)
        self._actions += given_up
        return bool(given_up)

    def _on_reply(self, request: m.Request, record: Record | None) -> None:
        """`record` is `None` for a read that found no Lease, and for a conflict."""
        now, pending = self._now.time, self._writes.pending
        is_current = request.id == self._retries.request_id
        if is_current:
            self._retries.on_success(now)
        if error := removed_saves(request, record):  # Another try would only be removed again.
            self._actions += self._saves.on_write_failed(error, now, patience=0)
        self._term.reply_due = -inf
        self._see_reply(request, record)
        if not is_current:
            return
        if pending is None or pending is not self._writes.pending:
            self._retries.reset_back_off()
        elif isinstance(request, m.Write):
            # Holder 1: a conflict may be with our own write, so it means read back, never loss.
            # Rule (holder 1): conflict-ends-no-term
            self._writes.needs_read = True
        else:
            # The read shows that the write can still land, so send it again.
            if record is None and self._writes.needs_read:  # Yet it did meet a Lease.
                # Safety rule (follower 3): unseen-deletion-starts-wait
                self.view.on_missed_reset(now)
            self._writes.needs_read = False
            self._retries.back_off(now, self._term.deadline)

    def _see_reply(self, request: m.Request, record: Record | None) -> None:
        now, version = self._now.time, record.version if record else 0
        asked_after = request.observations if isinstance(request, m.Read) else None
        news = self.view.is_newer(version, asked_after)
        self._watch.on_reply(now)
        if isinstance(request, m.Read) and (news or record):
            self._watch.on_read(now)
        # Safety rule (holder 1): superseded-write-starts-no-term
        if news:
            if self.view.observations and record != self.view.record:
                self._watch.expect_event(now)
            self._see(record, version)

    def _on_watched(self, record: Record | None, version: int) -> None:
        self._watch.reset()
        if not self.view.observations and version < self._remembered.version:
            return  # A watch starts from the server's cache, whose lag would look like lost saves.
        if self.view.is_newer(version):
            standing = self._writes.standing
            self._see(record, version)
            if self._writes.standing is not standing:
                # The watch confirmed our write, whose reply is just behind. A renewal that left
                # before it would find the connection busy, and a new one is slow on a slow link.
                self._term.reply_due = self._now.time + self._timing.hedge_delay / 10

    def _on_step_down(self, reason: LossReason) -> None:
        if reason is LossReason.STOPPED:
            self._stopped = True
        if reason not in VOLUNTARY:
            self._become_ousted(reason)
        elif self.role is Role.LEADER:
            self._become_stepping_down(reason)

    def _see(self, record: Record | None, version: int) -> None:
        """Take in news of the Lease, from a reply or from the watch."""
        now, writes, pending = self._now.time, self._writes, self._writes.pending
        sighting = self.view.see(record, version, now)
        self._succession.see(sighting, now)
        restorer = self._restorer
        if pending and record:
            self._actions += restorer.restored_by(pending.record, record)
        was_holder = writes.standing is not None and now < writes.standing.expiry
        restorer.see(sighting, self._saves.own, now, was_holder=was_holder)
        confirmed = writes.see(sighting, now)
        ours = writes.may_release(record)
        self._actions += self._saves.see(record, ours=ours, restoring=restorer.missing)
        if writes.pending is not pending:
            self._retries.start_new_request(now)
            self._renews_without_saves = not confirmed and now >= self._term.renew_at
            confirmed_by = record if confirmed else None
            self._actions += self._saves.on_write_settled(confirmed_by, now, self.round_trip)
        if confirmed:
            self._on_confirmed(confirmed, record or confirmed.record)
        if not writes.standing:  # Holder 3.
            self._become_ousted(LossReason.DELETED if sighting.replaced else LossReason.OVERWRITTEN)
            if record and record.is_held:
                self._takeover.on_other_claim(sighting, now)
        elif record and record.resign == writes.standing.record.term:
            self._on_step_down(LossReason.RESIGNED)

    def _on_confirmed(self, write: OwnWrite, shown_by: Record) -> None:
        self._retries.reset_back_off()
        if write.purpose is Purpose.ACQUIRE:
            if self._stopped or not self._succession.eligible:
                return  # It was on its way at the stop or the no, and is released next.
            # Safety rule (follower 3): creation-after-reset-starts-no-term
            if self._now.time < self.view.reset_ends_at:
                return  # Follower 3: a creation can land after a wipe. It too is released next.
            # Safety rule (holder 1): late-acquisition-starts-no-term
            if self._now.time < self._latest_start(write):
                self._become_leader(write, shown_by)
            else:
                self._takeover.on_late_start(self._now.time)
        elif self.holding:
            # Safety rule (holder 2): deadline-counts-from-send
            self._term.deadline = write.deadline
            self._term.renew_at = write.sent + self._timing.retry_period
            times = (write.deadline, write.expiry, self.round_trip)
            self._actions.append(m.Extend(*times, write.note, shown_by.version))

    def _latest_start(self, acquisition: OwnWrite) -> float:
        """A term that began later would leave its first renewal too little time."""
        return acquisition.deadline - self._timing.hedge_delay

    # Changes of role.

    def _become_leader(self, write: OwnWrite, record: Record) -> None:
        renew_at = write.sent + self._timing.retry_period
        self._term = OwnTerm(Role.LEADER, write.sent, write.deadline, renew_at)
        self._takeover.on_term_begun()
        self._inviter.on_term_begun(record.term)
        # Follower 5: the token is the version at which the acquiring write was first seen.
        # Safety rule (follower 5): token-is-version
        token, by_proof = record.version, self._takeover.by_proof
        self._actions.append(m.Begin(token, write.deadline, write.expiry, record, by_proof))

    def _become_stepping_down(self, reason: LossReason) -> None:
        # Safety rule (holder 5): no-release-during-cleanup
        self._term.role, self._term.ended_by = Role.STEPPING_DOWN, reason
        self._term.renew_until = self._now.time + self._timing.shutdown_grace  # Holder 5.
        self._actions.append(m.End(reason, lost=False))
        self._actions += self._inviter.on_term_ending(reason)

    def _become_ousted(self, reason: LossReason) -> None:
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
        self._takeover.on_term_ended(term.ended_by, lasted=now - term.began, now=now)

    # Deciding what to do next, at the end of every step.

    def _act(self) -> None:
        now, failures = self._now.time, self._retries.failures
        if self._inviter.call:
            self._actions += self._inviter.settle(now)
        self._inviter.note_shown(now)
        if self.role is Role.FOLLOWER:
            self._review_own_ask()
            self._review_own_restore()
        if self._stopped and self.role is Role.FOLLOWER and self._has_departed():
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
        if now >= failures.tell_at and failures.error:
            failures.mark_told()
            self._actions.append(m.Refused(failures.error))
        address_until = self.address_trusted_until(self._now)
        self.wake_at = min(
            address_until if now < address_until else inf,  # The report changes then.
            self._term.deadline,
            self._departure.give_up_at(now) if self._departure else inf,
            self._watch.rewatch_at,
            failures.tell_at,
            self._request_at(),
            inf if self._awaited_write else min(self._write_at(), self._ask_at()),
            inf if self._writes.pending else self._restore_at(),
            self._inviter.wake_at(now),
        )

    def _review_own_ask(self) -> None:
        pending, now = self._writes.pending, self._now.time
        # Choice 3: at the usual pace, a successor with no watch would miss its head start.
        is_next = self._succession.awaits_handover(now)
        self._watch.poll_period = self._timing.rank_step if is_next else self._timing.retry_period
        # A request to resign claims nothing, so unlike any other write it can be dropped.
        is_ask = pending and pending.purpose is Purpose.ASK
        if is_ask and (self._stopped or not self._succession.could_follow(now)):
            self._writes.pending = None
            self._retries.start_new_request(now)

    @property
    def _awaited_write(self) -> OwnWrite | None:
        """The write in flight, if others have to wait until it is settled."""
        pending = self._writes.pending
        return None if pending and pending.purpose is Purpose.RESTORE else pending

    def _review_own_restore(self) -> None:
        """A restore claims nothing either. One that keeps failing must not hold up a takeover."""
        now, is_restoring = self._now.time, self._writes.pending and not self._awaited_write
        if is_restoring and now >= min(self._write_at(), self._ask_at()):
            self._writes.pending = None
            self._retries.start_new_request(now)

    def _restore_at(self) -> float:
        # A seat needs no mark, since the table of its shards shows a newcomer that it was held.
        work_runs = self.role is Role.LOST and not self._writes.writer.note
        # Safety rule (save 7): lost-data-is-restored
        return inf if self.holding else self._restorer.due_at(self._now.time, work_runs=work_runs)

    def _ask_at(self) -> float:
        is_idle = self.role is Role.FOLLOWER and not (self._stopped or self._writes.standing)
        return self._succession.ask_at(self._now.time) if is_idle else inf

    def _has_departed(self) -> bool:
        """Holder 6: whether the release and any restore are done, hopeless or out of time."""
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
        """When to renew, to save or to acquire."""
        term = self._term
        if self.holding:
            has_news = self._writes.note_changed or self._inviter.has_news(self._now.time)
            renew_at = -inf if has_news else max(term.renew_at, term.reply_due)
            in_grace = max(renew_at, self._now.time) < term.renew_until
            return min(renew_at if in_grace else inf, self._saves.due_at)
        # Safety rule (holder 7): no-new-term-while-work-runs
        return inf if self.role is Role.LOST or self._stopped else self.acquire_at

    def _next_write(self) -> OwnWrite | None:
        writer, standing = self._writes.writer, self._writes.standing
        record, due = self.view.record, self._now.time >= self._write_at()
        if self.holding and record and standing:
            if not due:
                return None
            saved = dict(self._saves.own)
            if not self._renews_without_saves:
                saved = self._saves.send(self._now.time, record.version)
            invitation = self._inviter.wanted(self._now.time)
            record = attrs.evolve(record, saved=saved, invitation=invitation)
            return writer.renew(record, standing, self._now)
        if due:
            self._takeover.by_proof = self.view.holder_has_died(self._now.time)
            # Safety rule (save 7): acquisition-carries-own-saves
            return self._with_own_saves(writer.acquire(record, standing, self._now))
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
        """Saves 2, 3 and 7: our copy is the one that the Lease shows, or else a better one."""
        return attrs.evolve(write, record=attrs.evolve(write.record, saved=dict(self._saves.own)))

    def _request_at(self) -> float:
        if self._writes.pending or self.error:  # After a failure, a read finds out when it is over.
            return self._retries.due_at
        return inf if self.holding else max(self._retries.due_at, self._watch.read_at)

    def _send(self) -> None:
        now = self._now.time
        if joins_unanswered := self._retries.send(now):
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
        """What the next request is for, and until when it is of use, for a store that is behind."""
        if pending is None:
            return Purpose.READ, inf
        if not pending.is_claim:
            return pending.purpose, inf
        if self._departure:
            return Purpose.RELEASE, inf  # Any claim in flight stands in the release's way.
        if pending.purpose is Purpose.ACQUIRE:
            return Purpose.ACQUIRE, self._latest_start(pending)
        # Once the term is over, a renewal is of no use, so any past time will do.
        return Purpose.RENEW, self._term.deadline if self.holding else pending.sent
