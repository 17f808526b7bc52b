"""One call of `leader(key=...)`. It imitates `aioleader/_election/lock.py` and `lock_store.py`."""

from functools import partial
from math import inf

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign
from aioleader._core.lock import LockHistory, LockMachine
from aioleader._core.runner import Runner
from tests.simulation.knowledge import Knowledge, looks_released
from tests.simulation.limits import Violation
from tests.simulation.monitor import Monitor
from tests.simulation.scripted import ScriptedReplica
from tests.simulation.store import commit_of
from tests.simulation.work import Work


def is_release(record):
    return looks_released(record) and not record.term_annotation


def deleted_state(commit):
    """The Lease as it was when `commit` deleted it, or `None` if `commit` is no deletion."""
    return None if commit.record else commit.replaces


class LockKnowledge(Knowledge):
    """What a call has to wait for. A deletion is no reason if all it knows of it is a release."""

    def __init__(self, process, world, keyed, earlier):
        super().__init__(process, world)
        self.seen_since = None  # When this process first saw `record`, also in an earlier call.
        self._keyed, self._earlier = keyed, earlier
        self.deleted = None  # What the event that it is being shown says was deleted.
        self._last_existing = None
        self._until_by_uid = {}  # For Leases that are gone, and were not known to be released.
        if (
            earlier and not earlier._process.tokens
        ):  # It saw resets as a waiter, and they still count.
            self._reset_until = max([earlier._reset_until, *earlier._until_by_uid.values()])

    @property
    def awaited(self):
        return super().awaited + [None for end in self._until_by_uid.values() if self._now < end]

    @property
    def _now(self):
        return self._world.now + 1e-6

    def show(self, record, version, asked_after):
        last, earlier, now = self.record, self._earlier, self._world.now
        is_newer = super().show(record, version, asked_after)
        if self.record != last:
            self.seen_since = now
        if is_newer and self.observations == 1 and earlier and record and record == earlier.record:
            self.seen_since = earlier.seen_since
            waited = now - self.seen_since
            self._claimed_until = {by: end - waited for by, end in self._claimed_until.items()}
        if deleted := self._keyed and self.deleted:
            if not is_release(deleted):
                self._until_by_uid[deleted.uid] = self._world.now + self._shortest
            elif self._until_by_uid.pop(deleted.uid, None) and self.record is None:
                self._claimed_until = {}
        self.deleted = None
        return is_newer

    def _note_reasons_to_wait(self, last, record, version):
        gone = last or (None if self.deleted else self._last_existing)
        is_gone = last.uid != record.uid if last and record else not record and (last or version)
        went_back = 0 < version < self._version
        if self._keyed and is_gone and (gone or self.deleted) and not went_back:
            if gone and not is_release(gone):
                end = self._world.now + max(self._shortest, self._last_holders)
                self._until_by_uid[gone.uid] = max([end, *self._claimed_until.values()])
            last, version = None, 0  # So that the base class sees no deletion.
        self._last_existing = record or self._last_existing
        true_term = record and commit_of(record).true_term
        if true_term and true_term.owner is self._process:
            self._until_by_uid = {}
        super()._note_reasons_to_wait(last, record, version)


class Caller(ScriptedReplica):
    """It holds the lock for `hold` seconds, and deletes the Lease `delete_after` seconds later."""

    def __init__(self, world, name, timing, *more, earlier=None, timeout=inf, keyed=True):
        self.history = earlier.history if earlier else LockHistory()
        self._known_earlier = earlier and earlier.last_knowledge
        self.hold, self.delete_after = inf, inf
        self.events_show_lease = True  # They do not on a backend that polls.
        self.gave_up = False
        self._timeout, self._keyed, self._has_watch = timeout, keyed, False
        super().__init__(world, name, timing, *more)
        self._runner = Runner(self.machine, host=self, terms=self.work)
        self.work.on_term = lambda jobs: world.after(self.hold, self.stop)
        self.on_step = self._after_step
        world.after(timeout, self.tick)

    def _assemble(self, world, timing):
        seed = world.random.getrandbits(64)
        self.campaign = Campaign(self.identity, None, timing, seed, deletable=self._keyed)
        deadline = self.clock + self._timeout
        self.machine = LockMachine("lock", self.campaign, self.history, self._timeout, deadline)
        self.monitor = Monitor(world, self)
        self.monitor.knowledge = LockKnowledge(self, world, self._keyed, self._known_earlier)
        self.work = Work(self)

    @property
    def last_knowledge(self):
        """That of the process's latest call that was shown anything."""
        return (
            self.monitor.knowledge if self.monitor.knowledge.observations else self._known_earlier
        )

    def _after_step(self):
        if self.machine.watched and not self._has_watch:
            self._has_watch = True
            self.world.after(0.02, self._open_watch_since, self.machine.watched.since)
        is_waiting = not (self.tokens or self.was_asked_to_go)
        if is_waiting and self.machine.gives_up_at(self.now()) <= self.clock:
            self.gave_up = self.was_asked_to_go = True
            self.world.after(0, self.stop)
        if self.campaign.finished:
            self.machine.update_history(self.clock)
            if release := self.machine.release_to_delete:
                delete = partial(self._delete, release)
                self.world.after(self.delete_after, self.link.call, delete, lambda _: None)

    def _delete(self, release):
        store = self.world.store
        stored = store.record
        # Safety rule (lock 2): deletion-is-conditional
        if not stored or (stored.uid, stored.version) != (release.uid, release.version):
            return
        if not self.world.judge.has_restored and not (self._keyed and is_release(stored)):
            raise Violation("harmless deletion", f"{self} deletes a Lease that it must not")
        self.world.note(self.name, "deletes its release")
        store.delete()

    # The watch opens only when the machine asks for it, and from the version that it names.

    def _open_watch(self, cache_lag=0):
        if self._has_watch:
            super()._open_watch(cache_lag)

    def _open_watch_since(self, version):
        if not (version and self.events_show_lease):
            self._open_watch()
            return
        self._watching = self._may_watch
        self._feed(m.Watching(self._may_watch))
        for commit in self.world.store.log:
            if commit.version > version:
                self._on_commit(commit)

    def _on_event(self, commit):
        self._heard_at = self.clock
        deleted = deleted_state(commit) if self.events_show_lease else None
        self.monitor.knowledge.deleted = deleted
        self.monitor.shown(commit.record, commit.version)
        self._step(m.Watched(commit.record, commit.version, deleted=deleted))
