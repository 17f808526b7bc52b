"""One candidate's campaign for one Lease, as a pure state machine.

`step` takes an event and an instant and returns what to do; `wake_at` says when it wants a
`Tick`. Comments name the rules of docs/protocol.md. `View` holds what the candidate has seen,
`Writer` builds its writes, `Pacer` times its requests and `Lookout` minds its watch.

                 own write confirmed              StepDown
     FOLLOWER ------------------------> LEADER --------------> STEPPING_DOWN
        ^                                 |                      |       |
        |       deadline, deletion or     v                      |       |
        |       another writer's spec   OUSTED <-----------------+       |
        |                                 |                              |
        +------------ WorkEnded ----------+------------------------------+

Only a FOLLOWER acquires or releases, and only `WorkEnded` leads back to FOLLOWER. So no release
and no new term can come while work runs (holder 5 and 7). At most one write is unsettled at a
time, so a release always follows the writes in flight (holder 6).
"""

from enum import Enum, auto
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import VOLUNTARY, BackendError, LossReason
from aioleader._core.lookout import Lookout
from aioleader._core.pacing import Pacer
from aioleader._core.record import Record
from aioleader._core.timing import RELEASE_BOUND, Instant, Timing, backoff
from aioleader._core.view import View
from aioleader._core.writes import Attempt, Writer

# After a missed deadline the store is probably out of reach, and the caller has to hear of its
# loss before a successor starts, which may be one second later.
RELEASE_BOUND_AFTER_DEADLINE = 0.2


class Role(Enum):
    FOLLOWER = auto()
    LEADER = auto()
    STEPPING_DOWN = auto()
    OUSTED = auto()


class Campaign:
    def __init__(self, identity: str, address: str | None, timing: Timing, seed: int) -> None:
        self.role = Role.FOLLOWER
        self.view = View(timing.lease_duration)
        self.wake_at = -inf
        self.finished = False
        self._timing = timing
        self._writer = Writer(identity, address, timing, nonce=f"{seed:016x}")
        self._pacer = Pacer(timing, jitter=seed % 1000 / 1000)
        self._lookout = Lookout(self.view, timing.retry_period)
        self._now = Instant(-inf, 0.0)
        self._actions: list[m.Action] = []

        self._pending: Attempt | None = None  # Sent, and may yet take effect.
        self._own: Attempt | None = None  # Confirmed, and still what the Lease shows.
        self._first: Attempt | None = None  # The acquiring write that was confirmed last.
        self._read_back = False
        self._deadline = inf
        self._renew_at = inf
        self._renew_until = inf
        self._ended_by: LossReason | None = None
        self._rest_until = -inf
        self._failed_terms = 0
        self._late_starts = 0
        self._stopping = False
        self._give_up_at = inf
        self._refusal_told = inf

    # What the runtime reads.

    @property
    def error(self) -> BackendError | None:
        return self._pacer.error

    @property
    def holding(self) -> bool:
        return self.role is Role.LEADER or self.role is Role.STEPPING_DOWN

    @property
    def settled(self) -> bool:
        """Whether no work runs, and no claim of ours stands or can still land."""
        idle = self.role is Role.FOLLOWER and not self._pending
        return idle and not self._own and not self._left_behind()

    @property
    def shows_own_claim(self) -> bool:
        return bool(self.view.record and self._writer.wrote(self.view.record.claim))

    @property
    def current(self) -> Record | None:
        """The record, as long as it can be trusted to say who leads."""
        return self.view.record if self.holding or not (self._own or self.error) else None

    @property
    def acquire_at(self) -> float:
        """Follower 5; and holder 7, by which our own idle claim keeps nobody waiting."""
        turn = max(self.view.free_at, self.view.changed_at + self._pacer.stagger)
        return max(self._rest_until, -inf if self._own else turn)

    # Events.

    def stand_back(self, until: float) -> None:
        """Before the first step: go on standing back for an earlier candidate that resigned."""
        self._ended_by, self._rest_until = LossReason.RESIGNED, until

    def step(self, event: m.Event, now: Instant) -> list[m.Action]:
        self._now, self._actions = now, []
        # Holder 2: this comes before the event, so that a late confirmation revives nothing.
        if now.time >= self._deadline:
            self._become_ousted(LossReason.DEADLINE)
        match event:
            case m.Answered(request, result):
                if isinstance(result, BackendError):
                    self._on_failure(request, result)
                else:
                    self._on_reply(request, result if isinstance(result, Record) else None)
            case m.Watched(record, version):
                self._on_watched(record, version)
            case m.Watching(live):
                self._lookout.reset(live=live)
            case m.StepDown(reason):
                self._on_step_down(reason)
            case m.WorkEnded():
                self._become_follower()
        self._act()
        return self._actions

    def _on_failure(self, request: m.Read | m.Write, error: BackendError) -> None:
        if request.errand == self._pacer.errand:
            self._pacer.fail(error, self._now.time, self._deadline)

    def _on_reply(self, request: m.Read | m.Write, record: Record | None) -> None:
        """`record` is `None` for a read that found no Lease, and for a conflict."""
        now, pending, reads = self._now.time, self._pending, isinstance(request, m.Read)
        awaited = request.errand == self._pacer.errand
        if awaited:
            self._pacer.succeed()
        self._lookout.got_reply(now)
        version = record.version if record else 0
        news = self.view.is_news(
            version, request.sightings if isinstance(request, m.Read) else None
        )
        if news:
            if self.view.sightings and record != self.view.record:
                self._lookout.expect_event(now)
            self._see(record, version)
        if reads and (news or record):
            self._lookout.did_read(now)
        if not awaited:
            return
        if pending is None or pending is not self._pending:
            self._pacer.progress()
            return
        # Holder 1: a conflict may be with our own write, so it means read back, never loss.
        self._read_back = not reads
        if reads:
            self._pacer.pause(now, self._deadline)

    def _on_watched(self, record: Record | None, version: int) -> None:
        self._lookout.reset()
        if self.view.is_news(version):
            own = self._own
            self._see(record, version)
            if self._own is not own:
                # The reply is just behind this event. A renewal that left before it would find
                # the connection busy, and on a slow link a new one takes too long.
                self._renew_at = max(self._renew_at, self._now.time + self._timing.patience / 10)

    def _on_step_down(self, reason: LossReason) -> None:
        if reason is LossReason.STOPPED:
            self._stopping = True
        if reason not in VOLUNTARY:
            self._become_ousted(reason)
        elif self.role is Role.LEADER:
            self._become_stepping_down(reason)

    def _see(self, record: Record | None, version: int) -> None:
        last, now = self.view.record, self._now.time
        self.view.see(record, version, now)
        if last and last.is_release and record and record.is_held and now >= self._rest_until:
            self._pacer.races_lost += 1  # Undone below, if the claim is ours.
        same_lease = None if self.view.replaced else record
        if self._pending and same_lease and self._pending.is_shown_by(same_lease):
            self._confirm(self._pending, version)
        elif self._own and not (same_lease and same_lease.spec == self._own.record.spec):
            self._own = None  # Holder 3.
            self._become_ousted(LossReason.OVERWRITTEN if same_lease else LossReason.DELETED)
        if self._pending and not self._pending.can_land_on(record):
            self._set_pending(None)
        if record is None:
            return
        if self._own and (claim := self._own.record.claim) and record.resign == claim.term:
            self._on_step_down(LossReason.RESIGNED)
        elif record.spec.holder and not self._own and self._ended_by is LossReason.RESIGNED:
            self._rest_until = -inf  # Someone took over, which is all that standing back is for.

    def _confirm(self, write: Attempt, version: int) -> None:
        self._own = write
        self._set_pending(None)
        self._pacer.progress()
        self._renew_at = write.sent + self._timing.retry_period
        if not write.renews:
            self._first = write
            self._begin_if_wanted(write, token=version)
        elif self.holding:
            self._deadline = write.deadline
            self._actions.append(
                m.Extend(write.deadline, write.expiry, self._now.time - write.sent)
            )

    def _begin_if_wanted(self, write: Attempt, token: int) -> None:
        now = self._now.time
        if self._stopping:
            return
        if now + self._timing.patience < write.deadline:
            self._become_leader(write, token)
            return
        # Too late to be of use, so write again. If that is late too, this link is too slow to
        # lead on: make way, or our writes would keep everyone else waiting for ever.
        self._late_starts += 1
        if self._late_starts > 1:
            self._rest_until = now + self._timing.stand_back / 3

    # Changes of role.

    def _become_leader(self, write: Attempt, token: int) -> None:
        self.role = Role.LEADER
        self._deadline, self._renew_until = write.deadline, inf
        self._ended_by, self._late_starts, self._pacer.races_lost = None, 0, 0
        self._actions.append(m.Begin(token, write.deadline, write.expiry))

    def _become_stepping_down(self, reason: LossReason) -> None:
        self.role, self._ended_by = Role.STEPPING_DOWN, reason
        self._renew_until = self._now.time + self._timing.shutdown_grace  # Holder 5.
        self._actions.append(m.End(reason, lost=False))

    def _become_ousted(self, reason: LossReason) -> None:
        if self.holding:
            self.role, self._ended_by = Role.OUSTED, self._ended_by or reason
            self._deadline = inf
            self._actions.append(m.End(reason, lost=True))

    def _become_follower(self) -> None:
        self.role, self._deadline = Role.FOLLOWER, inf
        now, rest = self._now.time, self._timing.stand_back
        if self._first and now - self._first.sent > 4 * rest:
            self._failed_terms = 0
        if self._ended_by is LossReason.RESIGNED:
            self._rest_until = now + rest
        elif self._ended_by is LossReason.JOB_FAILED:
            self._failed_terms += 1
            self._rest_until = now + backoff(self._failed_terms, rest / 3, 4 * rest)

    # Deciding what to do next.

    def _act(self) -> None:
        now = self._now.time
        if self._stopping and self.role is Role.FOLLOWER and self._done_leaving():
            self.finished, self.wake_at = True, inf
            return
        if not self._pending:
            self._set_pending(self._next_write())
        if now >= self._request_at():
            self._send()
        if now >= self._lookout.rewatch_at:
            self._lookout.reset()
            self._actions.append(m.Rewatch())
        if now >= self._refusal_at() and self.error:
            self._refusal_told = self._pacer.refused_since
            self._actions.append(m.Refused(self.error))
        self.wake_at = min(
            self._deadline,
            self._give_up_at,
            self._lookout.rewatch_at,
            self._refusal_at(),
            self._request_at(),
            inf if self._pending else self._write_at(),
        )

    def _done_leaving(self) -> bool:
        """Holder 6: the release is bounded in time."""
        now = self._now.time
        if self._give_up_at == inf:
            missed = self._ended_by is LossReason.DEADLINE
            self._give_up_at = now + (RELEASE_BOUND_AFTER_DEADLINE if missed else RELEASE_BOUND)
            self._pacer.hurry(now, RELEASE_BOUND / 4)
        hopeless = now >= self._pacer.refused_since + self._timing.renew_deadline
        return self.settled or hopeless or now >= self._give_up_at

    def _write_at(self) -> float:
        """When to renew or to acquire."""
        if self.holding:
            in_grace = max(self._renew_at, self._now.time) < self._renew_until
            return self._renew_at if in_grace else inf
        return inf if self.role is Role.OUSTED or self._stopping else self.acquire_at

    def _next_write(self) -> Attempt | None:
        record, due = self.view.record, self._now.time >= self._write_at()
        if self.holding and record and self._own:
            return self._writer.renew(record, self._own, self._now) if due else None
        if due:
            return self._writer.acquire(record, self._own, self._now)
        if self.role is Role.FOLLOWER and record and (self._own or self._left_behind()):
            return self._writer.release(record, self._now)
        return None

    def _left_behind(self) -> bool:
        """Follower 4: whether our annotation is all that keeps an emptied Lease from being free.

        A Go replica may have taken the Lease, annotation and all, before it was emptied. Unless
        that was its own release, it may still be working.
        """
        record = self.view.record
        if not record or record.spec.holder or not self._first or not self.shows_own_claim:
            return False
        return record.spec.released or record.spec.acquired == self._first.record.spec.acquired

    def _set_pending(self, write: Attempt | None) -> None:
        if write is not self._pending:
            self._pending, self._read_back = write, False
            self._pacer.next_errand()

    def _request_at(self) -> float:
        if self._pending or self.error:  # After a failure, a read finds out when it is over.
            return self._pacer.due_at
        return inf if self.holding else max(self._pacer.due_at, self._lookout.read_at)

    def _send(self) -> None:
        errand, fresh = self._pacer.errand, self._pacer.send(self._now.time)
        if self._pending and not self._read_back:
            self._actions.append(m.Write(errand, fresh, self._pending.record))
        else:
            self._actions.append(m.Read(errand, fresh, self.view.sightings))

    def _refusal_at(self) -> float:
        since = self._pacer.refused_since
        return inf if since == self._refusal_told else since + self._timing.renew_deadline
