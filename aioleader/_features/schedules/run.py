"""What a scheduled function is given."""

from datetime import datetime

import attrs

from aioleader._runtime.terms.term import Term


@attrs.frozen(kw_only=True)
class ScheduledRun:
    """One try at one slot of a schedule, or at a run that was triggered.

    Attributes:
        due: The slot's time, with a fixed offset. It is the same in every try, on any replica.
        attempt: Which try this is, from 1, counted across leaders.
        term: The term that it runs in.
        previous: The `due` of the last run that succeeded, on any replica, or `None` if none is
            recorded. Triggered runs count too, but it is never later than `due`. A run that is
            triggered for a time before the last success gets `None`.
        triggered: Whether `trigger()` has asked for this run.
    """

    due: datetime
    attempt: int
    term: Term
    previous: datetime | None = None
    triggered: bool = False
