"""A holder's saves (rules 'save 1' to 'save 6' in docs/protocol.md).

A save travels in a renewal, which is sent early for it. Saves that arrive while a write is in
flight wait, and then share the next one. A save is confirmed once the Lease shows its value.
"""

from collections.abc import Container, Mapping
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError, ContentRejectedError
from aioleader._core.record import Record
from aioleader._core.saved import (
    NOTHING_SAVED,
    Saved,
    Section,
    SizeTally,
    too_large,
    unreadable_message,
)

USUAL_GAP = 0.25
"""A holder that saves non-stop pauses for this many seconds in each retry period. Otherwise every
other writer, such as `aioleader resign`, would always meet a conflict. The gap is shorter with a
short retry period, and longer on a slow connection."""


class Saves:
    def __init__(self, retry_period: float, own: Mapping[Section, Saved] = NOTHING_SAVED) -> None:
        self.own = dict(own)
        """Our copy of the saved data, which `load` reads and each write of ours carries. While we
        hold the Lease, only a later copy replaces it. Otherwise someone who applied an old export
        of the Lease would undo confirmed saves."""
        self._last_shown = dict(self.own)
        self._waiting: list[m.Save] = []
        self._sent: list[m.Save] = []
        self._sent_as: dict[Section, Saved] = {}  # The saved data with the saves in flight applied.
        self._tallies: dict[Section, tuple[Saved, SizeTally]] = {}
        """For each section: the value of `own` when its size was counted, and that size with all of
        `_sent` and `_waiting` applied. Clear this whenever a save leaves those two lists."""
        self._failing_since: dict[m.Save, float] = {}  # When each save's write first failed.
        self._retry_at = -inf
        self._period = retry_period
        self._busy_since = -inf  # Since when we have saved without pausing for other writers.
        self._gap_ends = -inf  # When such a pause would end, if it began after the last save.
        # Whether we have saved non-stop for a retry period, and must pause.
        self._gap_is_due = False

    @property
    def due_at(self) -> float:
        """When to send a write for the saves that are waiting."""
        if not self._waiting:
            return inf
        # Rule (save 1): saves-leave-gap-for-other-writers
        return max(self._retry_at, self._gap_ends if self._gap_is_due else -inf)

    def add(self, save: m.Save) -> list[m.SaveAnswered]:
        """Queue `save`, or refuse it at once if it cannot be stored."""
        if error := self._check(save):
            return [m.SaveAnswered(save, error)]
        self._waiting.append(save)
        if save.section in self._tallies:
            self._tallies[save.section][1].set(save.key, save.value)
        return []

    def _check(self, save: m.Save) -> AioleaderError | None:
        section, own = save.section, self.own[save.section]
        if own.values is None:
            return BackendError(unreadable_message(section), refused=True)
        # A schedule that already has an entry may exceed the size limit, since the entry grows a
        # little as the schedule runs. If we refused to record a finished run, the next leader would
        # repeat it.
        if save.value is None or (section is Section.SCHEDULES and save.key in own.values):
            return None
        counted_from, tally = self._tallies.get(section, (None, None))
        if tally is None or counted_from != own:
            tally = SizeTally(section, _applied(own, section, self._sent + self._waiting))
            self._tallies[section] = own, tally
        return None if tally.has_room_for(save.key, save.value) else too_large(section, save.key)

    def send(self, now: float, written_on: int = 0) -> dict[Section, Saved]:
        """Return the data for the next renewal, with all the waiting saves applied.

        `written_on` is the version of the Lease that the renewal is conditional on.
        """
        self._sent, self._waiting = self._waiting, []
        sections = {save.section for save in self._sent}
        self._sent_as = {
            each: _applied(self.own[each], each, self._sent, written_on) for each in sections
        }
        if now >= self._gap_ends:
            self._busy_since = now
        # Safety rule (save 3): renewal-carries-own-saves
        return self.own | self._sent_as

    def carries_saves(self, record: Record) -> bool:
        """Whether `record` has the saves in flight.

        The answer stays true even after the term that made those saves is over. If the server keeps
        refusing them, they must still be taken out of the write, since the release waits for that
        write to finish.
        """
        return bool(self._sent_as) and self._shows_sent(record)

    def _shows_sent(self, record: Record) -> bool:
        return all(record.saved[section] == saved for section, saved in self._sent_as.items())

    def on_write_failed(
        self, error: BackendError, now: float, patience: float
    ) -> list[m.SaveAnswered]:
        """The write with the saves in flight failed. Returns the saves that fail for good.

        Those are all of them if the server refused their content, and otherwise those that have
        been failing for `patience` seconds. The others are sent again after a pause.
        """
        if not self._sent:
            return []
        since = self._failing_since = {
            save: self._failing_since.get(save, now) for save in self._sent
        }
        # Pause for as long as the saves have been failing, which doubles the pause each time.
        failing_for = now - min(since.values())
        self._retry_at = now + min(max(failing_for, self._period / 16), self._period)
        is_final = isinstance(error, ContentRejectedError)
        given_up = dict.fromkeys(
            save for save in self._sent if is_final or now >= since[save] + patience
        )
        if not given_up:
            return []
        rest = [save for save in self._sent + self._waiting if save not in given_up]
        self._sent, self._waiting, self._retry_at = [], [], -inf
        self._tallies.clear()
        # Check the size of the others again. A failed save may have been meant to free space.
        too_large_now = [answer for save in rest for answer in self.add(save)]
        # Safety rule (save 5): failed-save-is-not-confirmed
        return [m.SaveAnswered(save, error) for save in given_up] + too_large_now

    def on_write_finished(
        self, confirmed_by: Record | None, now: float, round_trip: float
    ) -> list[m.SaveAnswered]:
        """The write in flight has finished. Returns the saves that it confirmed.

        `confirmed_by` is the Lease that shows the write, or `None` if it can no longer land.
        """
        if not self._sent_as:
            return []
        # `_sent` is empty if its saves failed for good. The write still counts as time spent
        # saving, so that a stream of refused saves also pauses for other writers.
        sent, shown = self._sent, confirmed_by and self._shows_sent(confirmed_by)
        self._sent, self._sent_as = [], {}
        self._tallies.clear()
        # Leave a gap in which another writer, such as `aioleader resign`, can read the Lease and
        # then write it without a conflict.
        gap = min(max(min(self._period / 10, USUAL_GAP), 3 * round_trip), self._period / 2)
        self._gap_ends, self._gap_is_due = now + gap, now + gap >= self._busy_since + self._period
        # Safety rule (save 1): conflict-confirms-no-save
        # Safety rule (save 1): write-without-value-confirms-no-save
        if not shown:
            # Rule (save 1): unconfirmed-save-is-sent-again
            self._waiting[:0] = sent
            return []
        self._failing_since, self._retry_at = {}, -inf
        return [m.SaveAnswered(save, None) for save in sent]

    def drop_all(self) -> None:
        """Forget all saves when their term is over, or they would be written in the next term."""
        # Safety rule (save 2): no-save-outlives-term
        self._waiting, self._sent, self._failing_since = [], [], {}
        self._tallies.clear()

    def see(
        self, record: Record | None, *, ours: bool, restoring: Container[Section] = ()
    ) -> list[m.SavesLost]:
        """Update our copy of the saved data from `record`.

        Returns a notice for each section whose sequence number fell, which means that saves were
        lost.

        We keep our own copy of the sections in `restoring`, which we are going to write back. If
        the Lease is `ours`, we also keep it unless the Lease has a later one.
        """
        if record and record.saved == self._last_shown == self.own:
            return []  # Nothing has changed, which is the usual case and worth a shortcut.
        lost = []
        for section, shown in (record or Record()).saved.items():
            last, own = self._last_shown[section], self.own[section]
            keeps_own = (
                # Safety rule (save 7): copy-is-kept-until-restored
                section in restoring
                # Safety rule (save 2): follower-adopts-stored-saves
                # Safety rule (save 3): holder-keeps-own-saves
                # Safety rule (save 3): holder-adopts-later-copy
                or (ours and not shown.supersedes(own))
            )
            self._last_shown[section] = shown
            if not keeps_own:
                self.own[section] = shown
            had = last.sequence if keeps_own else own.sequence
            if shown.sequence < had:
                lost.append(m.SavesLost(section, had, shown.sequence, kept=keeps_own))
        return lost


def _applied(saved: Saved, section: Section, saves: list[m.Save], written_on: int = 0) -> Saved:
    changes = ((save.key, save.value) for save in saves if save.section is section)
    return saved.changed(changes, written_on=written_on)
