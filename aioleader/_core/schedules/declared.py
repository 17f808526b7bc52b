"""The schedules that a replica declares, and the records in the Lease that match none of them."""

from collections.abc import Iterable, Mapping
from typing import Any

from aioleader._core.schedules.record import ScheduleRecord


class Declared:
    """The names of a replica's schedules. All its planners share one instance.

    Each planner asks about the undeclared records after each save. The answers are worked out once
    for each version of the records, or the cost would grow with the square of their number.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = set(names)
        # The stored records from which the two caches below were built.
        self._stored: Mapping[str, Any] | None = None
        self._undeclared: dict[str, ScheduleRecord] = {}
        # For each schedule name, the names that it was renamed from or to.
        self._renames: dict[str, set[str]] = {}

    def add(self, name: str) -> None:
        self.names.add(name)
        self._stored = None

    def undeclared(self, stored: Mapping[str, Any]) -> Mapping[str, ScheduleRecord]:
        """The readable records in `stored` for which this replica declares no schedule.

        The result is cached for that very object, so the caller must never change `stored`.
        """
        if stored is not self._stored:
            self._stored, self._renames = stored, {}
            self._undeclared = decode_all(stored, stored.keys() - self.names)
            for name, record in self._undeclared.items():
                if record.renamed:
                    self._renames.setdefault(name, set()).add(record.renamed.source)
                    self._renames.setdefault(record.renamed.source, set()).add(name)
        return self._undeclared

    def linked_to(
        self, stored: Mapping[str, Any], name: str, record: ScheduleRecord
    ) -> dict[str, ScheduleRecord]:
        """The records that the schedule `name` has under its earlier or later names.

        `record` is its own record. Names that this replica also declares are left out.
        """
        undeclared = self.undeclared(stored)
        names = [*self._renames.get(name, ()), *([record.renamed.source] if record.renamed else [])]
        found: dict[str, ScheduleRecord] = {}
        for each in names:
            if each in undeclared and each not in found:
                found[each] = undeclared[each]
                names.extend(self._renames.get(each, ()))
        return found


def decode_all(stored: Mapping[str, Any], names: Iterable[str]) -> dict[str, ScheduleRecord]:
    return {name: each for name in sorted(names) if (each := ScheduleRecord.decode(stored[name]))}
