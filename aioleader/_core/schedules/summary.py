"""The times that reports and `aioleader state` show for a schedule's record."""

from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.schedules.timetable import Timetable


def times_of(record: ScheduleRecord, timetable: Timetable | None) -> dict[str, int]:
    """A schedule's times, such as its last and next run, keyed by `JobReport`'s field names.

    Each is in milliseconds since the epoch, or 0 if it is unknown.
    """
    history, triggered, next_run = record.history, record.triggered_success, 0
    latest, failure = history.running or history.last, history.failure
    if timetable and not record.paused:
        # While missed slots are made up, one of them can be waiting for its retry although the next
        # is already due. That next one does not count as late until the delay is over.
        next_run = max(timetable.after(record.through), record.retry_at)
    retries = [run.retry_at for run in record.runs if run.request or not record.paused]
    return {
        "last_run": latest.due if latest else record.due,
        "last_success": max(record.succeeded, triggered.at if triggered else 0),
        "next_run": next_run,
        "next_retry": min(filter(None, retries), default=0),
        "paused_since": record.paused,
        "running_since": history.running.started if history.running else 0,
        "last_failure": failure.started + failure.took if failure else 0,
    }
