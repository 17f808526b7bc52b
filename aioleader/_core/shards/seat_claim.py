"""The note that a member's `Campaign` carries in each write of its seat (shard 2)."""

import attrs

from aioleader._core.record import FailingUnits, Record, SeatNote, ShardSet


@attrs.frozen
class SeatClaim:
    """The shards that a member claims. It is a `messages.Note`."""

    shards: ShardSet
    seen_pause: int = 0
    """The id of the last pause or resume of a schedule that this member has seen."""
    failing: FailingUnits | None = None

    def added_to(self, record: Record) -> Record:
        """Repeat the write's term and time, so that the claim counts for this write alone."""
        note = SeatNote(record.term or "", record.spec.renewed, record.version, self.shards)
        note = attrs.evolve(note, seen_pause=self.seen_pause, failing=self.failing)
        return attrs.evolve(record, seat_note=note)
