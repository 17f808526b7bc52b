"""The times at which a fault does the most harm."""

from enum import Enum, auto


class Moment(Enum):
    """Each comes to one process, by `World.reach`. A history aims faults at all that are here."""

    STARTED = auto()
    ACQUISITION_SENT = auto()
    RENEWAL_SENT = auto()
    RELEASE_SENT = auto()
    WRITE_COMMITTED = auto()
    TERM_BEGUN = auto()
    WORK_CANCELLED = auto()
