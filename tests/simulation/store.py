"""One Lease, kept by the rules of the API server, and the whole truth about its past."""

import attrs

from aioleader._core.record import Record
from aioleader._core.store import Conflict
from tests.simulation.moments import Moment

OUTSIDE_EDITOR = "an outside editor"
ANNOTATIONS = ("term_annotation", "resign", "saved", "process_note", "rank_note", "invitation")


@attrs.define(eq=False)
class Commit:
    """One state of the store. Each record that is handed out carries its commit in `source`."""

    record: Record | None
    version: int
    true_term: object = None  # Whose write the spec is, unless it is a release or an outside edit.
    sent: float = 0.0  # When that write was first sent.
    replaces: Record | None = None  # What the store held before.


def commit_of(record):
    return record.source["commit"]


class Store:
    def __init__(self, world):
        self.head = Commit(None, 0)
        self.log = [self.head]
        self.watchers = []
        self.refusal = None  # The error for any write that brings a new save, until then:
        self.refuses_until = 0.0
        self._world = world
        self._uids = 0

    @property
    def record(self):
        return self.head.record

    def read(self):
        return self.record

    def write(self, record, by):
        """A PUT. Without a uid it creates; with one it needs that uid and the latest version."""
        stored = self.record or Record()
        if (record.uid, record.version) != (stored.uid, stored.version):
            return Conflict.CONFLICT
        if self._world.now < self.refuses_until and self._world.save_checker.brings_a_save(record):
            return self.refusal
        # A write that changes nothing is no event.
        has_new_labels = record.source.get("metadata") != stored.source.get("metadata")
        if self.record is None or record != stored or has_new_labels:
            self._commit(record, by)
        return self.record

    def edit(self, **changes):
        """Change fields of the spec or our annotations, or some other label, as an outside edit."""
        if record := self.record:
            annotations = {key: changes.pop(key) for key in ANNOTATIONS if key in changes}
            spec = attrs.evolve(record.spec, **changes)
            self._commit(attrs.evolve(record, spec=spec, **annotations), OUTSIDE_EDITOR)

    def put_back(self, old, **more):
        """Apply the spec of the record `old` as an outside edit, with the annotations of its
        term."""
        self.edit(
            **attrs.asdict(old.spec),
            term_annotation=old.term_annotation,
            process_note=old.process_note,
            **more,
        )

    def delete(self):
        if self.record:
            self._commit(None, OUTSIDE_EDITOR)

    def restore(self, commits_back):
        """Go back to a backup of etcd. Versions go back too, and so may come a second time."""
        keep = max(len(self.log) - commits_back, 1)
        self.log, undone = self.log[:keep], self.log[keep:]
        self.head = self.log[-1]
        self._world.note("etcd", "is restored to", self.record)
        self._world.judge.restored(undone)
        self._world.save_checker.restored()

    def _commit(self, written, by):
        last = self.head
        # Other objects use up versions as well.
        commit = self.head = Commit(None, last.version + 1 + int(self._world.random.random() * 9))
        commit.replaces = last.record
        if written:
            self._uids += not written.uid
            uid, source = written.uid or f"u{self._uids}", {"commit": commit}
            commit.record = attrs.evolve(written, uid=uid, version=commit.version, source=source)
        self.log.append(commit)
        self._world.note("store", commit.record, "by", by)
        self._world.judge.committed(last, commit, written, by)
        self._world.save_checker.committed(last, commit, written, by)
        for watcher in self.watchers:
            watcher(commit)
        if by is not OUTSIDE_EDITOR:
            self._world.reach(Moment.WRITE_COMMITTED, by)
