"""What one process has seen of all the seats: who claims what, and who is gone.

A *seat* is a replica's own Lease, in which it *claims* (reserves) its shards. The *table* is the
Lease that assigns shards to replicas. The rules are 'shard 3' and 'shard 6' in docs/protocol.md.

Each seat is an ordinary Lease. So each has a `View`, which says how long to wait for its holder.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from math import inf

from aioleader._core.lease.view import View
from aioleader._core.record import ProcessId, Record, ShardSet, parse_time
from aioleader._core.shards.masks import ALL
from aioleader._core.shards.names import MOST_SEATS
from aioleader._core.shards.table import Entry


class Fate(Enum):
    """What has become of a replica that the table of shards names, judging by its seat's Lease."""

    PRESENT = auto()
    """It still holds its seat, or we have yet to see that seat since it joined."""
    ENDED = auto()
    """Its seat was released, or taken over after it expired, so its work is over."""
    RESET = auto()
    """Its seat was deleted or edited. Its work goes on until it notices, or until its deadline."""


class Seats:
    def __init__(self, own_duration: int) -> None:
        self.views: dict[int, View] = {}
        self.held: dict[int, Record] = {}
        self.claims: dict[int, ShardSet] = {}
        """The shards that each replica reserves in its own Lease (its seat), by seat number. A
        Lease that does not name its shards is left out."""
        self.masks: dict[int, int] = {}
        """The mask of the shards that each held seat reserves, whatever number of shards its holder
        is configured for."""
        self.free_at: dict[int, float] = {}
        self.silent_at: dict[int, float] = {}
        """`free_at` and `silent_at` are copied from the held seats' views. Each step needs all of
        them, and changes at most a few, so this saves working them out again."""
        self.gone: set[int] = set()
        """The seat numbers of replicas that are still in the table that assigns shards, although
        their own Lease was released, taken over, deleted or edited."""
        self.reset_ends_at = -inf
        """Until when a replica whose Lease was deleted or reset may still work, on any shard."""
        self.masks_before_reset: dict[int, int] = {}
        """Each seat's reserved shards when the wait until `reset_ends_at` began. No shard starts
        during that wait."""
        self.worked_until: str | None = None
        """The last `renewTime` of any seat that has given shards up. For a shard that starts now,
        schedules take it as the time until which the previous owner was at work."""
        self.last_taken_at = -inf
        """When we last saw a seat held that was not held before."""
        self.seen_taken: set[int] = set()
        """The seats that were acquired after we first listed the Leases."""
        self._has_listed = False
        self._own_duration = own_duration
        self._members: Mapping[int, Entry] = {}
        self._listed_version = 0
        # By seat number, the last term for which we began to wait because its Lease was deleted or
        # reset. We wait only once for each.
        self._known_resets: dict[int, str] = {}

    def view(self, seat: int) -> View:
        if seat not in self.views:
            self.views[seat] = View(self._own_duration)
        return self.views[seat]

    def see(self, seat: int, record: Record | None, version: int, now: float) -> None:
        """Take in a version of a replica's own Lease. The caller has checked that it is new."""
        view = self.view(seat)
        last_duration = view.duration  # An outside edit may have made the last record's too long.
        last = view.see(record, version, now).before
        note = record.current_seat_note if record else None
        # Safety rule (shard 6): older-write-of-seat-starts-wait
        # Safety rule (shard 6): edited-claims-start-wait
        if note and last and note.written_on < last.version and note != last.current_seat_note:
            # This list of reserved shards was written before the version that we last saw, yet
            # differs from that version's. So someone has edited it or put an older write back, and
            # the holder may still be working on the shards that it really reserved.
            view.on_missed_reset(now, last_duration)
        elif record and last and _is_emptied(record) and not record.spec.is_same_write(last.spec):
            # A member may have claimed shards here, and an outside edit emptied the seat again,
            # without our seeing either.
            # Safety rule (shard 6): change-to-empty-seat-starts-wait
            view.on_missed_reset(now)
        claimed = self.masks.get(seat, 0)
        if record and record.is_held:
            if seat not in self.held:
                self.last_taken_at = now
                if self._has_listed:
                    self.seen_taken.add(seat)
            self.held[seat], self.masks[seat] = record, note.shards.mask if note else ALL
            self.silent_at[seat] = view.silent_at
        else:
            for each in (self.held, self.masks, self.free_at, self.silent_at):
                each.pop(seat, None)
        if last and claimed & ~self.masks.get(seat, 0):
            self._note_end_of_work(last)
        elif record and record.is_release and not last:
            self._note_end_of_work(record)
        if note:
            self.claims[seat] = note.shards
        else:
            self.claims.pop(seat, None)
        self._review(seat, now)

    def _note_end_of_work(self, seat: Record) -> None:
        times = (self.worked_until, seat.spec.renewed)
        self.worked_until = max(times, key=lambda text: parse_time(text) or 0)

    def see_members(self, members: Mapping[int, Entry], now: float) -> None:
        self._members, self.gone = members, set()
        for seat in members:
            self._review(seat, now)

    def on_listed(self, version: int, now: float) -> None:
        self._listed_version, self._has_listed = version, True
        self.see_members(self._members, now)

    def on_death(self, process: ProcessId) -> None:
        for view in self.views.values():
            view.on_death(process)
        self.free_at = {seat: self.views[seat].free_at for seat in self.held}

    def _review(self, seat: int, now: float) -> None:
        """Update `gone`, `free_at` and the wait after a reset, for one replica's Lease (its
        seat)."""
        view, entry = self.view(seat), self._members.get(seat)
        fate = self.fate(seat, entry) if entry else Fate.PRESENT
        if fate is Fate.PRESENT:
            self.gone.discard(seat)
        else:
            self.gone.add(seat)
        if entry and fate is Fate.RESET and self._known_resets.get(seat) != entry.term:
            # The seat may have been reset before this process started. Only the table then shows
            # that its member may still be working, and for how long.
            self._known_resets[seat] = entry.term
            # Safety rule (shard 6): table-reveals-unseen-deletion
            # Safety rule (shard 6): unseen-deletion-waits-duration-in-table
            view.on_missed_reset(now, entry.duration)
        if self.reset_ends_at <= now < view.reset_ends_at:
            self.masks_before_reset = dict(self.masks)
        self.reset_ends_at = max(self.reset_ends_at, view.reset_ends_at)
        if seat in self.held:
            # Safety rule (shard 6): no-fencing-before-expiry
            self.free_at[seat] = view.free_at

    def taken(self, own_seat: int, own: Entry, now: float) -> int:
        """The mask of the shards on which another member may be working.

        A member's shards stay reserved until its seat (its own Lease) is released, even if that has
        expired: a late renewal could still land.
        """
        shown = self.held.get(own_seat)
        # Safety rule (shard 6): no-start-soon-after-reset
        if now < self.reset_ends_at or shown is None or shown.term != own.term:
            return ALL
        taken = 0
        # Safety rule (shard 6): claims-count-until-seat-is-released
        for seat in self.held.keys() - {own_seat}:
            # Safety rule (shard 2): seat-without-claims-blocks-all-shards
            claim = self.claims.get(seat)
            if (
                claim is None
                # Safety rule (shard 8): no-start-beside-other-count
                or (claim.mask and claim.count != own.count)
            ):
                return ALL
            taken |= claim.mask
        return taken

    def free(self, now: float) -> Iterator[int]:
        """The numbers K of the Leases `NAME.seat-K` that can be acquired now, the lowest first."""
        return (seat for seat in range(MOST_SEATS) if self.is_free(seat, now))

    def is_free(self, seat: int, now: float) -> bool:
        view = self.views.get(seat)
        if seat in self.held or (view and view.observations and now < view.free_at):
            return False
        return seat not in self._members or self.removable_at(seat) <= now

    def removable_at(self, seat: int) -> float:
        """When this seat's member may be removed from the table that assigns shards.

        If its seat (its own Lease) was deleted or edited, its entry stays for a lease duration,
        since nothing else tells a newcomer to wait for that member's work.
        """
        # Safety rule (shard 6): entry-stays-during-wait-after-reset
        return self.views[seat].reset_ends_at if seat in self.gone else inf

    def fate(self, seat: int, entry: Entry) -> Fate:
        """Compare a member's entry in the table of shards with its seat (its own Lease) as of now.

        Its work is over only if that same Lease shows a release or a later term. Anything else in
        place of its term comes from a deletion, an outside edit or a restore.
        """
        view = self.view(seat)
        record = view.record
        if max(self._listed_version, view.version) < entry.token:
            return Fate.PRESENT
        if (
            not record
            # Safety rule (shard 6): new-uid-of-seat-starts-wait
            or record.uid != entry.uid
            # Safety rule (shard 6): emptied-seat-starts-wait
            or _is_emptied(record)
        ):
            return Fate.RESET
        if record.version < entry.token:  # An etcd restore has undone that term.
            return Fate.RESET
        if record.is_release:
            return Fate.ENDED
        note = record.current_seat_note
        if note is None or note.term == entry.term:
            return Fate.PRESENT
        # Safety rule (shard 6): earlier-term-in-seat-starts-wait
        return Fate.ENDED if note.written_on >= entry.token else Fate.RESET


def _is_emptied(record: Record) -> bool:
    return not (record.is_held or record.is_release)
