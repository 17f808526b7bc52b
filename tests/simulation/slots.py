"""The promises of a schedule, checked against its stored records, its runs and its log lines.

It reads records as JSON and works out the slots by itself, so it shares no fault with the core.
A history has one schedule, which some replicas may know by another name.
"""

from collections import defaultdict
from math import inf

from tests.simulation.limits import Limit, Violation

NAMES = ["nightly", "renamed", "renamed again"]


class Slots:
    def __init__(self, judge):
        self._judge = judge
        self._records = {}  # The latest that were stored, by name.
        self._logged = defaultdict(list)  # By name, each span that a log line drops.
        self._finishers = defaultdict(set)  # By slot, the processes whose run of it finished.
        self._recorded = defaultdict(set)  # By slot, the names whose record has shown it finished.
        self._tries = defaultdict(dict)  # By slot and serial, the name that each try counts for.
        self._previous_may_be_unknown = False
        self._undone = []  # Each span whose progress an edit took back, with the limit for that.

    def logged(self, name, first, last):
        self._logged[name].append((first, last))

    def started(self, process, name, record, serial, *, is_recorded, attempts, now):
        """`serial` is that of the save which recorded this try."""
        due = record["due"]
        if not is_recorded:
            raise Violation("recorded first", f"the slot {due} starts, and is in no record")
        if self._recorded.get(due):
            self._broken(process, due, "no second run", "is recorded as finished")
        elif process in self._finishers.get(due, ()):
            self._broken(process, due, "no second run", f"was finished by {process} itself")
        self._tries[due][serial] = name
        # A rollback gives a slot that has not succeeded new tries, unless one is the most.
        counted = [each for each in self._tries[due].values() if attempts == 1 or each == name]
        if len(counted) > attempts:
            self._broken(process, due, "tries", f"gets more than {attempts}")
        retry = record.get("retry", {})
        if retry.get("attempt") == record["attempt"] - 1 and now < retry["at"]:
            raise Violation("pause", f"the slot {due} is tried again before {retry['at']}")
        self._check_previous(process, name, due, record.get("success", {}).get("due", 0))

    def _check_previous(self, process, name, due, previous):
        if previous and not self._finishers.get(previous):
            raise Violation("previous", f"the slot {due} follows {previous}, which never finished")
        if not previous and self._previous_may_be_unknown:
            return
        for slot, names in self._recorded.items():
            if name in names and previous < slot < due:
                self._broken(process, slot, "previous", f"has finished, and {due} does not know")

    def _broken(self, process, slot, check, how):
        limits = [limit for first, last, limit in self._undone if first <= slot <= last and limit]
        if process.monitor.true_term.displaced:
            limits.append(Limit.NEVER_SAW)  # Another may have begun beside it.
        if Limit.RECORD_REMOVED in limits:  # It is a new schedule, to which nothing was promised.
            self._judge.skip(Limit.RECORD_REMOVED, check)
        else:
            self._judge.excuse(next(iter(limits), None), check, f"the slot {slot} {how}")

    def cut_short_by_stop(self, due, serial):
        self._tries[due][serial] = None

    def finished(self, process, due):
        self._finishers[due].add(process)

    def finished_by_released_version(self, due):
        """It records only the time of a success, so that later runs may not know the slot."""
        self._finishers[due].add(None)
        self._previous_may_be_unknown = True

    def stored(self, records):
        before, self._records = self._records, dict(records)
        for name, record in records.items():
            # A new name has to go on from the name that has got furthest.
            last = before.get(name) or _closed(max(before.values(), key=_position, default=None))
            if last is None and self._undone:  # It starts afresh, and logs from when.
                self._judge.skip(self._undone[-1][-1], "no silent drop")
            if last is None or record == last:
                continue
            if record.get("succeeded", 0) not in (0, last.get("succeeded")):
                success = record.get("success", {})
                is_current = success.get("at") == record["succeeded"]
                self._on_success(name, success["due"] if is_current else record["due"])
            for slot in _left_behind(last, record):
                is_logged = any(first <= slot <= end for first, end in self._logged[name])
                if not is_logged and not self._finishers.get(slot):
                    raise Violation("no silent drop", f"the slot {slot} of {name} vanishes")

    def _on_success(self, name, slot):
        if not self._finishers.get(slot):
            raise Violation("no silent drop", f"the slot {slot} passes for finished, and is not")
        self._recorded[slot].add(name)

    def rewind(self, records, limit):
        """An edit has put `records` in the place of the latest, and `limit` excuses that."""
        before, self._records = self._records, dict(records)
        for name, last in before.items():
            if (record := records.get(name)) != last:
                first = min(_first_to_run(last), _first_to_run(record)) if record else -inf
                self._undone.append((first, last["through"], limit))


def _position(record):
    return record["through"]


def _closed(record):
    return record and {"every": record["every"], "through": record["through"]}


def _first_to_run(record):
    return record["due"] if record.get("attempt") else record["through"] + 1


def _left_behind(last, record):
    """The slots that could still have run after the record `last`, and cannot after `record`."""
    step = round(last["every"] * 1000)
    slots = set(range((last["through"] // step + 1) * step, record["through"] + 1, step))
    if last.get("attempt") and last["due"] <= record["through"]:
        slots.add(last["due"])
    return slots - {record["due"]} if record.get("attempt") else slots
