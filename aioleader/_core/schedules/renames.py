"""Schedule 8: renaming a schedule's function costs no slot, and its rollback repeats none.

A schedule is recorded under its name, so a rename shows as a name with no record beside a record
with no schedule. `others` below are the records for which this replica has no schedule. Those are
only ever read: the two may be different schedules, and another replica may still run the other.
"""

from collections.abc import Mapping

import attrs

from aioleader._core.schedules.record import Renamed, ScheduleRecord
from aioleader._core.schedules.schedule import Dropped, DropReason, Schedule, Step


def first_step(
    schedule: Schedule,
    records: Mapping[str, ScheduleRecord],
    others: Mapping[str, ScheduleRecord],
    since: int,
    led_until: int,
) -> Step:
    """Give a name that has no record its first. `since` is when this replica first missed that, and
    `led_until` is the last renewal that the Lease showed then."""
    rule = schedule.timetable.rule
    equal = {name: record for name, record in others.items() if schedule.has_timetable_of(record)}
    # Safety rule (schedule 8): rename-follows-latest-name
    sources = [name for name in equal if _is_latest_of_its_names(name, records, others)]
    unused = [name for name in sources if _is_unused(schedule, equal[name], min(led_until, since))]
    sources = [name for name in sources if name not in unused] or unused
    # Safety rule (schedule 8): renamed-schedule-keeps-position
    if len(sources) != 1:
        # Two functions may have been renamed at once, so make up no slot that either has started.
        through = max([since, *(record.due for record in equal.values())])
        return Step(ScheduleRecord(rule=rule, through=through))
    name, source = sources[0], equal[sources[0]]
    through, dropped = source.through, None
    if name in unused:
        # The source is still noted. If this is a rename after all, its rollback repeats no slot.
        through = max(through, since)
        dropped = Dropped(DropReason.UNUSED, source.through, through, count=0, other=name)
    elif source.attempt:
        dropped = Dropped(DropReason.LEFT_OPEN, source.due, source.due, count=0, other=name)
    renamed = Renamed(source=name, through=through)
    return Step(ScheduleRecord(rule=rule, through=through, renamed=renamed), dropped)


def _is_unused(schedule: Schedule, record: ScheduleRecord, led_until: int) -> bool:
    """Whether a leader has left this record overdue, which shows that its schedule was dropped.

    Without this, a daily schedule that is added today would make up the slots of one that was
    dropped last year. A time with no leader, a long run and a slow shutdown do not count.
    """
    if record.attempt and not record.paused_until:
        return False  # Its try may have been running until then.
    next_try = record.paused_until or max(
        schedule.timetable.after(record.through), record.succeeded
    )
    return next_try + schedule.too_late + schedule.grace < led_until


def skip_step(
    schedule: Schedule, name: str, record: ScheduleRecord, others: Mapping[str, ScheduleRecord]
) -> Step | None:
    """Move `record` past the slots that the schedule has finished under its other names."""
    for other_name in _other_names(name, {**others, name: record}):
        other = others[other_name]
        first = other.renamed.through + 1 if other.renamed else 0
        last = _finished_through(other, at_most_once=schedule.attempts == 1)
        # Safety rule (schedule 8): open-slot-finished-under-other-name-is-skipped
        if record.attempt and first <= record.due <= last:
            skipped = record.due
        # Safety rule (schedule 8): slot-finished-under-other-name-is-skipped
        elif not record.attempt and schedule.timetable.after(record.through) <= last:
            skipped = schedule.timetable.after(record.through)
        else:
            continue
        # With its own last success, the next run would cover the skipped slots once more.
        is_unknown = other.succeeded and not other.previous
        previous = 0 if is_unknown else max(record.previous, other.previous)
        moved = attrs.evolve(record.closed(), through=max(record.through, last), previous=previous)
        return Step(moved, Dropped(DropReason.RENAMED, skipped, last, count=0, other=other_name))
    return None


def _finished_through(record: ScheduleRecord, *, at_most_once: bool) -> int:
    """The slots after this one have not succeeded, so a rollback makes them up."""
    # Safety rule (schedule 8): single-attempt-holds-across-names
    if at_most_once:
        return record.due
    # A leader of commit 1837843 leaves no slot of its last success, but that was before both times.
    return record.previous or min(record.succeeded, record.due - 1)


def _other_names(name: str, records: Mapping[str, ScheduleRecord]) -> list[str]:
    """Those that any chain of renames leads to from `name`, forwards or backwards."""
    links = [{new, record.renamed.source} for new, record in records.items() if record.renamed]
    found = [name]
    # Safety rule (schedule 8): chains-of-renames-are-followed
    for known in found:
        linked = {each for link in links if known in link for each in link if each in records}
        found += sorted(linked.difference(found))
    return found[1:]


def _is_latest_of_its_names(
    name: str, records: Mapping[str, ScheduleRecord], others: Mapping[str, ScheduleRecord]
) -> bool:
    """Earlier renames leave records behind. Of all the names that one schedule has had, only the
    one that got furthest counts. On a tie, that is one which this replica has no schedule for."""

    def progress(each: str) -> tuple[int, bool, bool, str]:
        return records[each].through, each in others, bool(records[each].renamed), each

    return name == max([name, *_other_names(name, records)], key=progress)
