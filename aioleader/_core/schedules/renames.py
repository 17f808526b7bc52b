"""Renaming a schedule's function skips no slot, and rolling the rename back repeats none.

This is rule 'schedule 8' in docs/protocol.md.

A schedule is recorded under its name, so a rename shows as a name with no record beside a record
with no schedule. `others` below are the records for which this replica has no schedule. They are
never changed: the two may be different schedules, and another replica may still run the other.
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
    """Make the first record for a schedule whose name has none in the Lease.

    `others` are the records for which this replica has no schedule. If exactly one of them has the
    same timetable, we take the schedule to be that one under a new name, and go on from its
    position. Otherwise it starts from `since`, which is when this replica first saw that it has no
    record. `led_until` is the last renewal of the Lease that this replica had seen by then.
    """
    rule = schedule.timetable.rule
    equal = {name: record for name, record in others.items() if schedule.has_timetable_of(record)}
    # Safety rule (schedule 8): rename-follows-latest-name
    sources = [name for name in equal if _is_latest_of_its_names(name, records, others)]
    unused = [name for name in sources if _is_unused(schedule, equal[name], min(led_until, since))]
    sources = [name for name in sources if name not in unused] or unused
    # Safety rule (schedule 8): renamed-schedule-keeps-position
    if len(sources) != 1:
        # If several records fit, we cannot tell which is ours. So start after the last slot that
        # any of them has started, to be sure that none runs twice.
        through = max([since, *(record.due for record in equal.values())])
        return Step(ScheduleRecord(rule=rule, through=through))
    name, source = sources[0], equal[sources[0]]
    through, dropped = source.through, None
    if name in unused:
        # The other schedule was probably deleted, so its overdue slots are not made up. We still
        # note its name: if this is a rename after all, a rollback then repeats no slot.
        through = max(through, since)
        dropped = Dropped(DropReason.UNUSED, source.through, through, count=0, other=name)
    elif source.attempt:
        dropped = Dropped(DropReason.LEFT_OPEN, source.due, source.due, count=0, other=name)
    renamed = Renamed(source=name, through=through)
    record = ScheduleRecord(rule=rule, through=through, renamed=renamed, paused=source.paused)
    return Step(record, dropped)


def _is_unused(schedule: Schedule, record: ScheduleRecord, led_until: int) -> bool:
    """Whether a leader left this record's slot overdue, and so cannot have had that schedule.

    Without this check, a daily schedule that is added today would make up the slots of one that
    was deleted last year. A slot that was late because there was no leader, or because of a long
    run or a slow shutdown, does not count as overdue.
    """
    if any(run.is_under_way for run in record.runs):
        return False  # That try may have been running until `led_until`.
    busy_until = max(
        record.succeeded, record.triggered_success.at if record.triggered_success else 0
    )
    next_try = record.retry_at or max(schedule.timetable.after(record.through), busy_until)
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
        # Take over the other name's last success too. With our own older one as `run.previous`,
        # the next run would cover the time of the skipped slots once more.
        is_unknown = other.succeeded and not other.previous
        previous = 0 if is_unknown else max(record.previous, other.previous)
        closed = record.without(slot) if (slot := record.open_slot) else record
        moved = attrs.evolve(closed, through=max(record.through, last), previous=previous)
        return Step(moved, Dropped(DropReason.RENAMED, skipped, last, count=0, other=other_name))
    return None


def with_latest_pause(
    record: ScheduleRecord, others: Mapping[str, ScheduleRecord]
) -> ScheduleRecord:
    """Return `record` paused or resumed like the name to which an operator last sent a request.

    `others` are the records of the schedule's other names. The id of that request is not copied, or
    earlier requests that are still queued for this name would pass for recorded.
    """
    latest = max([record, *others.values()], key=lambda each: each.request)
    return record if latest is record else attrs.evolve(record, paused=latest.paused)


def _finished_through(record: ScheduleRecord, *, at_most_once: bool) -> int:
    """The last slot that a renamed schedule need not run again under any other name.

    That is the last slot that succeeded in `record`, or with `attempts=1` the last that was
    started.
    """
    # Safety rule (schedule 8): single-attempt-holds-across-names
    if at_most_once:
        return record.due
    # An older aioleader (commit 1837843) records when a run last succeeded, but not its slot. That
    # slot was no later than that time. It may be the slot `due`, unless that still has tries open.
    is_closed = not record.attempt and record.succeeded >= record.due
    return record.previous or (record.due if is_closed else min(record.succeeded, record.due - 1))


def _other_names(name: str, records: Mapping[str, ScheduleRecord]) -> list[str]:
    """All other names that the schedule `name` has had, through any number of renames."""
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
    """Whether `name` has got furthest of all the names that its schedule has had.

    Each earlier rename has left a record behind, and a further rename must go on from the newest.
    On a tie, a name for which this replica has no schedule wins.
    """

    def progress(each: str) -> tuple[int, bool, bool, str]:
        return records[each].through, each in others, bool(records[each].renamed), each

    return name == max([name, *_other_names(name, records)], key=progress)
