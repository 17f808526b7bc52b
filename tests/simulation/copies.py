"""The saved data that one replica has been shown, and its duty to write that back (save 7)."""

from math import inf

from aioleader._core.record import Record
from aioleader._core.saved import NOTHING_SAVED, Section
from tests.simulation.limits import Violation
from tests.simulation.store import commit_of

LEFT_ABSENT = 1.0  # `kubectl replace --force` has to find the Lease gone, before it creates it.
LATEST = 1.3  # By when even a follower has begun to write a deleted Lease back.


class Copies:
    def __init__(self, replica):
        self.commits = set()  # Every commit that the replica has been shown.
        self._replica = replica
        self._last_shown = dict(NOTHING_SAVED)  # The last copy of each section that there was.
        self._record = None
        self._due_at = {}  # When the replica must have written each missing section back.
        self._deleted_at = self._restored_at = -inf

    def shown(self, record):
        now, last, self._record = self._replica.clock, self._record, record
        if record:
            self.commits.add(commit_of(record))
        elif last:
            self._deleted_at = now
            self._due_at = dict.fromkeys(self._due_at, now + LATEST)
        for section, saved in (record or Record()).saved.items():
            if saved.text:
                self._last_shown[section] = saved
                self._due_at.pop(section, None)
            elif last and last.saved[section].text:
                self._due_at[section] = now + LATEST

    def claims(self, record):
        """The replica has decided on this acquisition, renewal or release."""
        for section in Section:
            if self._last_shown[section].text and not record.saved[section].text:
                self._fail(f"writes the Lease without the {section.contents} that it saw")
        self._due_at = {}

    def restores(self, record):
        now = self._restored_at = self._replica.clock
        if not record.uid and now < self._deleted_at + LEFT_ABSENT:
            raise Violation("left absent", f"{self._replica} gets in the way of kubectl")
        if any(record.saved[each].order < self._last_shown[each].order for each in Section):
            self._fail("restores an older copy than it saw")
        self._due_at = {}

    def check_time(self, wake_at):
        """Call this after each step in which the replica has no term, whose renewals would do."""
        due_at = min(self._due_at.values(), default=inf)
        if wake_at > max(due_at, self._restored_at + self._replica.timing.retry_period) + 1e-6:
            self._fail("has a copy of what the Lease has lost, and does not write it back")

    def _fail(self, detail):
        raise Violation("written back", f"{self._replica} {detail}")
