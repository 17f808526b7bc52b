"""The decisions of `leader()`: a campaign for a single term, which is used as a lock.

Each call is a new candidate, and most calls find the Lease free and hold it briefly. So this adds
to an election's campaign only what a lock needs (rules 'lock 1' to 'lock 6' in docs/protocol.md):
when to give up, when a watch is worth opening, how contenders take turns, and which Lease may be
deleted.
"""

from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.election import ElectionMachine
from aioleader._core.errors import UsageError
from aioleader._core.lease.campaign import Campaign, Role
from aioleader._core.names import quoted
from aioleader._core.record import Record, parse_time
from aioleader._core.saved import Saved, Section
from aioleader._core.store import NameFilter
from aioleader._core.timing import Instant
from aioleader._core.wire import with_key

LONGEST_STORED_KEY = 1024
LAST_ATTEMPT = 1.0
"""If the timeout passes while the Lease may well be free, the backend gets this many more seconds
to answer. Otherwise a very short timeout would fail where a timeout of 0 succeeds."""
TURN_WINDOW = 0.016
"""After a lock is released, each waiter delays its attempt by a random time up to this long."""
NOTICE_TIME = 0.015
"""About how long a waiter needs to hear of a release. The local backend polls every 10 ms."""
RECENT = 1.0
"""For this many seconds after we release a lock, we assume that other processes which competed for
it still want it."""
TERMS_WITH_EVENTS, EVENTS_PERIOD = 10, 60.0


@attrs.frozen
class KeyNote:
    """Shows operators a lock's name and key in its Lease, whose own name has only a hash."""

    name: str
    key: str

    def added_to(self, record: Record) -> Record:
        return with_key(record, self.key[:LONGEST_STORED_KEY], self.name)


@attrs.define
class LockHistory:
    """What a process has learned about one Lease in its earlier calls of `leader()`."""

    seen: tuple[Record, float] | None = None
    """The held Lease for which the last `leader()` call gave up waiting, and when we first saw that
    very version."""
    reset_ends_at: float = -inf
    """When the wait after a deletion or reset of the Lease ends. The Lease no longer shows the
    holder who may still be working, and a call that was queued in this process never saw it."""
    stand_back_until: float = -inf
    """After a resignation, the next `leader()` call must not acquire the Lease before this time."""
    released_at: float = -inf
    release_version: int = 0
    round_trip: float = 0.0
    was_contended: bool = False
    """Whether another process held the Lease during, or just before, our last call that led."""
    # Since when our `leader()` calls have followed one another with no pause.
    _unbroken_since: float = -inf
    _events_from: float = -inf
    _terms_since_then: int = 0

    def wants_events(self, now: float) -> bool:
        """Whether the next term should record Kubernetes Events. Only ten terms a minute do.

        A lock that is taken in a loop would otherwise send as many Events as writes, and each
        would stay in etcd for an hour.
        """
        if now >= self._events_from + EVENTS_PERIOD:
            self._events_from, self._terms_since_then = now, 0
        return self._terms_since_then < TERMS_WITH_EVENTS

    def on_term_ended(self, now: float, campaign: Campaign, *, was_contended: bool) -> None:
        self.released_at, self.release_version = now, campaign.view.version
        self.round_trip, self.was_contended = campaign.round_trip, was_contended
        self._terms_since_then += 1

    def start_at(self, now: float) -> float:
        """When a `leader()` call that arrives `now` may begin to campaign.

        A process that calls again straight after its release would beat the waiters in other
        processes, which first have to hear of that release. So it pauses for long enough that one
        of them acquires. It cannot see whether any are waiting. If it has met none, it pauses only
        now and then, which slows an uncontended loop by a tenth.
        """
        pause = NOTICE_TIME + TURN_WINDOW + 2 * self.round_trip
        start_at = max(now, min(self.released_at, now) + pause)
        # Rule (lock 5): last-holder-lets-waiters-in
        if not self.was_contended and now < min(start_at, self._unbroken_since + 10 * pause):
            return now
        self._unbroken_since = start_at
        return start_at


class LockMachine(ElectionMachine):
    """The state machine of one `leader()` call.

    Args:
        campaign: A new one. For a keyed lock its view must be `deletable`.
        timeout: The user's `acquire_timeout`, or `inf`.
        deadline: When that passes. Part of it may have gone by in this process's own queue.
        in_memory: Whether the store is in memory. A watch then costs nothing, so it opens at once.
            And waiters hear of a release in the order in which they came, so none is delayed.
    """

    def __init__(
        self,
        name: str,
        campaign: Campaign,
        history: LockHistory,
        timeout: float,
        deadline: float,
        *,
        in_memory: bool = False,
    ) -> None:
        super().__init__(name, campaign)
        if not in_memory:
            self.watched = None
        self._history, self._timeout, self._deadline = history, timeout, deadline
        self._has_started = self._has_led = self._is_contended = False
        campaign.view.seen_earlier = history.seen
        # Safety rule (lock 4): wait-after-reset-outlasts-call
        campaign.view.inherit_reset(history.reset_ends_at)
        campaign.takeover.turn_window = 0.0 if in_memory else TURN_WINDOW

    def saved(self, unit: m.Unit, section: Section) -> Saved:
        if self.campaign.view.deletable:
            raise _no_checkpoints()
        return super().saved(unit, section)

    def step(self, event: m.Event, now: Instant) -> list[m.Action]:
        campaign, view, history = self.campaign, self.campaign.view, self._history
        if isinstance(event, m.Save) and view.deletable:
            return [m.SaveAnswered(event, _no_checkpoints())]
        follows_own_term = now.time < history.released_at + RECENT
        if not self._has_started:
            self._has_started = True
            campaign.takeover.has_rivals = history.was_contended and follows_own_term
        is_first = not view.observations
        actions = campaign.step(event, now)
        self._has_led |= campaign.holding
        if not self._has_led:
            history.reset_ends_at = view.reset_ends_at
        if (record := view.record) and not self._has_led:
            was_used = is_first and follows_own_term and record.version != history.release_version
            self._is_contended |= record.is_held or was_used
        if self.watched is None:
            actions += self._watch_if_needed(actions, now)
        return actions

    def _watch_if_needed(self, actions: list[m.Action], now: Instant) -> list[m.Action]:
        """Open the watch once this call has to wait, or has held the Lease for a retry period.

        In the second case the campaign asks for a new watch by itself, since no watch has reported
        its acquiring write (rule 'lock 6' in docs/protocol.md).
        """
        campaign, view = self.campaign, self.campaign.view
        if any(isinstance(action, m.Rewatch) for action in actions):
            self.watched = NameFilter(self.lease_name)
        elif (
            view.observations
            and not self._has_led
            and self._is_far_off(campaign.acquire_at, now)
            and now.time < self.gives_up_at(now)
        ):
            # The holder may release, and delete the Lease, before the watch is open. So start the
            # watch from the version that we saw. Also read again, since some backends cannot watch
            # from a past version.
            self.watched = NameFilter(self.lease_name, since=view.version)
            return campaign.step(m.WatchOpened(), now)
        return []

    def _is_far_off(self, time: float, now: Instant) -> bool:
        """Whether `time` is still ahead, and later than the short random delay after a release."""
        return time > max(now.time, self.campaign.view.changed_at + TURN_WINDOW)

    def gives_up_at(self, now: Instant) -> float:
        """When the caller should stop waiting for a term, unless something changes."""
        campaign = self.campaign
        if now.time < self._deadline:
            return self._deadline
        if campaign.error:
            return -inf
        if campaign.view.observations and self._is_far_off(campaign.available_at, now):
            return campaign.available_at + LAST_ATTEMPT if self._holder_looks_dead(now) else -inf
        if not self._timeout:
            return inf  # The one attempt ends in a term, in an error, or with another holder.
        if not campaign.view.observations:
            return self._deadline + LAST_ATTEMPT
        if self._is_far_off(campaign.acquire_at, now):
            return -inf  # The Lease is free, but our rank or our `eligible` check holds us back.
        return max(self._deadline, campaign.available_at) + LAST_ATTEMPT

    def why_not_free(self, now: Instant) -> str | None:
        """The reason for a `TimeoutError`, or `None` if the Lease is not known to be taken."""
        campaign, view = self.campaign, self.campaign.view
        if not view.observations or not self._is_far_off(campaign.acquire_at, now):
            return None
        if view.free_at > now.time:
            if view.record and view.record.spec.holder:
                return f"{quoted(view.record.spec.holder)} leads"
            return "it was deleted or emptied without a release, so its last holder may still work"
        if campaign.takeover.resumes_at > now.time:
            return "this process has just resigned, and is leaving the Lease to others for a while"
        return "this replica's rank made it wait longer"

    def _holder_looks_dead(self, now: Instant) -> bool:
        """Whether the holder's last renewal is more than its duration from our wall clock.

        That is only a reason to wait past the timeout, until the Lease has not changed for a whole
        duration. Without it, calls with a short timeout would find a crashed holder's Lease busy
        for ever. If the clocks differ and the holder lives, its next renewal ends the wait.
        """
        view = self.campaign.view
        record = view.record
        if not (record and record.is_held) or view.changed_at > view.first_seen_at:
            return False
        renewed = parse_time(record.spec.renewed)
        return renewed is None or abs(now.wall - renewed) > record.longest_duration(view.duration)

    def update_history(self, now: float) -> None:
        """As a `leader()` call ends, pass on what it has learned to the process's next one."""
        campaign, view, history = self.campaign, self.campaign.view, self._history
        if not view.observations:
            return
        history.stand_back_until = campaign.takeover.stand_back_until
        record = view.record
        history.seen = (record, view.unchanged_since) if record and record.is_held else None
        if self._has_led:
            history.on_term_ended(now, campaign, was_contended=self._is_contended)

    @property
    def release_to_delete(self) -> Record | None:
        """The released Lease that this process should delete if it stays as it is.

        Deleting a held Lease would let a newcomer start beside its holder. So the caller must also
        make the deletion conditional on this record's uid and version. A call that was cancelled
        may have acquired and released without ever leading, so such a call deletes the Lease too.
        """
        record, campaign = self.campaign.view.record, self.campaign
        if (
            record
            and campaign.role is Role.FOLLOWER
            # Safety rule (lock 2): only-keyed-lease-is-deleted
            and campaign.view.deletable
            # Safety rule (lock 2): only-released-lease-is-deleted
            and record.is_release
        ):
            return record
        return None


def _no_checkpoints() -> UsageError:
    return UsageError(
        "a term of leader(key=...) has no checkpoints, since its Lease is deleted after use: keep "
        "the data in your own store, or leave out key="
    )
