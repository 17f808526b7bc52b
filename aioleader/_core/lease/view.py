"""What one candidate has seen of the Lease, and how long that obliges it to wait.

A holder may work for one lease duration after each of its writes. So a follower waits for that
long after it sees each write, unless it sees a release first. It counts on its own monotonic clock
from when it saw the write, so no decision compares the clocks of two machines.

People and tools edit Leases too. A *reset* is an outside change that hides a holder who may still
be working: a deletion, a replacement, an emptied spec, or an etcd restore. After one, a follower
waits for the last holder's duration, whatever the Lease shows next.

These are the rules 'follower 2' to 'follower 4', 'proof 4', 'lock 3' and 'lock 4' in
docs/protocol.md.
"""

from math import inf

import attrs

from aioleader._core.lease.renewals import Renewals
from aioleader._core.record import ProcessId, Record
from aioleader._core.timing import INT32_MAX

REMEMBERED = 32
"""How many past terms, and how many dead processes, a candidate remembers."""


class Waits:
    """The times until which some holder may still be working.

    There are four kinds of wait, which are kept apart because different events end them early.
    """

    def __init__(self) -> None:
        self._for_holders: dict[ProcessId | None, float] = {}
        """When the last write of each process that we saw holding the Lease expires. The key is
        `None` for holders that named no process. A release ends all of these waits, because
        whoever released had waited for the earlier holders. Proof of death ends only that
        process's wait: an outside edit may have put its write back over a living holder's."""
        self.dead: list[ProcessId] = []
        """The processes that are proven dead. We remember them, since a write that one sent before
        it died may reach us after the proof."""
        self.for_reset = -inf
        """When the wait ends for a holder whose write was hidden by a deletion or reset of the
        Lease. A release does not end this wait: a newcomer that never saw that holder may acquire
        and release while the holder still works."""
        self.for_deleted: dict[str, float] = {}
        """By uid, the wait for a keyed lock's Lease that we last saw held, and that is now gone. It
        is like the wait after a reset, but ends if the deletion's event shows a release."""
        self.for_edit = -inf
        """The wait for a `leaseDurationSeconds` that an outside edit made longer. No holder relies
        on that value, so the wait ends when the edit is undone. Otherwise a typing error could
        block the Lease for years."""

    @property
    def end(self) -> float:
        # Safety rule (proof 4): proof-ends-wait-for-that-process-only
        expiries = (end for process, end in self._for_holders.items() if process not in self.dead)
        return max(self.reset_end, self.for_edit, *expiries)

    @property
    def reset_end(self) -> float:
        return max([self.for_reset, *self.for_deleted.values()])

    def awaited(self, now: float) -> list[ProcessId]:
        """The processes, dead or alive, whose last write has not expired. The latest is first."""
        running = {each: end for each, end in self._for_holders.items() if each and end > now}
        return sorted(running, key=running.__getitem__, reverse=True)

    def add_for_holder(self, process: ProcessId | None, now: float, duration: int) -> None:
        """Wait `duration` for a write that we have just seen.

        A wait never shrinks, even if a later write has a shorter duration. That write may have
        replaced one whose holder is still working.
        """
        # Safety rule (follower 3): wait-never-shrinks
        running = {each: end for each, end in self._for_holders.items() if end > now}
        # Safety rule (follower 5): no-takeover-before-expiry
        # Rule (follower 5): takeover-at-expiry
        running[process] = max(running.get(process, -inf), now + duration)
        # Safety rule (proof 4): proof-keeps-wait-for-earlier-holder
        self._for_holders = running

    def add_for_reset(self, now: float, duration: int) -> None:
        """The Lease was deleted or reset, so wait for `duration` from now.

        No later release ends this wait, or any of the waits that are running now.
        """
        self.for_reset = max(
            self.for_reset,
            now + duration,
            # Safety rule (follower 3): reset-keeps-earlier-waits
            *self._for_holders.values(),
        )

    def add_for_deleted(self, uid: str, now: float, duration: int) -> None:
        self.for_deleted = {each: end for each, end in self.for_deleted.items() if end > now}
        self.for_deleted[uid] = max([now + duration, *self._for_holders.values()])

    def end_by_release(self) -> None:
        # Safety rule (follower 4): release-keeps-wait-after-reset
        self._for_holders = {}


@attrs.frozen
class Observation:
    """The Lease as a candidate has just seen it, and as it saw it before. `None` is no Lease."""

    record: Record | None
    before: Record | None
    replaced: bool
    """Whether the Lease seen before is gone: deleted, re-created, or undone by an etcd restore."""


class View:
    def __init__(self, own_duration: int, *, deletable: bool = False) -> None:
        self.deletable = deletable
        """Whether this is a keyed lock's Lease, which its last holder deletes after releasing."""
        self.seen_earlier: tuple[Record, float] | None = None
        """What an earlier campaign of this process last saw of the Lease, and when it first saw
        that version."""
        self.record: Record | None = None
        self.observations = 0
        """How often `see` was called. While it is 0, a `record` of `None` means "unknown"."""
        self.first_seen_at = inf
        self.changed_at = -inf
        self.unchanged_since = -inf
        """Since when the Lease has not changed. Unlike `changed_at`, it may be from an earlier
        campaign of this process that saw the same version."""
        self.duration = own_duration
        """The last holder's lease duration, or our own if we never saw a holder. We keep it here
        because after a reset the Lease no longer says how long that holder may work."""
        self.version = 0
        """The last version that we saw. A deletion has one too, if the watch reported it."""
        self.renewals = Renewals()
        self._own_duration = own_duration
        self._waits = Waits()
        self._past_terms: list[str] = []
        self._last_existing: Record | None = None  # The Lease as last seen, kept after a deletion.

    @property
    def free_at(self) -> float:
        """The time from which no holder that this candidate saw can still be working."""
        return self._waits.end if self.observations else inf

    @property
    def reset_ends_at(self) -> float:
        return self._waits.reset_end

    @property
    def edit_ends_at(self) -> float:
        return self._waits.for_edit

    @property
    def silent_at(self) -> float:
        """When the Lease will have gone half a duration without a change.

        By then either the holder or our watch has died, and a read can show which.
        """
        return self.changed_at + self.duration / 2

    def on_missed_reset(self, now: float, duration: int = 0) -> None:
        """Wait for the last holder: the caller inferred a deletion or reset that we did not see."""
        self._waits.add_for_reset(now, max(self.duration, duration))

    def inherit_reset(self, ends_at: float) -> None:
        """Wait until `ends_at`, for a deletion or reset that another campaign of ours saw."""
        self._waits.for_reset = max(self._waits.for_reset, ends_at)

    def on_death(self, process: ProcessId) -> None:
        if process not in self._waits.dead:
            # Rule (proof 4): several-deaths-are-remembered
            # Safety rule (proof 4): proof-keeps-wait-after-reset
            self._waits.dead.append(process)
            del self._waits.dead[:-REMEMBERED]
        if self.record and self.record.holders_process == process:
            self.renewals.on_death()

    def awaited_processes(self, now: float) -> list[ProcessId]:
        """The holders' processes that we wait for and do not know to be dead, the latest first."""
        return [each for each in self._waits.awaited(now) if each not in self._waits.dead]

    def holder_has_died(self, now: float) -> bool:
        """Whether the holder is proven dead, although its last write has not expired yet."""
        process = self.record.holders_process if self.record else None
        return process in self._waits.dead and process in self._waits.awaited(now)

    def is_newer(self, version: int, asked_after: int | None = None) -> bool:
        """Whether a reply or event with this version is later than all that we saw.

        Replies and events arrive out of order, so normally only a higher version counts. But if we
        have seen nothing since we sent a read, its reply counts even with a lower version. That is
        how we notice an etcd restore. `asked_after` is what `observations` was when the read was
        sent.
        """
        # Safety rule (follower 2): older-version-is-ignored
        return version > self.version or asked_after == self.observations

    def see(
        self, record: Record | None, version: int, now: float, deleted: Record | None = None
    ) -> Observation:
        """Take in the Lease's latest state, and start the waits that it calls for.

        For a deletion's event, `deleted` is the Lease as it was deleted, if the backend says.
        """
        last, self.record = self.record, record
        self.observations += 1
        self.renewals.see(record, now)
        self.first_seen_at = min(self.first_seen_at, now)
        went_back = 0 < version < self.version
        self.version = version or self.version  # A read that finds no Lease has the version 0.
        replaced = last is not None and (
            record is None
            # Safety rule (follower 3): new-uid-starts-wait
            or record.uid != last.uid
            # Safety rule (follower 3): lower-version-starts-wait
            or record.version < last.version
        )
        if record != last:
            self.changed_at = self.unchanged_since = now
        if self.observations == 1 and self.seen_earlier:
            # If this process saw the very same version before, the holder has not written since. So
            # the wait for that holder counts from the earlier sighting.
            earlier, seen_at = self.seen_earlier
            # Safety rule (lock 4): only-same-version-counts-from-earlier-call
            if record == earlier:
                self.unchanged_since = min(seen_at, now)
        if replaced:
            self._waits.for_edit = -inf
        # There has been a reset if the Lease that we knew is gone. There has also been one if the
        # watch reports the deletion of a Lease that we never saw, or if a Lease appears with a
        # version from before the deletion that we saw, which means that etcd was restored.
        # Safety rule (follower 3): deletion-starts-wait
        if (
            replaced
            # Safety rule (follower 3): deletion-as-first-sight-starts-wait
            or (record is None and version)
            # Safety rule (follower 3): lower-version-after-deletion-starts-wait
            or (last is None and went_back)
        ):
            self._wait_after_disappearance(last, deleted, now, went_back=went_back)
        if record is not None:
            self._last_existing = record
            seen_at = self.unchanged_since if self.observations == 1 else now
            self._wait_as_needed(record, None if replaced else last, seen_at)
        return Observation(record, last, replaced)

    def _wait_after_disappearance(
        self, last: Record | None, deleted: Record | None, now: float, *, went_back: bool
    ) -> None:
        """The Lease is gone, so wait for any holder that it may have had.

        Only a keyed lock's Lease is deleted in the ordinary course of things, and that needs no
        wait if it was released in `last`, the version that we saw before. `deleted` is the Lease as
        it was at its deletion, if the watch says; `on_deletion_event` judges that afterwards. An
        etcd restore is never an ordinary deletion.
        """
        # With no `last`, a read has already found the Lease gone, and now the watch does too.
        gone = last if last or deleted else self._last_existing
        if not (
            (gone or deleted)
            # Safety rule (lock 3): only-keyed-lease-is-freed-by-deletion
            and self.deletable
            # Safety rule (lock 3): restore-is-no-ordinary-deletion
            and not went_back
        ):
            # Safety rule (follower 3): wait-after-reset-uses-duration-of-holder
            self._waits.add_for_reset(now, self.duration)
            return
        # Safety rule (lock 3): deleted-held-lease-starts-wait
        if gone and not gone.is_release:
            self._waits.add_for_deleted(gone.uid, now, self.duration)

    def on_deletion_event(self, deleted: Record, now: float) -> None:
        """The watch shows a keyed lock's Lease as it was when it was deleted.

        If the Lease had been released and we missed the release, its holder had finished, and our
        wait for that Lease ends. The waits for earlier and later Leases of the same name go on.
        """
        # Safety rule (lock 3): event-without-release-starts-wait
        if not deleted.is_release:
            self._waits.add_for_deleted(deleted.uid, now, self.duration)
            return
        # Safety rule (lock 3): event-ends-wait-for-its-own-lease-only
        was_awaited = self._waits.for_deleted.pop(deleted.uid, None) is not None
        if (
            was_awaited
            # Safety rule (lock 3): late-event-keeps-wait-for-new-holder
            and self.record is None
        ):
            self._waits.end_by_release()

    def _wait_as_needed(self, record: Record, last: Record | None, now: float) -> None:
        """Update how long we must wait before acquiring, now that `last` has become `record`.

        `last` is what we saw of the same Lease before, or `None` if this one is new to us.
        """
        # Safety rule (follower 3): each-change-restarts-wait
        if last and _holder_fields(record) == _holder_fields(last):
            return  # Only labels or other metadata changed, which says nothing about the holder.
        # Rule (follower 3): undone-edit-ends-its-wait
        self._waits.for_edit = -inf
        if last and self._is_put_back(record, last):
            self._waits.add_for_reset(now, self.duration)
        if record.term and record.term not in self._past_terms:
            self._past_terms.append(record.term)
            del self._past_terms[:-REMEMBERED]
        if record.is_release:
            self._waits.end_by_release()
        elif last and self._hides_holder(record, last):
            # Safety rule (follower 3): reset-keeps-known-duration
            self._waits.add_for_reset(now, self.duration)
        elif (
            # Safety rule (follower 3): first-sight-starts-wait
            record.is_held
            # If the spec changed and yet names no holder, we may have missed an acquisition that
            # an outside edit then emptied. So we wait in that case too.
            # Safety rule (follower 3): change-to-empty-lease-starts-wait
            or (last and not record.spec.is_same_write(last.spec))
        ):
            self._wait_for_holder(record, last, now)

    def _wait_for_holder(self, record: Record, last: Record | None, now: float) -> None:
        """Wait for the duration in `record`.

        If that is longer than its holder can have written, someone edited the Lease. We then wait
        for the excess only until the edit is undone.
        """
        # Safety rule (follower 3): wait-uses-duration-of-holder
        duration = record.longest_duration(unknown=self.duration)
        credible = self._credible_duration(record, last)
        if duration > credible:
            self._waits.for_edit = now + duration
        self.duration = min(duration, credible)
        self._waits.add_for_holder(record.holders_process, now, self.duration)

    def _credible_duration(self, record: Record, last: Record | None) -> int:
        """The longest duration that the holder of `record` can have written itself.

        Each write of a holder changes `renewTime` or the write's number in the term annotation.
        If neither changed, a longer duration comes from an outside edit. Otherwise we go by the
        annotation's duration if it belongs to this write, and believe the spec if it does not.
        """
        usual = max(self.duration, self._own_duration)
        if (
            last
            # Safety rule (follower 3): holder-may-lengthen-duration
            and not _is_new_write(record, last)
        ):
            return usual
        annotation, note = record.holders_annotation, record.process_note
        # Safety rule (proof 4): go-holder-of-same-name-may-lengthen-duration
        if note and note.term == record.term and not record.holders_process:
            # The annotations are from an earlier write, so a Go replica with the same identity has
            # written since. It may have any duration.
            return INT32_MAX
        # Rule (follower 3): annotation-exposes-edited-duration
        if annotation and annotation.duration and not (last and last.term_annotation == annotation):
            # Safety rule (follower 3): longer-duration-in-annotation-is-believed
            return max(usual, annotation.duration)
        return INT32_MAX

    def _is_put_back(self, record: Record, last: Record) -> bool:
        """Whether an outside edit has put the old write `record` back over `last`.

        We then wait as after a deletion. Otherwise a newcomer could prove the old write's process
        dead, acquire and release, all while the holder of `last` is still working.
        """
        if not record.holders_process or record.spec.renewed == last.spec.renewed:
            return False
        new, old = record.term_annotation, last.term_annotation
        if new and old and new.term == old.term:
            # `last` may be a Go replica's write, which leaves the annotation as it is. Each real
            # write of the term raises its number, so one that does not is an old one.
            # Safety rule (proof 4): returning-write-starts-wait
            return (new.write or 0) <= (old.write or 0)
        if record.spec.acquired == last.spec.acquired:
            return False
        return (
            # Safety rule (proof 4): returning-term-starts-wait
            record.term in self._past_terms
            # Safety rule (proof 4): fewer-transitions-start-wait
            or record.spec.transitions < last.spec.transitions
        )

    def _hides_holder(self, record: Record, last: Record) -> bool:
        """Whether a newcomer would wait less for `record` than for `last`, with no new term begun.

        That happens when an outside edit empties the holder or shortens the duration.
        """
        term = record.term_annotation and record.term_annotation.term
        if term and term != (last.term_annotation and last.term_annotation.term):
            return False
        # Safety rule (follower 3): shortened-duration-starts-wait
        return _newcomers_wait(record) < min(_newcomers_wait(last), self.duration)


def _holder_fields(record: Record) -> object:
    """The parts of a Lease that say who holds it, and for how long."""
    return record.spec, record.term_annotation, record.holders_process


def _newcomers_wait(record: Record) -> int:
    """How long a candidate that has seen only `record` would wait."""
    # Safety rule (follower 3): emptied-holder-starts-wait
    return record.longest_duration(unknown=0) if record.is_held else 0


def _is_new_write(record: Record, last: Record) -> bool:
    """Whether a holder wrote since `last`: each write has a new `renewTime` or write number."""
    new, old = record.term_annotation, last.term_annotation
    numbered = new and new.term and (not old or (new.term, new.write) != (old.term, old.write))
    return bool(numbered) or record.spec.renewed != last.spec.renewed
