"""What one process has seen of all the seats: who claims what, and who is gone (shards 3 and 6).

Each seat is an ordinary Lease, so each has a `View`, with a follower's waits.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from math import inf

from aioleader._core.record import ProcessId, Record, ShardSet
from aioleader._core.shards.masks import ALL
from aioleader._core.shards.names import MOST_SEATS
from aioleader._core.shards.table import Entry
from aioleader._core.view import View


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
        self.wipe_ends_at = -inf
        """Until when a member whose seat was wiped may still be working, on any shard."""
        self.listed_version = 0
        self._own_duration = own_duration
        self._known_wipes: dict[int, str] = {}  # By seat, the term of the table's wiped member.

    def view(self, seat: int) -> View:
        if seat not in self.views:
            self.views[seat] = View(self._own_duration)
        return self.views[seat]

    def see(self, seat: int, record: Record | None, version: int, now: float) -> None:
        """The caller has checked that this is news."""
        view = self.view(seat)
        last = view.see(record, version, now).before
        note = record.current_seat_note if record else None
        if note and last and last.spec.renewed != note.renewed and note.written_on < last.version:
            # Shard 6: this write is older than the last sighting, so a hand has put it back.
            view.on_missed_wipe(now, last.longest_duration(unknown=0))
        elif record and last and _is_emptied(record) and not record.spec.is_same_write(last.spec):
            view.on_missed_wipe(now)  # It may hide a claim that we missed.
        self.wipe_ends_at = max(self.wipe_ends_at, view.wipe_ends_at)
        self.held.pop(seat, None)
        self.claims.pop(seat, None)
        if record and record.is_held:
            self.held[seat] = record
            if note:
                self.claims[seat] = note.shards

    def on_death(self, process: ProcessId) -> None:
        for view in self.views.values():
            view.on_death(process)

    def taken(self, own_seat: int, own: Entry, now: float) -> int:
        """Shard 3: the shards on which another member may be working.

        A claim stands until its seat is released, however old it is: a renewal could still land.
        """
        shown = self.held.get(own_seat)
        if now < self.wipe_ends_at or shown is None or shown.term != own.term:
            return ALL
        taken = 0
        for seat in self.held.keys() - {own_seat}:
            claim = self.claims.get(seat)
            if claim is None or (claim.mask and claim.count != own.count):  # Shard 8.
                return ALL
            taken |= claim.mask
        return taken

    def free(self, members: Mapping[int, Entry], now: float) -> Iterator[int]:
        """Shard 1: the seats that can be taken now, the lowest first."""
        return (seat for seat in range(MOST_SEATS) if self.is_free(seat, members, now))

    def is_free(self, seat: int, members: Mapping[int, Entry], now: float) -> bool:
        view = self.views.get(seat)
        if seat in self.held or (view and view.sightings and now < view.free_at):
            return False
        return seat not in members or self.struck_at(seat, members[seat]) <= now

    def note_wipes(self, members: Mapping[int, Entry], now: float) -> None:
        """Shard 6: the table tells of members whose seats were wiped before we saw them."""
        for seat, entry in members.items():
            if self._known_wipes.get(seat) != entry.term and self._fate(seat, entry) is Fate.WIPED:
                self._known_wipes[seat] = entry.term
                view = self.view(seat)
                view.on_missed_wipe(now, entry.duration)
                self.wipe_ends_at = max(self.wipe_ends_at, view.wipe_ends_at)

    def struck_at(self, seat: int, entry: Entry) -> float:
        """When this member may be struck from the table. Until then it warns newcomers."""
        return inf if self._fate(seat, entry) is Fate.PRESENT else self.view(seat).wipe_ends_at

    def _fate(self, seat: int, entry: Entry) -> Fate:
        view = self.views.get(seat)
        record = view.record if view else None
        if record is None:
            seen_at = max(self.listed_version, view.version if view else 0)
            return Fate.WIPED if seen_at >= entry.token else Fate.PRESENT
        if record.version <= entry.token:
            return Fate.PRESENT
        if record.uid != entry.uid or _is_emptied(record):
            return Fate.WIPED
        if record.is_release:
            return Fate.ENDED
        note = record.current_seat_note
        if note is None or note.term == entry.term:
            return Fate.PRESENT
        return Fate.ENDED if note.written_on >= entry.token else Fate.WIPED


def _is_emptied(record: Record) -> bool:
    return not (record.is_held or record.is_release)
