"""What one replica has been shown of the seats. It decides what the judge may excuse."""

from aioleader._core.shards.masks import ALL
from tests.simulation.store import commit_of


def claimed_by(record, count):
    """The shards of `count` that `record` forbids to others."""
    if not (record and record.is_held):
        return 0
    note = record.current_seat_note
    if note and (note.shards.count == count or not note.shards.mask):
        return note.shards.mask
    return ALL


def is_weakened(record, duration):
    """Whether `record` would keep a newcomer waiting for less than `duration`."""
    return not (record and record.is_held and record.longest_duration(unknown=0) >= duration)


class Knowledge:
    def __init__(self, world):
        self.observations = 0
        self.latest = {}  # The record of each seat.
        self.saw_claim = {}  # By term: the shards that it was seen to claim.
        # By term: when the replica saw that an outside edit or a restore had changed its seat.
        self.saw_reset = {}
        self._world = world
        self._versions = {}
        self._seen_at = {}  # For each seat, the value of `observations` when it was last shown.
        self._held = {}  # For each seat, the last commit that belonged to a term.

    def show(self, name, record, version, asked_after=-1):
        """Show the replica a seat. It counts if it is newer, or comes from a list that was sent
        after that seat was last shown."""
        if version <= self._versions.get(name, 0) and asked_after < self._seen_at.get(name, 0):
            return
        self.observations += 1
        self.latest[name], self._versions[name] = record, version
        self._seen_at[name] = self.observations
        last = self._held.pop(name, None)
        if last and _shows_reset(record, last):
            self.saw_reset.setdefault(last.true_term, self._world.now)
        if record and (commit := commit_of(record)).true_term:
            self._held[name] = commit
            seen = self.saw_claim.get(commit.true_term, 0)
            self.saw_claim[commit.true_term] = seen | claimed_by(record, commit.true_term.count)


def _shows_reset(record, last):
    if record is None or record.uid != last.record.uid or record.version < last.version:
        return True
    if note := record.current_seat_note:
        return note != last.record.seat_note and note.written_on < last.version
    return not (record.is_held or record.is_release)
