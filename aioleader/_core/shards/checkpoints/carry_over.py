"""Where a shard's schedules go on after the number of shards (the *count*) has changed.

This is rule 'shard 14' in docs/protocol.md.

A new shard has keys from all the old shards. So unlike a checkpoint, whose meaning only the user
knows, a schedule's record can be worked out from the old shards' records. Mostly they have all
finished the same slot, and the new shards go on with the next. If the count changed while only some
had finished it, the slot is left open. The schedule's `attempts` then decides whether it runs
again, as after a crash.

A run that an operator triggered for an old shard is dropped, and reported. No new shard has the
same keys, and to run it on all of them would give most keys a run that nobody asked for.
"""

from collections import defaultdict

import attrs

from aioleader._core.saved import Saved, Section
from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.shards.checkpoints.copies import Copies, Copy, Recency
from aioleader._core.shards.keys import Key
from aioleader._core.shards.messages import SchedulesCarriedOver
from aioleader._core.shards.names import Shard


@attrs.frozen
class Progress:
    """How far one schedule had got on the old shards, before the number of shards changed."""

    furthest: ScheduleRecord
    """The record with the latest slot that any shard has started."""
    done_by_all: int
    """All the old shards have finished the slots up to this time."""
    last_to_succeed: ScheduleRecord
    """The record of the old shard whose last success is the oldest. The new shards take
    `run.previous` from it, so that their next run covers all that this shard has not done."""
    has_triggered_runs: bool


class CarryOver:
    def __init__(self, count: int, copies: Copies) -> None:
        self._count, self._copies = count, copies
        # The latest save of schedule records under another number of shards, and that number.
        self._latest: tuple[Recency, int] | None = None
        self._progress: dict[str, Progress] | None = None  # Worked out once for all the shards.

    def on_listed(self) -> None:
        sources = ((copy.recency, shard.count) for shard, copy in self._sources())
        self._latest, self._progress = max(sources, default=None), None

    def records_for(self, shard: Shard, own: Saved) -> tuple[Saved, SchedulesCarriedOver | None]:
        """The schedule records with which `shard` starts. They are its `own`, unless schedules have
        run under another number of shards since this shard last ran them."""
        copy = self._copies.get(shard, Section.SCHEDULES)
        if not self._latest or own.values is None or (copy and copy.recency >= self._latest[0]):
            return own, None
        count = self._latest[1]
        if self._progress is None:
            self._progress = self._summarize(count)
        records, unfinished = {}, []
        for name, progress in self._progress.items():
            record, done = progress.furthest, progress.done_by_all
            if own_record := ScheduleRecord.decode(own.values.get(name)):
                record, done = _furthest([record, own_record]), max(done, _done_until(own_record))
            # Safety rule (shard 14): slot-that-some-shard-missed-stays-open
            if done < record.due:
                record = attrs.evolve(record, attempt=record.attempt or 1)
                unfinished.append(name)
            else:
                record = attrs.evolve(record, attempt=0, spared=0, retry=None)
            oldest = progress.last_to_succeed
            is_open_slot = record.attempt and oldest.previous >= record.due
            records[name] = attrs.evolve(
                record,
                previous=0 if is_open_slot else oldest.previous,
                succeeded=oldest.succeeded,
                triggered_success=oldest.triggered_success,
                triggered=(),
                # An operator's trigger or cancel is for one shard, so the id of the last one that
                # took effect is not carried over from other shards.
                request=own_record.request if own_record else 0,
            )
        saved = own.changed((name, record.encode()) for name, record in records.items())
        dropped = tuple(name for name, each in self._progress.items() if each.has_triggered_runs)
        return saved, SchedulesCarriedOver(shard, count, tuple(unfinished), dropped)

    def _sources(self) -> list[tuple[Shard, Copy]]:
        """Each shard from another number of shards that has schedule records, with those
        records."""
        return [
            (unit, copy)
            for unit in self._copies
            if not isinstance(unit, Key) and unit.count != self._count
            if (copy := self._copies.get(unit, Section.SCHEDULES)) and copy.has_values
        ]

    def _summarize(self, latest_count: int) -> dict[str, Progress]:
        """How far each schedule has got under other numbers of shards, by the schedule's name.

        Only schedules that ran with `latest_count` shards are carried over, so that none which was
        removed comes back. Records from earlier numbers still tell which slots are done, in case
        the change to `latest_count` was rolled back before all of its shards had started.
        """
        found: dict[str, dict[int, list[ScheduleRecord]]] = defaultdict(lambda: defaultdict(list))
        for shard, copy in self._sources():
            for name, stored in (copy.saved.values or {}).items():
                if record := ScheduleRecord.decode(stored):
                    found[name][shard.count].append(record)
            self._copies.compact(shard)
        summary = {}
        for name, by_count in found.items():
            if latest := by_count.get(latest_count):
                complete = (each for count, each in by_count.items() if len(each) == count)
                summary[name] = Progress(
                    _furthest([record for each in by_count.values() for record in each]),
                    max((min(map(_done_until, each)) for each in complete), default=0),
                    min(latest, key=lambda record: record.previous),
                    any(record.triggered for record in latest),
                )
        return summary


def _furthest(records: list[ScheduleRecord]) -> ScheduleRecord:
    """The record that has started the latest slot. On a tie, the one with the most left to do."""
    # Safety rule (shard 14): no-finished-slot-starts-afresh
    return max(records, key=lambda record: (record.due, record.attempt, -record.through))


def _done_until(record: ScheduleRecord) -> int:
    return record.due - 1 if record.attempt else record.through
