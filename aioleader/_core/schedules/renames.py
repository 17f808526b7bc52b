"""Schedule 8: renaming a schedule's function costs no slot, and its rollback repeats none.

A schedule is recorded under its name, so a rename shows only as a name with no mark beside a mark
with no schedule. `others` below are the marks for which this replica has no schedule. Those are
only ever read: the two may be different schedules, and another replica may still run the other.
"""

from collections.abc import Mapping

import attrs

from aioleader._core.schedules.mark import Mark, Renamed
from aioleader._core.schedules.schedule import Dropped, DropReason, Schedule, Step


def first_step(
    schedule: Schedule,
    marks: Mapping[str, Mark],
    others: Mapping[str, Mark],
    since: int,
    led_until: int,
) -> Step:
    """Give a name that has no mark its first. `since` is when this replica first missed that, and
    `led_until` is the last renewal that the Lease showed then."""
    rule = schedule.timetable.rule
    equal = {name: mark for name, mark in others.items() if schedule.has_timetable_of(mark)}
    # Safety rule (schedule 8): rename-follows-latest-name
    sources = [name for name in equal if _is_latest_of_its_names(name, marks, others)]
    unused = [name for name in sources if _is_unused(schedule, equal[name], min(led_until, since))]
    sources = [name for name in sources if name not in unused] or unused
    # Safety rule (schedule 8): renamed-schedule-keeps-position
    if len(sources) != 1:
        # Two functions may have been renamed at once, so make up no slot that either has started.
        through = max([since, *(mark.due for mark in equal.values())])
        return Step(Mark(rule=rule, through=through))
    name, source = sources[0], equal[sources[0]]
    through, dropped = source.through, None
    if name in unused:
        # The source is still noted. If this is a rename after all, its rollback repeats no slot.
        through = max(through, since)
        dropped = Dropped(DropReason.UNUSED, source.through, through, count=0, other=name)
    elif source.attempt:
        dropped = Dropped(DropReason.LEFT_OPEN, source.due, source.due, count=0, other=name)
    renamed = Renamed(source=name, through=through)
    return Step(Mark(rule=rule, through=through, renamed=renamed), dropped)


def _is_unused(schedule: Schedule, mark: Mark, led_until: int) -> bool:
    """Whether a leader has left this mark overdue, which shows that its schedule was dropped.

    Without this, a daily schedule that is added today would make up the slots of one that was
    dropped last year. A time with no leader, a long run and a slow shutdown do not count.
    """
    if mark.attempt and not mark.paused_until:
        return False  # Its try may have been running until then.
    next_try = mark.paused_until or max(schedule.timetable.after(mark.through), mark.succeeded)
    return next_try + schedule.too_late + schedule.grace < led_until


def skip_step(schedule: Schedule, name: str, mark: Mark, others: Mapping[str, Mark]) -> Step | None:
    """Move `mark` past the slots that the schedule has finished under its other names."""
    for other_name in _other_names(name, {**others, name: mark}):
        other = others[other_name]
        first = other.renamed.through + 1 if other.renamed else 0
        last = _finished_through(other, at_most_once=schedule.attempts == 1)
        # Safety rule (schedule 8): open-slot-finished-under-other-name-is-skipped
        if mark.attempt and first <= mark.due <= last:
            skipped = mark.due
        # Safety rule (schedule 8): slot-finished-under-other-name-is-skipped
        elif not mark.attempt and schedule.timetable.after(mark.through) <= last:
            skipped = schedule.timetable.after(mark.through)
        else:
            continue
        # With its own last success, the next run would cover the skipped slots once more.
        is_unknown = other.succeeded and not other.previous
        previous = 0 if is_unknown else max(mark.previous, other.previous)
        moved = attrs.evolve(mark.closed(), through=max(mark.through, last), previous=previous)
        return Step(moved, Dropped(DropReason.RENAMED, skipped, last, count=0, other=other_name))
    return None


def _finished_through(mark: Mark, *, at_most_once: bool) -> int:
    """The slots after this one have not succeeded, so a rollback makes them up."""
    # Safety rule (schedule 8): single-attempt-holds-across-names
    if at_most_once:
        return mark.due
    # A leader of commit 1837843 leaves no slot of its last success, but that was before both times.
    return mark.previous or min(mark.succeeded, mark.due - 1)


def _other_names(name: str, marks: Mapping[str, Mark]) -> list[str]:
    """Those that any chain of renames leads to from `name`, forwards or backwards."""
    links = [{new, mark.renamed.source} for new, mark in marks.items() if mark.renamed]
    found = [name]
    # Safety rule (schedule 8): chains-of-renames-are-followed
    for known in found:
        linked = {each for link in links if known in link for each in link if each in marks}
        found += sorted(linked.difference(found))
    return found[1:]


def _is_latest_of_its_names(
    name: str, marks: Mapping[str, Mark], others: Mapping[str, Mark]
) -> bool:
    """Earlier renames have left marks behind. Of all the names that one schedule has had, only the
    one that got furthest counts. On a tie, that is one which this replica has no schedule for."""

    def progress(each: str) -> tuple[int, bool, bool, str]:
        return marks[each].through, each in others, bool(marks[each].renamed), each

    return name == max([name, *_other_names(name, marks)], key=progress)
