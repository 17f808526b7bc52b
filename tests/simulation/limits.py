"""What a judge may let pass, and the count of how often it did.

A judge never lets anything pass in silence. It calls `excuse` for harm that really happened, and
`skip` for a check that it cannot apply. Both name the limit in docs/guarantees.md that allows it,
and the summary of a search shows the counts.
"""

from collections import Counter
from enum import Enum


class Violation(AssertionError):
    def __init__(self, check, detail):
        super().__init__(f"{check}: {detail}")
        self.check = check


class Limit(Enum):
    """What no lease can promise: the limit's name in bold in the manual, and the exact case."""

    FROZEN = "Frozen process", "its work ran past the expiry, until it woke or was ended"
    SLOW_CLOCK = "Clock drift", "a slow clock used up the time that cancelled work has to end"
    NEVER_SAW = "Unseen holder", "an edit removed the claim, and the successor never saw it"
    FORGED_RELEASE = "Unseen holder", "an edit made the Lease look released"
    MISSED_RESET = "Missed edit", "the successor saw the claim, and then only who came next"
    RENEWALS_UNDONE = "Exported copy", "an edit put back the write that the successor saw last"
    RESTORE = "Restored etcd", "it took back writes, and the replicas could not tell"
    VERSION_REUSED = "Restored etcd", "a write met its version on another record"
    LOWER_TOKENS = "Another store", "a restore took the versions back, and the tokens with them"
    GO_TOOK = "Go replica", "it took a Lease that was deleted, blanked, shortened or given its name"
    GO_WROTE = "Go replica", "its release or takeover removed the claim"
    GO_LATE = "Go replica", "it worked on a write that had already expired"
    GO_NAMESAKE = "Shared identity", "it was seen once, with a shorter annotation, and removed"
    RESET_WITH_SAVES = "Lost copy", "no living replica had seen the save that an edit took back"
    NEWCOMER_FIRST = "Lost copy", "a process without that save took the Lease before it was back"
    EDIT_BELIEVED = "Old copy", "it came with further edits, or `aioleader state` had changed it"
    RECORD_REMOVED = "Removed record", "the schedule started afresh, as the operator asked"
    MIXED_PERIODS = "Different retry periods", "a favourite with no watch went on preempting"

    def __init__(self, heading, case):
        self.heading, self.case = heading, case

    def __str__(self):
        return f"{self.heading}: {self.case}"


class Excuses:
    """The base of each judge."""

    def __init__(self):
        self.strict = False  # Whether nothing is excused.
        self.excused = Counter()  # By limit.
        self.skipped = Counter()  # By check and limit.

    def excuse(self, limit, check, detail):
        """The promise `check` was broken. That is a violation, unless `limit` allows it."""
        if self.strict or not limit:
            raise Violation(check, detail)
        self.excused[limit] += 1

    def skip(self, limit, check):
        """`check` cannot be applied here because of `limit`. No harm is known to have come."""
        self.skipped[check, limit] += 1
