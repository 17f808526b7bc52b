"""The promises about saves, checked against what the store really held.

Each saved value is a dict whose `n` is its serial number, which rises through the whole history.
"""

from itertools import count

import attrs

from aioleader._core.record import Record, Spec, TermAnnotation
from aioleader._core.saved import Section
from tests.simulation.judge import is_go
from tests.simulation.limits import Limit, Violation
from tests.simulation.operators import RequestChecker
from tests.simulation.slots import Slots
from tests.simulation.store import OUTSIDE_EDITOR, commit_of


@attrs.define
class Damage:
    """Edits that took saves back, since the last write of a holder."""

    before: object  # The last commit before the first of them.
    edits: int = 0
    removals: list = attrs.Factory(list)  # The section of each `aioleader state` among them.


class SaveChecker:
    def __init__(self, world):
        self.slots = Slots(world.judge)
        self.requests = RequestChecker(self.slots)
        self.copies = []  # What someone may have exported from the Lease, and can apply again.
        self.damage = None
        self.marked_at = -1.0  # When a restore last marked a blank Lease as held.
        self._world, self._judge = world, world.judge
        self._serials = count(1)
        self._unlanded = {}  # The term that made each save, by its serial.
        self._ever_stored = []  # Unlike the store's log, it keeps what a restore takes back.
        # These three are by section and key.
        self._confirmed = {}  # The serial of the latest confirmed save.
        self._removed_at = {}  # That of the latest removal, by anyone.
        self._must_stay_away = {}  # That of a confirmed save which an operator has removed.
        self._fresh_removals = []  # The keys of those since the holder's last write.
        # Earlier saves may have been lost within this limit, even if they are confirmed later.
        self._excused_below, self._excused_by = 0, None
        self._began_without_records = None  # A term.
        self._removal = self._restorer = None  # Of the commit that is being made.
        self._last_write = self._last_gap = 0.0

    # What the processes do.

    def issue(self, true_term, section, key, removes):
        serial = next(self._serials)
        if removes:
            self._removed_at[section, key] = serial
        else:
            self._unlanded[serial] = true_term
        return serial

    def has_landed(self, serial):
        return serial not in self._unlanded

    def confirm(self, save, serial):
        if not self.has_landed(serial) and serial > self._latest_stored(save):
            raise Violation("confirmed save", f"#{serial} is confirmed, and was never stored")
        if serial > self._excused_below:
            self._confirmed[save.section, save.key] = serial
        else:
            self._judge.skip(self._excused_by, "confirmed save")

    def _latest_stored(self, save):
        """A save that shared its write with a later one of the same key is not stored itself."""
        stored = [_serial(saved, (save.section, save.key)) for saved in self._ever_stored]
        return max([*stored, self._removed_at.get((save.section, save.key), 0)])

    def loaded(self, true_term, saved):
        if missing := self._missing_from(saved):
            limit = (
                true_term.displaced and Limit.NEVER_SAW
            )  # Another has begun beside it, and saved.
            detail = f"{true_term.owner} does not read {_name(missing)}"
            self._judge.excuse(limit, "confirmed save", detail)

    # What happens in the store.

    def brings_a_save(self, record):
        return any(serial in self._unlanded for serial in _serials_in(record))

    def remove(self, section, keys):
        """Remove `keys` as `aioleader state` does."""
        store = self._world.store
        rest = store.record.saved[section].changed((key, None) for key in keys)
        self._removal = [(section, key) for key in keys]
        store.edit(saved={**store.record.saved, section: rest})

    def write_back(self, record, by):
        """Write lost saved data back (save 7). The judge takes this for an edit of metadata, so
        first check that it changes nothing else."""
        base = commit_of(record).record if record.uid else Record(Spec(holder=""))
        mark = record.term_annotation and TermAnnotation(duration=record.term_annotation.duration)
        claim = base.term_annotation or (None if base.spec.renewed else mark)
        if attrs.evolve(base, saved=record.saved, term_annotation=claim) != record:
            raise Violation("harmless restore", f"{by} changes more than the saved data")
        store = self._world.store
        stored = store.record or Record()
        can_land = (stored.uid, stored.version) == (base.uid, base.version)
        if can_land and stored.uid and stored is not base:
            self._judge.met_reused_version()
        self._world.note(by.name, "writes back its saved data")
        self._restorer = by
        result = store.write(record, OUTSIDE_EDITOR)
        self._restorer = None
        return result

    def committed(self, last, commit, written, by):
        if record := commit.record:
            self._ever_stored.append(record.saved)
            self.requests.committed(record, by)
        if self._restorer:
            self._on_written_back(last, record)
        elif by is OUTSIDE_EDITOR:
            self._on_edit(last, record)
        else:
            self._check_gap(last, commit)
            self._check_landing(last, commit, by)
            if self._judge.has_restored and written.uid and commit_of(written) is not last:
                self._write_off(record, Limit.VERSION_REUSED)
            self._on_write(last, record, by)

    def restored(self):
        self._write_off(self._world.store.record, Limit.RESTORE)

    def _on_write(self, last, record, by):
        """From a holder's write on, what it carries is what everyone goes by."""
        damage, missing = self.damage, self._missing_from(record.saved)
        if damage and is_go(by) and not all(each.text for each in record.saved.values()):
            # It cannot load or save, and an annotation that is absent can still be restored.
            damage.edits += 1
            return
        is_mended = damage and damage.before.record and damage.before.record.saved == record.saved
        if damage and not (is_mended or _knows_better(by, last.true_term)):
            self._write_off(record, self._why_lost(missing, by, last.record))
        elif missing:
            raise Violation("confirmed save", f"{by} writes the Lease without {_name(missing)}")
        for key, serial in self._must_stay_away.items():
            if 0 < _serial(record.saved, key) <= serial:
                raise Violation("removal", f"{by} brings back {_name([key])}")
        records, last_records = _records_in(record), last.record and _records_in(last.record)
        if damage:
            self.slots.rewind(records, self._excused_by)
        self.damage, self._fresh_removals = None, []
        if (
            records != last_records
            and last.true_term
            and last.true_term is self._began_without_records
        ):
            # A record has come back during this term, and the new one may not have built on it.
            self._judge.skip(Limit.NEWCOMER_FIRST, "no silent drop")
            self._began_without_records = None
            self.slots.rewind(records, Limit.NEWCOMER_FIRST)
        self.slots.stored(records)
        if not self.copies or self.copies[-1] != record.saved:
            self.copies.append(record.saved)

    def _why_lost(self, missing, writer, base):
        """The limit that lets `writer` hold the Lease without these saves, if there is one."""
        keepers = [
            each
            for each in self._world.replicas
            if each.alive and self._commits_shown_with(missing, each)
        ]
        if not keepers:
            return Limit.RESET_WITH_SAVES
        if writer not in keepers or not missing or not base:
            # `Copies` checks that the replicas with a copy wrote it back in time.
            return Limit.NEWCOMER_FIRST
        copies = [base.saved[section] for section, _ in missing]
        was_edited = any(each.text and not each.is_dated for each in copies)
        is_plain = not was_edited and self.damage.edits == 1 and not self._excused_by
        return None if is_plain else Limit.EDIT_BELIEVED

    def _commits_shown_with(self, keys, replica):
        """The commits in which `replica` was shown the last confirmed saves of all these keys."""
        shown = replica.monitor.copies.commits
        return [
            each for each in shown if set(keys).isdisjoint(self._missing_from(each.record.saved))
        ]

    def _on_written_back(self, last, record):
        before = last.record or Record()
        lost = set(self._missing_from(record.saved)) - set(self._missing_from(before.saved))
        self.damage = self.damage or Damage(last)
        if record.term_annotation != before.term_annotation:
            self.marked_at = self._world.now
        if any(before.saved[section].text for section, _ in lost):  # Else it overwrote nothing.
            # A restore goes by versions, which only a restored etcd can put out of order.
            self._write_off(record, self._judge.has_restored and Limit.RESTORE)
        if self._excused_by and _records_in(record) != _records_in(before):
            self._began_without_records = last.true_term

    def _on_edit(self, last, record):
        removal, self._removal = self._removal, None
        if not removal and not (record and last.record and record.saved == last.record.saved):
            self.damage = self.damage or Damage(last)
            while self._fresh_removals:  # The holder may never have seen them.
                self._must_stay_away.pop(self._fresh_removals.pop(), None)
                self._judge.skip(Limit.RESET_WITH_SAVES, "removal")
        if self.damage:
            self.damage.edits += 1
        for key in removal or ():
            self._removed_at[key] = next(self._serials)
            if not self.damage:
                self._must_stay_away[key] = self._confirmed.get(key, 0)
                self._fresh_removals.append(key)
        if removal and removal[0][0] is Section.SCHEDULES:
            self.slots.rewind({}, Limit.RECORD_REMOVED)
        if removal and self.damage:
            self.damage.removals.append(section := removal[0][0])
            if self.damage.removals.count(section) > 1:
                # They may lift an old copy's number past the holder's.
                self._write_off(record, Limit.EDIT_BELIEVED)

    def _write_off(self, record, limit):
        """What `record` lacks is lost for good, and what it brings back is back, within `limit`."""
        saved = (record or Record()).saved
        missing = self._missing_from(saved)
        if missing:
            self._judge.excuse(limit, "confirmed save", f"{_name(missing)} is lost")
        for key in missing:
            del self._confirmed[key]
        for key, serial in list(self._must_stay_away.items()):
            if 0 < _serial(saved, key) <= serial:
                self._judge.excuse(limit, "removal", f"{_name([key])} is back")
                del self._must_stay_away[key]
        self.damage = self.damage or Damage(self._world.store.head)
        self._excused_below, self._excused_by, self.copies = next(self._serials), limit, []

    def _missing_from(self, saved):
        return [
            key
            for key, serial in self._confirmed.items()
            if (_serial(saved, key) or self._removed_at.get(key, 0)) < serial
        ]

    def _check_landing(self, last, commit, by):
        for serial in _serials_in(commit.record) if self._unlanded else ():
            true_term = self._unlanded.pop(serial, None)
            if true_term and not (commit.true_term is last.true_term is true_term):
                limit = commit.true_term is true_term and self._judge.has_restored and Limit.RESTORE
                self._judge.excuse(limit, "late save", f"#{serial} of {by} lands outside its term")

    def _check_gap(self, last, commit):
        """Check that saves leave gaps. Another writer needs the Lease to stay unchanged between its
        read and its write."""
        now, true_term = self._world.now, commit.true_term
        if self._judge.sound_network and true_term:
            period = true_term.owner.timing.retry_period
            if true_term is not last.true_term or now - self._last_write >= period / 10:
                self._last_gap = now
            if now - self._last_gap > 1.1 * period:
                raise Violation(
                    "gap", f"{true_term.owner} has left none since {self._last_gap:.3f}"
                )
        self._last_write = now


def _knows_better(writer, true_term):
    """Whether `writer` has its own copy of the saves, to write over an outside edit."""
    return (
        bool(true_term)
        and true_term.owner is writer
        and bool(true_term.term)
        and not true_term.displaced
    )


def _serial(saved, key):
    section, name = key
    return (saved[section].values or {}).get(name, {"n": 0})["n"]


def _serials_in(record):
    return [
        value["n"] for saved in record.saved.values() for value in (saved.values or {}).values()
    ]


def _records_in(record):
    return record.saved[Section.SCHEDULES].values or {}


def _name(keys):
    return "the last confirmed save of " + " and ".join(name for _, name in keys)
