"""What one process remembers of the checkpoint Leases, so that it can write them back.

These in-memory *copies* outlive terms. `kubectl delete lease --all` ends every replica's term as it
deletes the checkpoints, and the last owners then have the only copies. See rule 'shard 12' in
docs/protocol.md. A *stamp* is the token that a shard's owner writes into a checkpoint Lease.
"""

from collections.abc import Iterator

import attrs

from aioleader._core.record import Record
from aioleader._core.saved import NOTHING_SAVED, Saved, Section
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import ShardOrKey

Recency = tuple[bool, int, int]


def recency(record: Record, section: Section) -> Recency:
    """A sort key for checkpoint Leases, by when `section` was saved under any number of shards.

    The Lease's version cannot do that, since a new label or a write-back raises it too. But each
    owner writes its token into the Lease, and this *stamp* is above the stamps and sequence numbers
    of all earlier owners, and `aioleader state --set` raises the sequence number to the store's
    present version. Stamps from another store keep their order among themselves, and come before
    all of this store's.
    """
    stamp, sequence = record.owner_token or 0, record.saved[section].sequence
    # Safety rule (shard 12): stamps-order-checkpoints-first
    latest = max(stamp, sequence if sequence <= record.version else 0)
    return stamp <= record.version, latest, sequence


@attrs.define
class Copy:
    """What we remember of one section (checkpoints or schedule records) of a checkpoint Lease."""

    saved: Saved
    stamp: int | None
    version: int
    recency: Recency
    has_values: bool
    """Values that cannot be read count too, since a newer aioleader may have saved them."""
    is_own: bool
    """Whether this process wrote the owner's token in the Lease, and so has seen each save under
    that token. Otherwise we know the values only from listing the Leases, and may lack the saves of
    the last minute."""
    is_missing: bool = False
    """Whether the Lease was last seen without these values."""

    def replaces(self, stored: Record, section: Section) -> bool:
        """Whether these remembered values should be written over what the Lease holds now.

        If the Lease has no values at all, any replica writes back what it remembers. If it has
        other values, only the shard's last owner overwrites them, and only if they are older than
        its own. No other replica can be sure that it remembers the latest.
        """
        shown = stored.saved[section]
        if self.saved.text is None or shown == self.saved:
            return False
        if shown.text is None:
            # Safety rule (shard 12): copy-replaces-missing-values
            return True
        if not self.is_own:
            return False
        if stored.owner_token == self.stamp:
            # Safety rule (shard 12): copy-spares-own-later-values
            # Safety rule (shard 12): copy-replaces-own-older-values
            return shown.sequence < self.saved.sequence
        # An etcd restore lowers versions and tokens. Another owner's token then says nothing about
        # the order, and may well be a later owner's.
        # Safety rule (shard 12): copy-spares-other-owner-after-etcd-restore
        went_back = stored.version < max(self.version, stored.owner_token or 0)
        # Safety rule (shard 12): copy-replaces-values-of-earlier-owner
        return (
            not went_back
            # Safety rule (shard 12): copy-spares-values-of-later-owner
            and recency(stored, section) < self.recency
        )


class Copies:
    """What this process remembers of each checkpoint Lease, by shard or key.

    Checkpoints and schedule records are judged separately, since a Lease may lose only one of them.
    """

    def __init__(self, count: int) -> None:
        self.with_values: set[ShardOrKey] = set()
        """The shards and keys that have any saved values."""
        self.keys_with_values = 0
        self._count = count
        self._copies: dict[ShardOrKey, dict[Section, Copy]] = {}
        self._by_shard: dict[int | None, dict[ShardOrKey, None]] = {}  # Each is an ordered set.

    def __contains__(self, unit: ShardOrKey) -> bool:
        return unit in self._copies

    def __iter__(self) -> Iterator[ShardOrKey]:
        return iter(self._copies)

    def __len__(self) -> int:
        return len(self._copies)

    def see(self, unit: ShardOrKey, stored: Record | None, own_token: int | None = None) -> None:
        """Remember what the checkpoint Lease of a shard or key holds now.

        If it has lost values that we remember, keep those and mark them to be written back.
        """
        if stored is None and isinstance(unit, Key) and unit not in self.with_values:
            self.forget(unit)  # Keys come and go, so their empty Leases may be deleted for good.
            return
        if stored and unit not in self._copies:
            self._copies[unit] = {}
            self._by_shard.setdefault(unit.number_under(self._count), {})[unit] = None
        sections = self._copies.get(unit, {})
        for section in Section:
            copy = sections.get(section)
            # Safety rule (shard 12): schedule-records-are-written-back-too
            if copy and copy.replaces(stored or Record(), section):
                copy.is_missing = True
            elif stored:
                sections[section] = _copy_of(stored, section, copy, own_token)
        self._note_values(unit, any(copy.has_values for copy in sections.values()))

    def forget(self, unit: ShardOrKey) -> None:
        if self._copies.pop(unit, None):
            del self._by_shard[unit.number_under(self._count)][unit]
            self._note_values(unit, False)

    def _note_values(self, unit: ShardOrKey, has_values: bool) -> None:
        if isinstance(unit, Key):
            self.keys_with_values += has_values - (unit in self.with_values)
        (self.with_values.add if has_values else self.with_values.discard)(unit)

    def compact(self, unit: ShardOrKey) -> None:
        """Drop the parsed values of an idle shard or key, and keep their much smaller JSON text."""
        for copy in self._copies.get(unit, {}).values():
            if copy.saved.text is not None:
                copy.saved = Saved(copy.saved.text)

    def get(self, unit: ShardOrKey, section: Section) -> Copy | None:
        return self._copies[unit][section] if unit in self._copies else None

    def saved(self, unit: ShardOrKey) -> dict[Section, Saved]:
        sections = self._copies.get(unit, {})
        return NOTHING_SAVED | {section: copy.saved for section, copy in sections.items()}

    def stamp(self, unit: ShardOrKey) -> int:
        """The highest owner's token that we remember from this shard's or key's Lease, or 0.

        A token above the Lease's version came from another store, and is left out.
        """
        copies = self._copies.get(unit, {}).values()
        return max([0, *(c.stamp for c in copies if c.stamp and c.stamp <= c.version)])

    def missing(self, unit: ShardOrKey) -> list[Copy]:
        return [copy for copy in self._copies.get(unit, {}).values() if copy.is_missing]

    def is_own(self, unit: ShardOrKey) -> bool:
        return any(copy.is_own for copy in self._copies.get(unit, {}).values())

    def saved_in_shard(self, shard: int) -> list[ShardOrKey]:
        """Of the shard itself and its keys, those for which anything was ever saved."""
        # Safety rule (shard 15): keys-are-checked-with-their-shard
        units = self._by_shard.get(shard, {})
        return [
            unit
            for unit in units
            if any(copy.saved.text is not None for copy in self._copies[unit].values())
        ]


def _copy_of(stored: Record, section: Section, last: Copy | None, own_token: int | None) -> Copy:
    stamp, saved = stored.owner_token, stored.saved[section]
    is_own = stamp is not None and stamp in (
        own_token,
        last.stamp if last and last.is_own else None,
    )
    if last and (last.saved, last.stamp, last.version) == (saved, stamp, stored.version):
        # Most Leases have not changed since we last listed them, and need not be parsed again.
        last.is_own, last.is_missing = is_own, False
        return last
    return Copy(saved, stamp, stored.version, recency(stored, section), saved.values != {}, is_own)
