"""Writes back saved data that the Lease has lost (rule 'save 7' in docs/protocol.md).

Every candidate keeps the last copy of each section that it saw, in `Saves.own`. When the Lease is
deleted, replaced by a manifest, or overwritten with an old export, those copies are all that is
left. A holder whose term goes on needs no help, because each renewal carries its copy. Everyone
else restores the data by a conditional write that acquires nothing. That write also makes a blank
Lease look held, which keeps a newcomer from starting beside the last holder.
"""

from collections.abc import Mapping
from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.lease.view import Observation, View
from aioleader._core.record import Record, Spec, TermAnnotation
from aioleader._core.saved import Saved, Section
from aioleader._core.timing import backoff

RECREATE_AFTER = 1.0
"""How long a deleted Lease is left absent. `kubectl replace --force` deletes it, waits until a
read finds nothing, and only then creates it again. If we were quicker, kubectl would fail
with AlreadyExists, or wait in vain."""
FOLLOWERS_DELAY = 0.25
"""Followers wait this many seconds before they write lost saved data back, so that the last holder
does it first. Only the last holder's data is sure to be the latest."""


class Restorer:
    def __init__(self, view: View, retry_period: float) -> None:
        self.missing: dict[Section, Saved] = {}
        """The saved data that we remember, for each section (checkpoints or schedule records) that
        the Lease has lost or shows an older version of."""
        self._view, self._retry_period = view, retry_period
        self._was_holder = False  # Whether we held the Lease when the data went missing.
        self._missing_since = self._deleted_at = self._retry_at = -inf
        self._tries = 0

    def see(
        self,
        observation: Observation,
        own: Mapping[Section, Saved],
        now: float,
        *,
        was_holder: bool,
    ) -> None:
        """Work out which of the saved data that we remember (`own`) the Lease has lost.

        Call this for each new version of the Lease, before `own` is updated from it.
        """
        record = observation.record or Record()
        if observation.before and not observation.record:
            self._deleted_at = now
        if not self.missing:
            self._missing_since, self._was_holder = now, was_holder
        self.missing = {
            section: own[section].as_restored()
            for section, shown in record.saved.items()
            if _may_replace(shown, own[section], record.version)
        }
        if now > self._retry_at + self._retry_period:
            self._tries = 0

    def due_at(self, now: float, *, work_runs: bool) -> float:
        """When to write lost saved data back to the Lease, or `inf` if there is none.

        `work_runs` says that the work of a term which we lost has not ended yet. A blank Lease is
        then made to look held even if no data is missing, so that no newcomer starts beside that
        work.
        """
        if not (self.missing or (work_runs and self._looks_free_too_soon(now))):
            return inf
        # Rule (save 7): deleted-lease-stays-absent-briefly
        recreate_at = -inf if self._view.record else self._deleted_at + RECREATE_AFTER
        delay = 0.0 if self._was_holder or work_runs else FOLLOWERS_DELAY
        return max(max(self._missing_since, recreate_at) + delay, self._retry_at)

    def _looks_free_too_soon(self, now: float) -> bool:
        """Whether a newcomer would take the Lease at once, while we wait for its last holder."""
        record = self._view.record or Record()
        return not (record.is_held or record.spec.renewed) and now < self._view.free_at

    def write(self, now: float) -> Record:
        """Return the Lease with the missing saved data put back.

        A blank Lease would hide the deletion from a process that has just started, and let it
        begin while the last holder still works. So it gets a term annotation that names no term.
        Every candidate then counts the Lease as held, and waits for the last holder's duration,
        which the annotation repeats. The spec of a Lease that exists is never changed.
        """
        # Back off, or a tool that keeps removing the data would make us write in a tight loop.
        self._tries += 1
        self._retry_at = now + backoff(self._tries, self._retry_period / 16, self._retry_period)
        # Safety rule (save 7): restore-is-no-release
        record = self._view.record or Record(Spec(holder=""))
        if self._looks_free_too_soon(now):
            record = attrs.evolve(
                record, term_annotation=TermAnnotation(duration=self._view.duration)
            )
        return attrs.evolve(record, saved={**record.saved, **self.missing})

    def restored_by(self, written: Record, shown: Record) -> list[m.SavesRestored]:
        """A notice for each section of lost saved data that our write `written` has put back.

        `shown` is the Lease as we now see it, which must have that data too.
        """
        return [
            m.SavesRestored(section, copy.sequence, self._was_holder)
            for section, copy in self.missing.items()
            if written.saved[section] == shown.saved[section] == copy
        ]


def _may_replace(shown: Saved, own: Saved, version: int) -> bool:
    """Whether our saved data `own` may replace the data `shown` in the Lease at `version`.

    A newcomer may have saved `shown` after our copy was lost, and we must not overwrite that. So we
    need proof that ours was saved later. A `written_on` above the Lease's own version proves
    nothing, since it comes from another store, or from before an etcd restore.
    """
    # Safety rule (save 7): absent-data-is-always-restored
    if shown.text is None:
        return own.sequence > 0
    return (
        shown.is_dated
        # Safety rule (save 7): restore-spares-saves-of-newcomer
        and shown.order < own.order
        and own.written_on <= version
    )
