"""The promises about a shard's saves. Each save has a value that no other has."""

from collections import defaultdict, namedtuple
from math import inf

from aioleader._core.saved import Section
from tests.simulation.judge import Limit, Violation
from tests.simulation.shards.store import NAMES
from tests.simulation.store import HAND

Owner = namedtuple("Owner", "lease process token")


def values_in(record):
    return (record and record.saved[Section.STATE].values) or {}


class Ledger:
    def __init__(self, world):
        self.confirmed = defaultdict(dict)  # For each Lease, the last value of each key.
        self._world = world
        self._values = 0
        self._first_written, self._last_written = {}, {}  # By value, in the store's order.
        self._versions, self._savers = {}, {}  # By value, those of its first write.
        # By `Owner`: the order of its first write, and the highest version that a confirmed save
        # has shown it.
        self._stamped_at, self._known = {}, defaultdict(int)
        self._edited_at = defaultdict(int)  # By Lease, as is the next.
        self._loaded = {}  # The highest token that has loaded since the last edit.

    def new_value(self):
        self._values += 1
        return self._values

    def committed(self, last, commit, by, blind):
        if by is HAND or blind:
            self._edited(commit.name)
        if by is HAND:
            return
        owner = Owner(commit.name, by, commit.record.owner_token)
        self._stamped_at.setdefault(owner, commit.order)
        if self._misses_a_restore(last, owner):
            self._edited_at[commit.name] = max(self._edited_at[commit.name], last.order)
        for value in values_in(commit.record).values():
            is_new = value not in self._first_written
            if is_new and owner.token < self._loaded.get(commit.name, 0):
                raise Violation("late save", f"{by} saves {value} after the next owner has loaded")
            self._first_written.setdefault(value, commit.order)
            self._last_written[value] = commit.order
            self._versions.setdefault(value, commit.version)
            self._savers.setdefault(value, owner)

    def _misses_a_restore(self, last, owner):
        """Whether an owner from before a restore writes over another's stamp, once versions have
        caught up. It cannot tell that from a stale copy."""
        return (
            self._stamped_at[owner] < self._world.judge.restored_at
            and bool(last.record)
            and last.record.owner_token not in (None, owner.token)
            and last.version >= self._known[owner]
        )

    def restored(self, undone):
        self._loaded = {}
        for commit in undone:
            self._edited(commit.name)

    def _edited(self, name):
        self._edited_at[name] = self._world.store.order
        self._loaded.pop(name, None)

    def saved(self, ownership, key, value):
        if value not in self._first_written:
            raise Violation("confirmed save", f"{ownership} is told that {value} is stored")
        owner = _owner(ownership)
        self._known[owner] = max(self._known[owner], self._versions[value])
        confirmed, order = self.confirmed[_lease_of(ownership)], self._first_written.get
        confirmed[key] = max(value, confirmed.get(key, value), key=order)

    def loaded(self, ownership, values):
        name = _lease_of(ownership)
        stored = self._world.store[name].record
        if self._edited_at[name] < ownership.claimed_at and not self._world.judge.has_restored:
            if not stored or stored.owner_token is None or stored.owner_token < ownership.token:
                raise Violation("stamp first", f"{ownership} loads before it has stamped")
            self._loaded[name] = max(self._loaded.get(name, 0), ownership.token)
        for key, value in self.confirmed[name].items():
            if self._first_written.get(values.get(key), 0) < self._first_written[value]:
                detail = f"{ownership} loads {values}, though {key}={value} was confirmed"
                self._world.judge.excuse(self._limit(ownership, value), "confirmed save", detail)

    def _limit(self, ownership, value):
        """The limit that let `ownership` load without `value`, if any."""
        if self._edited_at[_lease_of(ownership)] >= self._last_written[value]:
            return Limit.SAVES_WIPED
        return self._is_overtaken(ownership, value) and ownership.shared

    def _is_overtaken(self, ownership, value):
        """Whether a second owner saved `value` after the stamp, whose reply answers the load.
        Only a restore lets one with a lower token do that."""
        owner, saver = _owner(ownership), self._savers[value]
        return (
            saver != owner
            and self._stamped_at.get(owner, inf) < self._first_written[value]
            and (saver.token > owner.token or ownership.claimed_at < self._world.judge.restored_at)
        )


def _owner(ownership):
    return Owner(_lease_of(ownership), ownership.tenure.owner, ownership.token)


def _lease_of(ownership):
    return NAMES.checkpoint(ownership.shard, ownership.tenure.count)
