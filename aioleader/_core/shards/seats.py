"""What one process has seen of all the seats: who claims what, and who is gone (shards 3 and 6).

Each seat is an ordinary Lease, so each has a `View`, with a follower's waits.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from math import inf

from aioleader._core.lease.view import View
from aioleader._core.record import ProcessId, Record, ShardSet
from aioleader._core.shards.masks import ALL
from aioleader._core.shards.names import MOST_SEATS
from aioleader._core.shards.table import Entry


class Fate(Enum):
    """What has become of a member of the table."""

    PRESENT = auto()
    """Or else it is too early to tell."""
    ENDED = auto()
    """Its seat was released or taken in the proper way, so its work is over."""
    WIPED = auto()
    """A hand removed its claims. Its work goes on until it notices, or until its deadline."""


class Seats:
    def __init__(self, own_duration: int) -> None:
        self.views: dict[int, View] = {}
        self.held: dict[int, Record] = {}
        self.claims: dict[int, ShardSet] = {}
        """Of the held seats. One that is missing here does not say what it claims."""
        self.masks: dict[int, int] = {}
        """The shards that each held seat claims, whatever its count."""
        self.free_at: dict[int, float] = {}
        self.silent_at: dict[int, float] = {}
        """These two repeat the held seats' views. Every step asks, and most change one seat."""
        self.gone: set[int] = set()
        """The seats whose member in the table has ended, or was wiped."""
        self.reset_ends_at = -inf
        """Until when a member whose seat was wiped may still be working, on any shard."""
        self.masks_before_reset: dict[int, int] = {}
        """What was claimed when that wait began. Nobody has started on a later claim."""
        self._own_duration = own_duration
        self._members: Mapping[int, Entry] = {}
        self._listed_version = 0
        self._known_wipes: dict[int, str] = {}  # By seat, the term of the table's wiped member.

    def view(self, seat: int) -> View:
        if seat not in self.views:
            self.views[seat] = View(self._own_duration)
        return self.views[seat]

    def see(self, seat: int, record: Record | None, version: int, now: float) -> None:
        """The caller has checked that this is news."""
        view = self.view(seat)
        last_duration = view.duration  # Not the last record's own, which a hand may have mistyped.
        last = view.see(record, version, now).before
        note = record.current_seat_note if record else None
        # Safety rule (shard 6): older-write-of-seat-starts-wait
        # Safety rule (shard 6): edited-claims-start-wait
        if note and last and note.written_on < last.version and note != last.current_seat_note:
            # Shard 6: no write since the last sighting has these claims, so a hand put them there.
            view.on_missed_reset(now, last_duration)
        elif record and last and _is_emptied(record) and not record.spec.is_same_write(last.spec):
            # Safety rule (shard 6): change-to-empty-seat-starts-wait
            view.on_missed_reset(now)  # It may hide a claim that we missed.
        if record and record.is_held:
            self.held[seat], self.masks[seat] = record, note.shards.mask if note else ALL
            self.silent_at[seat] = view.silent_at
        else:
            for each in (self.held, self.masks, self.free_at, self.silent_at):
                each.pop(seat, None)
        if note:
            self.claims[seat] = note.shards
        else:
            self.claims.pop(seat, None)
        self._review(seat, now)

    def see_members(self, members: Mapping[int, Entry], now: float) -> None:
        self._members, self.gone = members, set()
        for seat in members:
            self._review(seat, now)

    def on_listed(self, version: int, now: float) -> None:
        self._listed_version = version
        self.see_members(self._members, now)

    def on_death(self, process: ProcessId) -> None:
        for view in self.views.values():
            view.on_death(process)
        self.free_at = {seat: self.views[seat].free_at for seat in self.held}

    def _review(self, seat: int, now: float) -> None:
        view, entry = self.view(seat), self._members.get(seat)
        fate = self.fate(seat, entry) if entry else Fate.PRESENT
        if fate is Fate.PRESENT:
            self.gone.discard(seat)
        else:
            self.gone.add(seat)
        if entry and fate is Fate.WIPED and self._known_wipes.get(seat) != entry.term:
            # Shard 6: the table tells of members whose seats were wiped before we saw them.
            self._known_wipes[seat] = entry.term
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
        """Shard 3: the shards on which another member may be working.

        A claim stands until its seat is released, however old it is: a renewal could still land.
        """
        shown = self.held.get(own_seat)
        # Safety rule (shard 6): no-start-soon-after-reset
        if now < self.reset_ends_at or shown is None or shown.term != own.term:
            return ALL
        taken = 0
        # Safety rule (shard 6): claims-stand-until-seat-is-released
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
        """Shard 1: the seats that can be taken now, the lowest first."""
        return (seat for seat in range(MOST_SEATS) if self.is_free(seat, now))

    def is_free(self, seat: int, now: float) -> bool:
        view = self.views.get(seat)
        if seat in self.held or (view and view.observations and now < view.free_at):
            return False
        return seat not in self._members or self.struck_at(seat) <= now

    def struck_at(self, seat: int) -> float:
        """When this seat's member may be struck from the table.

        The entry of a wiped one stays for the wait, since it alone tells a newcomer of the wipe.
        """
        # Safety rule (shard 6): entry-stays-during-wait-after-reset
        return self.views[seat].reset_ends_at if seat in self.gone else inf

    def fate(self, seat: int, entry: Entry) -> Fate:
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
            return Fate.WIPED
        if record.version < entry.token:  # A restore has undone that term.
            return Fate.WIPED
        if record.is_release:
            return Fate.ENDED
        note = record.current_seat_note
        if note is None or note.term == entry.term:
            return Fate.PRESENT
        # Safety rule (shard 6): earlier-term-in-seat-starts-wait
        return Fate.ENDED if note.written_on >= entry.token else Fate.WIPED


def _is_emptied(record: Record) -> bool:
    return not (record.is_held or record.is_release)
