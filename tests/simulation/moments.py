"""The times at which a fault does the most harm."""

from enum import Enum, auto


class Moment(Enum):
    """A point in one process's life, which it reports with `World.reach`. Faults are aimed at
    these."""

    STARTED = auto()
    ACQUISITION_SENT = auto()
    RENEWAL_SENT = auto()
    RELEASE_SENT = auto()
    WRITE_COMMITTED = auto()
    TERM_BEGUN = auto()
    WORK_CANCELLED = auto()
    SAVE_MADE = auto()
    RUN_STARTED = auto()
    RESTORE_SENT = auto()
    DEATH_PROVEN = auto()
    INVITED = auto()
    ASK_SENT = auto()


OF_SAVES = [Moment.SAVE_MADE, Moment.RUN_STARTED, Moment.RESTORE_SENT]
OF_PROOFS = [Moment.DEATH_PROVEN]
OF_CHOICES = [Moment.INVITED, Moment.ASK_SENT]
OF_ELECTIONS = [moment for moment in Moment if moment not in OF_SAVES + OF_PROOFS + OF_CHOICES]
