"""The promises of a schedule, checked against its stored marks, its runs and its log lines.

It reads marks as JSON and works out the slots by itself, so that it shares no fault with the core.
"""

from collections import defaultdict

from tests.simulation.judge import Violation

SCHEDULE = "nightly"  # The name of the one schedule in a history.


class Slots:
    def __init__(self):
        self.logged = []  # The first and the last moment of each span that a log line drops.
        self.finishes = {}  # For each mark that was saved after a run had finished, that slot.
        self._mark = None  # The latest that was stored.
        # By slot. A serial is that of the mark which recorded the event.
        self._finished = {}  # Its serial.
        self._tries = defaultdict(dict)  # For each serial, whether the try counts.
        self._taken_back = set()  # The serials of marks that a hand removed or replaced.

    def started(self, mark, serial, is_recorded, attempts):
        if not is_recorded:
            raise Violation("recorded first", f"the slot {mark.due} starts, and is in no mark")
        if mark.due in self._finished:
            raise Violation("no second run", f"the slot {mark.due} is recorded as finished")
        if serial in self._taken_back:
            return  # Between its record and its start, so no later leader can know of this try.
        tries = self._tries[mark.due]
        tries[serial] = True
        if (len(tries) if attempts == 1 else sum(tries.values())) > attempts:
            raise Violation("tries", f"the slot {mark.due} gets more than {attempts}")

    def cut_short_by_stop(self, mark, serial):
        if serial not in self._taken_back:
            self._tries[mark.due][serial] = False

    def stored(self, mark):
        last, self._mark = self._mark, mark
        if not mark or mark == last:
            return
        if due := self.finishes.get(mark["n"]):
            self._finished.setdefault(due, mark["n"])
        for slot in _left_behind(last, mark) if last else ():
            is_logged = any(start <= slot <= end for start, end in self.logged)
            if not is_logged and slot not in self.finishes.values():
                raise Violation("no silent drop", f"the slot {slot} vanishes")

    def rewind(self, mark):
        """A hand has put the schedule back to `mark`. Say whether a finished slot is forgotten."""
        last, self._mark, serial = self._mark, mark, mark["n"] if mark else 0
        if last and last["n"] > serial:
            self._taken_back.add(last["n"])
        before = len(self._finished)
        self._finished = {due: n for due, n in self._finished.items() if n <= serial}
        for due, tries in self._tries.items():
            self._tries[due] = {n: counts for n, counts in tries.items() if n <= serial}
        return len(self._finished) < before


def _left_behind(last, mark):
    """The slots that could still have run after the mark `last`, and cannot after `mark`."""
    step = round(last["every"] * 1000)
    slots = set(range((last["through"] // step + 1) * step, mark["through"] + 1, step))
    if last.get("attempt") and last["due"] <= mark["through"]:
        slots.add(last["due"])
    return slots - {mark["due"]} if mark.get("attempt") else slots
