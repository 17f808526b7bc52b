"""What one process remembers of the checkpoint Leases, so that it can put them back (shard 12).

The copies outlive terms. `kubectl delete lease --all` ends every seat's term together with the
checkpoints, and the last owners then have the only copies.
"""

import attrs

from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section
from aioleader._core.shards.names import Shard


def stamp_of(record: Record) -> int:
    """A token is the version of an earlier write. So a stamp above the Lease's own version comes
    from another store, as when the Lease was copied to a new cluster, and counts as none."""
    stamp = record.owner_token or 0
    return stamp if stamp <= record.version else 0


def recency(record: Record) -> tuple[bool, int, int]:
    """Puts checkpoints in the order in which they were saved, also those of different counts.

    The Lease's version cannot, since a new label or a write-back raises it too. But each owner's
    stamp is above the stamps and sequence numbers of all earlier owners, and `aioleader state
    --set` raises the sequence number to the store's present version. Stamps from another store
    keep their order among themselves, and come before all of this store's.
    """
    stamp, sequence = record.owner_token or 0, record.saved[Section.STATE].sequence
    # Safety rule (shard 12): stamps-order-checkpoints-first
    latest = max(stamp, sequence if sequence <= record.version else 0)
    return stamp <= record.version, latest, sequence


@attrs.define
class Copy:
    record: Record
    is_own: bool
    """Whether this process made the stamp, and so has seen each save under it. Any other copy
    comes from a list, and may lack the saves of the last minute."""
    is_missing: bool = False
    """Whether the Lease was last seen without these values."""

    @property
    def saved(self) -> Saved:
        return self.record.saved[Section.STATE]

    @property
    def has_values(self) -> bool:
        """Values that cannot be read count too, since a newer aioleader may have saved them."""
        return self.saved.values != {}

    def is_lacking_in(self, stored: Record) -> bool:
        """Whether this copy should be written over `stored`."""
        shown = stored.saved[Section.STATE]
        if self.saved.text is None or shown == self.saved:
            return False
        if shown.text is None:
            # Safety rule (shard 12): copy-replaces-missing-values
            return True
        if not self.is_own:
            return False
        if stored.owner_token == self.record.owner_token:
            # Safety rule (shard 12): copy-spares-own-later-values
            # Safety rule (shard 12): copy-replaces-own-older-values
            return shown.sequence < self.saved.sequence
        # An etcd restore lowers versions and tokens. Another's stamp then says nothing about order,
        # and may well be a later owner's.
        # Safety rule (shard 12): copy-spares-other-owner-after-etcd-restore
        went_back = stored.version < max(self.record.version, stored.owner_token or 0)
        # Safety rule (shard 12): copy-replaces-values-of-earlier-owner
        return (
            not went_back
            # Safety rule (shard 12): copy-spares-values-of-later-owner
            and recency(stored) < recency(self.record)
        )


class Copies(dict[Shard, Copy]):
    have_values = False
    """Whether there is anything to lose. It turns false only at a `recount`."""

    def see(self, shard: Shard, stored: Record | None, own_token: int | None = None) -> None:
        """Take in what a shard's Lease holds, unless the copy has to be written over that."""
        copy = self.get(shard)
        if copy and copy.is_lacking_in(stored or Record()):
            copy.is_missing = True
        elif stored:
            own_stamps = (own_token, copy.record.owner_token if copy and copy.is_own else None)
            is_own = stored.owner_token is not None and stored.owner_token in own_stamps
            self[shard] = Copy(attrs.evolve(stored, source={}), is_own)
            self.have_values = self.have_values or self[shard].has_values

    def recount(self) -> None:
        self.have_values = any(copy.has_values for copy in self.values())

    def saved(self, shard: Shard, section: Section = Section.STATE) -> Saved:
        return self[shard].record.saved[section] if shard in self else Saved()

    def stamp(self, shard: Shard) -> int:
        return stamp_of(self[shard].record) if shard in self else 0

    def is_missing(self, shard: Shard) -> bool:
        return shard in self and self[shard].is_missing

    def latest_of_other_counts(self, count: int) -> Shard | None:
        others = (each for each, copy in self.items() if each.count != count and copy.has_values)
        return max(others, key=lambda each: recency(self[each].record), default=None)

    def is_older(self, shard: Shard, other: Shard) -> bool:
        if other not in self:
            return False
        return (
            shard not in self
            # Safety rule (shard 13): own-checkpoints-may-be-outdated
            or recency(self[shard].record) < recency(self[other].record)
        )
