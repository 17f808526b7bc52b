"""What one candidate knows of the Lease, and when that lets it take over.

These are the follower's rules 2 to 4 in docs/protocol.md. Every wait counts from this process's
own sight of a change, so no decision compares two machines' clocks.
"""

from math import inf

from aioleader._core.record import Record


class View:
    def __init__(self, own_duration: int) -> None:
        self.record: Record | None = None
        self.sightings = 0
        self.changed_at = -inf
        self.replaced = False
        """Whether the last sighting showed that the Lease seen before it is gone."""
        self._version = 0
        self._own_duration = own_duration
        self._held_for: int | None = None
        self._free_at = -inf
        self._barrier = -inf  # A wait that no release shortens.

    @property
    def free_at(self) -> float:
        """From when on no holder that this candidate saw can still be working."""
        return max(self._free_at, self._barrier) if self.sightings else inf

    @property
    def duration(self) -> int:
        """The last holder's duration, or our own where we never saw a holder."""
        return self._held_for or self._own_duration

    def is_news(self, version: int, asked_after: int | None = None) -> bool:
        """Follower 2: only a higher version counts, or a read sent after the last sighting.

        Such a read wins even with a lower version, which is how a restored etcd shows.
        """
        return version > self._version or asked_after == self.sightings

    def see(self, record: Record | None, version: int, now: float) -> None:
        last, self.record = self.record, record
        self.sightings += 1
        went_back = 0 < version < self._version
        self._version = version or self._version  # A read that finds nothing has no version.
        self.replaced = last is not None and (
            record is None or record.uid != last.uid or record.version < last.version
        )
        if record != last:
            self.changed_at = now
        # A deletion may be the first sight, and a restore may follow a deletion.
        if self.replaced or (record is None and version) or (last is None and went_back):
            self._bar(now)
        if record is not None:
            self._judge(record, None if self.replaced else last, now)

    def _judge(self, record: Record, last: Record | None, now: float) -> None:
        if record.is_release:  # Follower 4.
            self._free_at = -inf
        elif last is None:  # Follower 3, as are the branches below.
            if record.is_held:
                self._wait_for(record, now)
        elif (record.spec, record.claim) != (last.spec, last.claim):
            if _wipes(record, last):
                self._bar(now)
            else:
                self._wait_for(record, now)

    def _wait_for(self, record: Record, now: float) -> None:
        self._held_for = record.longest_duration(unknown=self.duration)
        self._free_at = max(self._free_at, now + self._held_for)

    def _bar(self, now: float) -> None:
        """The holder's claim was wiped out. A newcomer who never saw it may take the Lease and
        release it while the holder still works, so a release proves nothing for a while."""
        self._barrier = max(self._barrier, self._free_at, now + self.duration)


def _wipes(record: Record, last: Record) -> bool:
    """Whether `record` tells a newcomer to wait less than `last` did, and is no new term."""
    term = record.claim and record.claim.term
    if term and term != (last.claim and last.claim.term):
        return False
    return _stated_wait(record) < _stated_wait(last)


def _stated_wait(record: Record) -> int:
    return record.longest_duration(unknown=0) if record.is_held else 0
