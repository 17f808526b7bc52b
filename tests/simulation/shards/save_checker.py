"""The promises about the saves of shards and keys. Each save has a value that no other has."""

from collections import defaultdict, namedtuple
from math import inf

from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.shards.names import split_checkpoint_name
from tests.simulation.limits import Limit, Violation
from tests.simulation.shards.limits import ShardLimit
from tests.simulation.shards.store import OPERATOR
from tests.simulation.store import OUTSIDE_EDITOR

Owner = namedtuple("Owner", "lease process token")


def section_of(key):
    return Section.SCHEDULES if key == "s" else Section.STATE


def values_in(record):
    """The values of both sections, without the records of real schedules."""
    sections = [saved.values or {} for saved in (record or Record()).saved.values()]
    return {key: value for each in sections for key, value in each.items() if type(value) is int}


class SaveChecker:
    def __init__(self, world):
        self.confirmed = defaultdict(dict)  # For each Lease, the last value of each key.
        self._world = world
        self._values = 0
        self._first_written, self._last_written = {}, {}  # By value, in the store's order.
        self._versions, self._savers = {}, {}  # By value, those of its first write.
        # By `Owner`: the order of its first write, and the highest version that a confirmed save
        # has shown it.
        self._stamped_at, self._known = {}, defaultdict(int)
        # The rest are by Lease. An edit is a deletion too, and a restore counts as one as well.
        self._edited_at, self._restored_at = defaultdict(int), defaultdict(int)
        self._stamp_edited_at, self._cleared_at = defaultdict(int), defaultdict(int)
        self._cleared = defaultdict(set)  # The confirmed values that an operator removed.
        self._loaded = {}  # The highest token that has loaded since the last edit.
        self._unstamped = {}  # The last ownership that loaded, if it found no Lease.
        self._asked_at = {}  # By ownership, when it last asked to load.
        self._keepers = {}  # The last ownership that loaded.

    def new_value(self):
        self._values += 1
        return self._values

    # What happens in the store.

    def committed(self, last, commit, by, blind):
        name = commit.name
        if by is OPERATOR:
            confirmed = self.confirmed[name]
            for key in [key for key in confirmed if section_of(key) is Section.STATE]:
                self._cleared[name].add(confirmed.pop(key))
            self._cleared_at[name] = commit.order
            return
        if by is OUTSIDE_EDITOR or blind:
            self._edited(name, is_restore=blind)
        if by is OUTSIDE_EDITOR:
            if commit.record and last.record and commit.record.saved == last.record.saved:
                self._stamp_edited_at[name] = commit.order
            return
        owner = Owner(name, by, commit.record.owner_token)
        self._stamped_at.setdefault(owner, commit.order)
        if self._misses_a_restore(last, owner):
            self._edited_at[name] = self._restored_at[name] = max(self._edited_at[name], last.order)
        for value in values_in(commit.record).values():
            is_new = value not in self._first_written
            if is_new and owner.token < self._loaded.get(name, 0):
                # A key with no Lease has no stamp, so nothing stops a second owner.
                loader = self._unstamped.get(name)
                detail = f"{by} saves {value} after the next owner has loaded"
                self._world.judge.excuse(loader and loader.shared, "late save", detail)
            self._first_written.setdefault(value, commit.order)
            self._last_written[value] = commit.order
            self._versions.setdefault(value, commit.version)
            self._savers.setdefault(value, owner)

    def _misses_a_restore(self, last, owner):
        """Whether an owner from before a restore writes over another's owner annotation, once
        versions have caught up. It cannot tell that from a stale copy."""
        return (
            self._stamped_at[owner] < self._world.judge.restored_at
            and bool(last.record)
            and last.record.owner_token not in (None, owner.token)
            and last.version >= self._known[owner]
        )

    def restored(self, undone):
        for name in {*self._loaded, *(commit.name for commit in undone)}:
            self._forget_load(name, Limit.RESTORE)
        for commit in undone:
            self._edited(commit.name, is_restore=True)

    def _edited(self, name, is_restore):
        self._edited_at[name] = self._world.store.order
        if is_restore:
            self._restored_at[name] = self._world.store.order
        self._forget_load(name, Limit.RESTORE if is_restore else ShardLimit.STAMP_GONE)

    def _forget_load(self, name, limit):
        if self._loaded.pop(name, None):
            self._world.judge.skip(limit, "late save")

    def _lacking(self, name, values):
        """The confirmed values of that Lease for which `values` has nothing as new."""
        order = self._first_written
        confirmed = self.confirmed[name].items()
        return {k: v for k, v in confirmed if order.get(values.get(k), 0) < order[v]}

    # What happens in the replicas.

    def saved(self, ownership, key, value):
        if value not in self._first_written:
            raise Violation("confirmed save", f"{ownership} is told that {value} is stored")
        owner, name = _owner(ownership), ownership.lease
        self._known[owner] = max(self._known[owner], self._versions[value])
        if self._last_written[value] > self._cleared_at[name] or key == "s":
            confirmed, order = self.confirmed[name], self._first_written.get
            confirmed[key] = max(value, confirmed.get(key, value), key=order)

    def asks_to_load(self, ownership):
        self._asked_at[ownership] = self._world.store.order

    def _found_no_lease_at(self, ownership, values):
        """A key's load needs no stamp if its Lease was absent at some time during that load.
        Returns the last such time in the store's order, or `None`."""
        if type(ownership.unit) is int or values:
            return None
        store = self._world.store
        log = store[ownership.lease].log
        states = zip([None, *(commit.record for commit in log)], [*log, None], strict=True)
        ends = (end.order - 1 if end else store.order for record, end in states if not record)
        return max((end for end in ends if end >= self._asked_at[ownership]), default=None)

    def loaded(self, ownership, values):
        name, judge = ownership.lease, self._world.judge
        stored = self._world.store[name].record
        absent_at = self._found_no_lease_at(ownership, values)
        if judge.has_restored or self._edited_at[name] >= ownership.claimed_at:
            judge.skip(
                Limit.RESTORE if judge.has_restored else ShardLimit.STAMP_GONE, "stamp first"
            )
        elif absent_at is None and (not stored or (stored.owner_token or 0) < ownership.token):
            raise Violation("stamp first", f"{ownership} loads before it has stamped")
        else:
            self._loaded[name] = max(self._loaded.get(name, 0), ownership.token)
            self._unstamped[name] = None if absent_at is None else ownership
        self._check_other_counts(ownership)
        self._check_nothing_came_back(ownership, values)
        for key, value in self._lacking(name, values).items():
            detail = f"{ownership} loads {values}, though {key}={value} was confirmed"
            judge.excuse(self._limit(ownership, value, absent_at), "confirmed save", detail)
            del self.confirmed[name][key]  # Each loss counts once.
        self._keepers[name] = ownership

    def _check_nothing_came_back(self, ownership, values):
        name = ownership.lease
        back = self._cleared[name].intersection(values.values())
        if back and ownership.claimed_at > self._cleared_at[name]:
            # A replica that has yet to see the empty annotation knows only that it was deleted.
            limit = (
                ShardLimit.CLEAR_DELETED if self._edited_at[name] > self._cleared_at[name] else None
            )
            limit = limit or (self._world.judge.has_restored and Limit.RESTORE)
            self._world.judge.excuse(limit, "cleared for good", f"{ownership} loads {back}")
            self._cleared[name] -= back

    def _check_other_counts(self, ownership):
        """No load succeeds if another count has saved since this shard's Lease was last used."""
        name, judge, store = ownership.lease, self._world.judge, self._world.store
        used_at = max(
            [each.order for each in store[name].log if each.order < ownership.claimed_at],
            default=0,
        )
        for other, confirmed in self.confirmed.items():
            checkpoints = (v for key, v in confirmed.items() if section_of(key) is Section.STATE)
            saved_at = max(map(self._first_written.get, checkpoints), default=0)
            is_other_count = _count_of(other) != _count_of(name)
            if is_other_count and saved_at > max(used_at, self._cleared_at[name]):
                if judge.has_restored:
                    limit = Limit.RESTORE
                elif self._edited_at[other] or self._edited_at[name]:
                    limit = ShardLimit.OTHER_COUNT_DELETED
                else:
                    limit = judge.shared_counts
                judge.excuse(limit, "no silent reset", f"{ownership} loads, though {other} saved")
                return

    def _limit(self, ownership, value, absent_at):
        """The limit that let `ownership` load without `value`, if any."""
        name = ownership.lease
        keeper, written_at = self._keepers.get(name), self._last_written[value]
        if absent_at and self._first_written[value] <= absent_at < written_at:
            written_at = self._first_written[value]  # It was written back after the load looked.
        if self._restored_at[name] >= written_at:
            return Limit.RESTORE
        if self._edited_at[name] and self._came_after_a_later_stamp(name, value):
            return ShardLimit.STAMP_GONE
        if self._edited_at[name] < written_at:
            return self._is_overtaken(ownership, value) and ownership.shared
        if self._stamp_edited_at[name]:
            return ShardLimit.STAMP_EDITED
        if keeper and keeper.true_term.owner is ownership.true_term.owner:
            # It had the value itself, so only what another owner has written since may replace it.
            later = [owner for owner, at in self._stamped_at.items() if at > written_at]
            if all(each.process is keeper.true_term.owner for each in later if each.lease == name):
                return self._world.judge.has_restored and Limit.RESTORE
        # `handed_on` has checked every handover that came after the edit.
        is_between = keeper and keeper.handed_on and keeper.ended_at <= self._edited_at[name]
        return ShardLimit.BETWEEN_OWNERS if is_between else ShardLimit.OWNER_GONE

    def _came_after_a_later_stamp(self, name, value):
        """Whether that save got past a later owner, whose own values are then the current ones."""
        token, saved_at = self._savers[value].token, self._first_written[value]
        stamps = self._stamped_at.items()
        return any(by.lease == name and by.token > token and at < saved_at for by, at in stamps)

    def _is_overtaken(self, ownership, value):
        """Whether a second owner saved `value` after the write of the owner annotation, whose reply
        answers the load. Only a restore lets one with a lower token do that."""
        owner, saver = _owner(ownership), self._savers[value]
        return (
            saver != owner
            and self._stamped_at.get(owner, inf) < self._first_written[value]
            and (saver.token > owner.token or ownership.claimed_at < self._world.judge.restored_at)
        )

    def handed_on(self, ownership):
        """Its member has dropped the claim of its own accord, so the Lease has to be whole."""
        name, judge = ownership.lease, self._world.judge
        if self._keepers.get(name) is not ownership or self._edited_at[name] > ownership.ended_at:
            return
        if lacking := self._lacking(name, values_in(self._world.store[name].record)):
            limit = self._limit_on_write_back(ownership) or (
                ownership.true_term.owner.checkpoints_are_slow and ShardLimit.OWNER_GONE
            )
            if not limit:
                raise Violation("write-back", f"{ownership} is handed on without {lacking}")
            judge.skip(limit, "write-back")

    def _limit_on_write_back(self, keeper):
        if self._world.judge.has_restored:
            return Limit.RESTORE
        return ShardLimit.STAMP_EDITED if self._stamp_edited_at[keeper.lease] else keeper.shared

    def not_put_back(self):
        """The Leases that lack values which their last owner, who is alive, still has."""
        names = []
        for name, keeper in self._keepers.items():
            record = self._world.store[name].record
            is_last = not any(
                owner.lease == name and owner.token > keeper.token for owner in self._stamped_at
            )
            if keeper.true_term.owner.alive and is_last and self._lacking(name, values_in(record)):
                if limit := self._limit_on_write_back(keeper):
                    self._world.judge.skip(limit, "write-back")
                else:
                    names.append(name)
        return names


def _owner(ownership):
    return Owner(ownership.lease, ownership.true_term.owner, ownership.token)


def _count_of(lease):
    return split_checkpoint_name(lease)[1].count
