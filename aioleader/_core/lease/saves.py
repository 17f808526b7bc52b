"""A holder's saves: which wait, which are on their way, and what it writes (saves 1 to 6)."""

from collections.abc import Container, Mapping
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError
from aioleader._core.record import Record
from aioleader._core.saved import NOTHING_SAVED, Saved, Section, too_large, unreadable_message

USUAL_GAP = 0.25
"""Save 1: the seconds for which a run of saves pauses in each retry period, so that another writer
gets through. The gap is shorter with a short retry period, and longer on a slow link."""
BAD_CONTENT = (400, 413, 422)
"""The statuses after which a save is given up at once, as another try would get the same. A 403
is not among them, because an API server that is starting refuses everyone for a moment."""


class Saves:
    def __init__(self, retry_period: float, own: Mapping[Section, Saved] = NOTHING_SAVED) -> None:
        self.own = dict(own)
        """What `load` reads and what each write of ours carries. While the Lease is ours, only a
        later copy replaces it. Else a stale one that someone applied or restored would undo
        confirmed saves (save 3)."""
        self._last_shown = dict(self.own)
        self._waiting: list[m.Save] = []
        self._sent: list[m.Save] = []
        self._sent_as: dict[Section, Saved] = {}  # What the Lease shows if their write lands.
        self._failing_since: dict[m.Save, float] = {}  # For those whose write has failed.
        self._retry_at = -inf
        self._period = retry_period
        self._busy_since = -inf  # Since when saves have followed one another without a gap.
        self._gap_ends = -inf  # When a gap after the last of them would be over.
        self._gap_is_due = False  # Saves have run for a whole period, so the next must wait.

    @property
    def due_at(self) -> float:
        """When the waiting saves want a write."""
        if not self._waiting:
            return inf
        # Rule (save 1): saves-leave-gap-for-other-writers
        return max(self._retry_at, self._gap_ends if self._gap_is_due else -inf)

    def add(self, save: m.Save) -> list[m.SaveAnswered]:
        """Save 5: queue `save`, or refuse it before any write."""
        if error := self._check(save):
            return [m.SaveAnswered(save, error)]
        self._waiting.append(save)
        return []

    def _check(self, save: m.Save) -> AioleaderError | None:
        own = self.own[save.section]
        if own.values is None:
            return BackendError(unreadable_message(save.section), refused=True)
        # A record grows a little as its schedule runs. To refuse that would repeat a finished run.
        if save.value is None or (save.section is Section.SCHEDULES and save.key in own.values):
            return None
        after = _applied(own, save.section, [*self._sent, *self._waiting, save])
        fits = after.size <= save.section.size_limit
        return None if fits else too_large(save.section, save.key)

    def send(self, now: float, written_on: int = 0) -> dict[Section, Saved]:
        """Put all that waits into one renewal, which is conditional on the version `written_on`.
        Returns what that has to carry."""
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
        """Also those of a term that is over: while they are refused, no release can follow."""
        return bool(self._sent_as) and self._shows_sent(record)

    def _shows_sent(self, record: Record) -> bool:
        return all(record.saved[section] == saved for section, saved in self._sent_as.items())

    def on_write_failed(
        self, error: BackendError, now: float, patience: float
    ) -> list[m.SaveAnswered]:
        """Save 5: returns the saves that are given up, because the server refused their content
        or they have failed for `patience` seconds. The others are sent again after a pause."""
        if not self._sent:
            return []
        since = self._failing_since = {
            save: self._failing_since.get(save, now) for save in self._sent
        }
        failing_for = now - min(since.values())  # As a pause, it doubles from try to try.
        self._retry_at = now + min(max(failing_for, self._period / 16), self._period)
        is_final = error.status in BAD_CONTENT
        given_up = [save for save in self._sent if is_final or now >= since[save] + patience]
        if not given_up:
            return []
        rest = [save for save in self._sent + self._waiting if save not in given_up]
        self._sent, self._waiting, self._retry_at = [], [], -inf
        # The rest may have counted on room that those were to make.
        too_large_now = [settled for save in rest for settled in self.add(save)]
        # Safety rule (save 5): failed-save-is-not-confirmed
        return [m.SaveAnswered(save, error) for save in given_up] + too_large_now

    def on_write_settled(
        self, confirmed_by: Record | None, now: float, round_trip: float
    ) -> list[m.SaveAnswered]:
        """Save 1: the write in flight was confirmed by that record, or can no longer land."""
        if not self._sent_as:
            return []
        # If they were given up, the renewal in their place counts towards a gap all the same.
        sent, shown = self._sent, confirmed_by and self._shows_sent(confirmed_by)
        self._sent, self._sent_as = [], {}
        # Another writer reads and then writes, and needs the Lease to stand still in between.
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
        """The term is over. A save that was left here would be written in the next one."""
        # Safety rule (save 2): no-save-outlives-term
        self._waiting, self._sent, self._failing_since = [], [], {}

    def see(
        self, record: Record | None, *, ours: bool, restoring: Container[Section] = ()
    ) -> list[m.SavesLost]:
        """Take over what the Lease shows, unless our own copy is the better one.

        `ours` says that the claim in `record` is this candidate's, and `restoring` names the
        sections that it is going to write back (save 7).
        """
        if record and record.saved == self._last_shown == self.own:
            return []  # As at most renewals.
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
            if shown.sequence < had:  # Save 6.
                lost.append(m.SavesLost(section, had, shown.sequence, kept=keeps_own))
        return lost


def _applied(saved: Saved, section: Section, saves: list[m.Save], written_on: int = 0) -> Saved:
    changes = ((save.key, save.value) for save in saves if save.section is section)
    return saved.changed(changes, written_on=written_on)
