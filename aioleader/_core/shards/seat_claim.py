"""What a replica publishes in each write of its own Lease (rule 'shard 2' in docs/protocol.md)."""

import attrs

from aioleader._core.record import FailingUnits, Record, SeatNote, ShardSet


@attrs.frozen
class SeatClaim:
    """The shards that a replica reserves in its seat, its own Lease. It is a `messages.Note`."""

    shards: ShardSet
    seen_pause: int = 0
    """The id of the last pause or resume of a schedule that this member has seen."""
    failing: FailingUnits | None = None

    def added_to(self, record: Record) -> Record:
        """Return the write `record` with our reserved shards in it.

        They are stored with the write's term and `renewTime`, so they count for this write alone.
        """
        note = SeatNote(record.term or "", record.spec.renewed, record.version, self.shards)
        note = attrs.evolve(note, seen_pause=self.seen_pause, failing=self.failing)
        return attrs.evolve(record, seat_note=note)
