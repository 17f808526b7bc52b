"""Many Leases with one run of versions, consistent lists, and one watch."""

import attrs

from aioleader._core.record import Record
from aioleader._core.shards.checkpoints.metadata import has_label
from aioleader._core.shards.masks import describe as describe_mask
from aioleader._core.shards.names import LeaseNames
from aioleader._core.shards.table import Table, read_table
from aioleader._core.store import Listing
from tests.simulation.moments import Moment
from tests.simulation.store import OUTSIDE_EDITOR, Store, commit_of

NAMES = LeaseNames("x")
WATCHED = NAMES.watched
OPERATOR = "aioleader state"


@attrs.define(eq=False)
class Commit:
    """One state of one Lease. Each record that is handed out carries its commit in `source`."""

    name: str
    record: Record | None = None
    version: int = 0
    order: int = 0  # Unlike the version, it never goes back.
    true_term: object = None  # Whose claims a seat stands for.

    def __str__(self):
        record = self.record
        if record is None:
            return f"{self.name} v{self.version} is gone"
        head = f"{self.name} {record.uid} v{self.version}"
        if self.name == NAMES.table:
            return f"{head} {_describe_table(record.table)}"
        if is_checkpoint(self.name):
            texts = (each.text for each in record.saved.values() if each.text)
            return " ".join([head, f"stamp {record.owner_token}", *texts])
        note, spec = record.current_seat_note, record.spec
        claims = f"[{describe_mask(note.shards.mask)}] of {note.shards.count}" if note else "?"
        write = f" #{record.term_annotation.write}" if record.term_annotation else ""
        return f"{head} {spec.holder!r} {spec.duration}s{write} claims {claims}"


def _describe_table(text):
    table = read_table(text or "")
    if not isinstance(table, Table):
        return table.name
    flags = ("settled", "leaving", "stuck")
    members = [
        "/".join([f"{seat}@{entry.token}", *(flag for flag in flags if getattr(entry, flag))])
        for seat, entry in table.members.items()
    ]
    return f"{table.owners.hex(' ')}; {' '.join(members)}"


def is_checkpoint(name):
    return not WATCHED.covers(name)


class Lease(Store):
    """One of the Leases. It is read, written and edited as an election's is."""

    def __init__(self, world, name):
        super().__init__(world)
        self.name, self.head, self.log = name, Commit(name), []

    def overwrite(self, record):
        """Apply `record` as an outside edit, whatever the Lease holds."""
        self._commit(
            attrs.evolve(record, uid=self.record.uid if self.record else ""), OUTSIDE_EDITOR
        )

    def _commit(self, written, by):
        self._world.store.commit(self, written, by)


class Leases:
    def __init__(self, world):
        self.by_name = {}
        self.log = []
        self.watchers = []
        self.order = 0
        self._world = world

    def __getitem__(self, name):
        if name not in self.by_name:
            self.by_name[name] = Lease(self._world, name)
        return self.by_name[name]

    @property
    def version(self):
        return self.log[-1].version if self.log else 1

    @property
    def existing(self):
        return [lease for lease in self.by_name.values() if lease.record]

    @property
    def seats(self):
        return [each for each in self.existing if NAMES.seat_number(each.name) is not None]

    @property
    def table(self):
        return self[NAMES.table]

    @property
    def checkpoints(self):
        return [lease for lease in self.existing if is_checkpoint(lease.name)]

    def list(self, checkpoints=False):
        """The server selects checkpoint Leases by their label."""
        listed = [each for each in self.existing if is_checkpoint(each.name) == checkpoints]
        listed = [each for each in listed if has_label(each.record) or not checkpoints]
        return Listing({lease.name: lease.record for lease in listed}, self.version)

    def commit(self, lease, written, by):
        world, last = self._world, lease.head
        self.order += 1
        version = self.version + 1 + int(world.random.random() * 3)  # Other objects use some.
        commit = lease.head = Commit(lease.name, None, version, self.order)
        if written:
            uid, source = written.uid or f"u{self.order}", {**written.source, "commit": commit}
            commit.record = attrs.evolve(written, uid=uid, version=version, source=source)
        self.log.append(commit)
        lease.log.append(commit)
        world.note("store", commit, "by", by)
        # After a restore, a write may meet its version on a record that its sender never saw.
        blind = by is not OUTSIDE_EDITOR and bool(written.uid) and commit_of(written) is not last
        if is_checkpoint(lease.name):
            world.save_checker.committed(last, commit, by, blind)
        else:
            if lease.name != NAMES.table:
                world.judge.committed(last, commit, by, blind)
            for watcher in self.watchers:
                watcher(commit)
        if by not in (OUTSIDE_EDITOR, OPERATOR):
            world.reach(Moment.WRITE_COMMITTED, by)

    def restore(self, commits_back):
        """Go back to a backup of etcd. Versions go back too, and so may come a second time."""
        keep = max(len(self.log) - commits_back, 0)
        self.log, undone = self.log[:keep], self.log[keep:]
        self.order += 1
        heads = {commit.name: commit for commit in self.log}
        for name, lease in self.by_name.items():
            lease.head = heads.get(name) or Commit(name)
        self._world.note("etcd", "is restored to version", self.version)
        self._world.judge.restored(undone)
        self._world.save_checker.restored(undone)
