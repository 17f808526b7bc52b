"""The promises about saves, checked against what the store really held.

Each saved value is a dict whose `n` is its serial number, which rises through the whole history.
"""

from collections import Counter
from itertools import count

from aioleader._core.saved import Section
from tests.simulation.limits import Limit, Violation
from tests.simulation.slots import SCHEDULE, Slots
from tests.simulation.store import HAND, commit_of


class Ledger:
    def __init__(self, world):
        self.slots = Slots()
        self.copies = []  # What a hand may have copied from the Lease, and can apply again.
        self._world, self._judge = world, world.judge
        self._serials = count(1)
        self._unlanded = {}  # The term that made each save, by its serial.
        self._ever_stored = []  # Unlike the store's log, it keeps what a restore takes back.
        # These three are by section and key.
        self._confirmed = {}  # The serial of the latest confirmed save.
        self._removed_at = {}  # That of the latest removal, by anyone.
        self._must_stay_away = {}  # That of a confirmed save which an operator has removed.
        self._void_below = 0  # Earlier saves were lost to a hand, even if they are confirmed later.
        self.damaged = False  # Whether a hand took saves back, and no process has written since.
        self._removals_since_damage = Counter()  # By section.
        self._removal = None  # The one that is being committed.
        self._last_write = self._last_gap = 0.0

    # What the processes do.

    def issue(self, tenure, section, key, removes):
        serial = next(self._serials)
        if removes:
            self._removed_at[section, key] = serial
        else:
            self._unlanded[serial] = tenure
        return serial

    def has_landed(self, serial):
        return serial not in self._unlanded

    def confirm(self, save, serial):
        if not self.has_landed(serial) and serial > self._latest_stored(save):
            raise Violation("confirmed save", f"#{serial} is confirmed, and was never stored")
        if serial > self._void_below:
            self._confirmed[save.section, save.key] = serial

    def _latest_stored(self, save):
        """A save that shared its write with a later one of the same key is not stored itself."""
        stored = [_serial(saved, (save.section, save.key)) for saved in self._ever_stored]
        return max([*stored, self._removed_at.get((save.section, save.key), 0)])

    def loaded(self, tenure, saved):
        if not tenure.displaced and (missing := self._missing_from(saved)):
            raise Violation("confirmed save", f"{tenure.owner} does not read {_name(missing)}")

    # What happens in the store.

    def brings_a_save(self, record):
        return any(serial in self._unlanded for serial in _serials_in(record))

    def remove(self, section, keys):
        """Remove `keys` as `aioleader state` does."""
        store = self._world.store
        rest = store.record.saved[section].changed((key, None) for key in keys)
        self._removal = [(section, key) for key in keys]
        store.edit(saved={**store.record.saved, section: rest})

    def committed(self, last, commit, written, by):
        if record := commit.record:
            self._ever_stored.append(record.saved)
        if by is HAND:
            self._on_edit(last.record, record)
            return
        self._check_gap(last, commit)
        self._check_landing(last, commit, by)
        if self._judge.has_restored and written.uid and commit_of(written) is not last:
            self._write_off(record)  # It met its version on another record.
        elif self.damaged and not _knows_better(by, last.tenure):
            self._write_off(record)
        elif missing := self._missing_from(record.saved):
            raise Violation("confirmed save", f"{by} writes the Lease without {_name(missing)}")
        for key, serial in self._must_stay_away.items():
            if 0 < _serial(record.saved, key) <= serial:
                raise Violation("removal", f"{by} brings back {_name([key])}")
        if self.damaged and self.slots.rewind(_mark_in(record)):
            self._judge.excuse(Limit.SAVES_WIPED, "confirmed save", "a finished slot is forgotten")
        self.damaged = False
        self._removals_since_damage.clear()
        self.slots.stored(_mark_in(record))
        if not self.copies or self.copies[-1] != record.saved:
            self.copies.append(record.saved)

    def restored(self):
        self._damage()
        self._write_off(self._world.store.record)

    def _on_edit(self, last, record):
        removal, self._removal = self._removal, None
        if not removal:
            if not record or not last or record.saved != last.saved:
                self._damage()
            return
        for key in removal:
            self._removed_at[key] = next(self._serials)
            if not self.damaged:
                self._must_stay_away[key] = self._confirmed.get(key, 0)
        if (Section.SCHEDULES, SCHEDULE) in removal:
            self.slots.rewind(None)  # It starts from now, as a new one.
        section = removal[0][0]
        self._removals_since_damage[section] += self.damaged
        if self._removals_since_damage[section] > 1:
            self._write_off(record)  # They may lift a stale copy's number past the holder's.

    def _damage(self):
        self.damaged, self._must_stay_away = True, {}

    def _write_off(self, record):
        """Nobody who could put back what a hand took has done so."""
        missing = self._missing_from(record.saved) if record else list(self._confirmed)
        if missing:
            self._judge.excuse(Limit.SAVES_WIPED, "confirmed save", f"{_name(missing)} is lost")
        for key in missing:
            del self._confirmed[key]
        self._void_below, self.copies, self.damaged = next(self._serials), [], True

    def _missing_from(self, saved):
        return [
            key
            for key, serial in self._confirmed.items()
            if (_serial(saved, key) or self._removed_at.get(key, 0)) < serial
        ]

    def _check_landing(self, last, commit, by):
        for serial in _serials_in(commit.record) if self._unlanded else ():
            if tenure := self._unlanded.pop(serial, None):
                in_turn = last.tenure is tenure or self._judge.has_restored
                if commit.tenure is not tenure or not in_turn:
                    raise Violation("late save", f"#{serial} of {by} lands outside its term")

    def _check_gap(self, last, commit):
        """Another writer needs the Lease to stand still between its read and its write."""
        now, tenure = self._world.now, commit.tenure
        if self._judge.sound_network and tenure:
            period = tenure.owner.timing.retry_period
            if tenure is not last.tenure or now - self._last_write >= period / 10:
                self._last_gap = now
            if now - self._last_gap > 1.1 * period:
                raise Violation("gap", f"{tenure.owner} has left none since {self._last_gap:.3f}")
        self._last_write = now


def _knows_better(writer, tenure):
    """Whether `writer` has its own copy of the saves, to write over a hand's."""
    return bool(tenure) and tenure.owner is writer and bool(tenure.term) and not tenure.displaced


def _serial(saved, key):
    section, name = key
    return (saved[section].values or {}).get(name, {"n": 0})["n"]


def _serials_in(record):
    return [
        value["n"] for saved in record.saved.values() for value in (saved.values or {}).values()
    ]


def _mark_in(record):
    return (record.saved[Section.SCHEDULES].values or {}).get(SCHEDULE)


def _name(keys):
    return "the last confirmed save of " + " and ".join(name for _, name in keys)
