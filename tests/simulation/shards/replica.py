"""A process that runs the real `Member`. It imitates `aioleader/shards/_driver.py`."""

from functools import partial
from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.preference import Preference
from aioleader._core.record import TABLE_FORMAT, Record
from aioleader._core.shards.member import Member, ShardOptions
from aioleader._core.shards.messages import ListCheckpoints
from aioleader._core.store import Listing
from tests.simulation.link import TIMEOUT
from tests.simulation.replica import SENT, Replica
from tests.simulation.shards.monitor import Monitor
from tests.simulation.shards.store import NAMES, is_checkpoint
from tests.simulation.shards.work import ShardWork

LIST_SENT = "a list is sent"  # One more `Moment`.
SLOW = 0.3  # The seconds after which an answer counts as slow.


class WatchConnection:
    """A real connection delivers its events in order, until it breaks. Here they are also lost,
    repeated and reordered, so only an event that follows all earlier ones carries versions."""

    def __init__(self):
        self._versions, self._sent, self._missing = {}, 0, set()

    def send(self, commit):
        """Return the event's number, and each Lease's version by the events so far."""
        self._versions[commit.name] = commit.version
        if commit.record is None:
            del self._versions[commit.name]
        self._sent += 1
        self._missing.add(self._sent)
        return self._sent, dict(self._versions)

    def receive(self, number):
        """Return whether all earlier events have arrived."""
        self._missing.discard(number)
        return all(each > number for each in self._missing)


class ShardReplica(Replica):
    def __init__(
        self, world, name, timing, count, settle, has_check=False, has_versions=False, **options
    ):
        self._has_versions = has_versions  # Whether its watch reports them, as on Kubernetes.
        self._connection = WatchConnection()
        self._preference = Preference(has_check=has_check)
        self.options = ShardOptions(NAMES, count, settle)
        self.lists_lost_until = 0.0  # They are the heaviest requests, and a server may shed them.
        self.table_format = TABLE_FORMAT  # What its seat says that it reads.
        self._asked = {}  # When each open request for checkpoints was sent, by its `id()`.
        self._trouble_at = -inf  # When one of them last failed or was slow.
        super().__init__(world, name, timing, **options)

    def _assemble(self, world, timing):
        seed = world.random.getrandbits(64)
        self.campaign = Member(self.identity, None, timing, seed, self.options, self._preference)
        self.monitor = Monitor(world, self)
        self.work = ShardWork(self)

    def tell(self, event):
        self._feed(event)

    @property
    def checkpoints_are_slow(self):
        """Whether its requests for checkpoints have lately failed or taken long."""
        now = self.world.now
        is_waiting = any(now > sent + SLOW for sent in self._asked.values())
        return is_waiting or now < self._trouble_at + self.link.timeout

    def send(self, request):
        if request.route and is_checkpoint(request.route.lease):
            self._asked[id(request)] = self.world.now
        super().send(request)

    def notify(self, notice):
        self.note_action(notice)

    def _call(self, request, answer):
        store, moment = self.world.store, None
        if type(request) is m.ListLeases:
            operation, moment = self._list, LIST_SENT
        elif type(request) is ListCheckpoints:
            operation = partial(self._list, checkpoints=True)
        elif type(request) is m.Write:
            record = request.record
            if record.seat_note and self.table_format != TABLE_FORMAT:
                note = attrs.evolve(record.seat_note, table_format=self.table_format)
                record = attrs.evolve(record, seat_note=note)
            operation = partial(store[request.route.lease].write, record, self)
            moment = SENT.get(request.purpose)
        else:
            operation = store[request.route.lease].read
        self.link.call(operation, answer, request.fresh)
        self.world.reach(moment, self)

    def _list(self, checkpoints=False):
        is_lost = self.world.now < self.lists_lost_until
        return TIMEOUT if is_lost else self.world.store.list(checkpoints)

    def _on_answer(self, request, sightings, result):
        sent = self._asked.pop(id(request), None)
        if sent is not None and (type(result) is BackendError or self.world.now > sent + SLOW):
            self._trouble_at = self.world.now
        if type(result) is Record:
            self._show(request.route.lease, result, result.version)
        elif type(result) is Listing and type(request) is m.ListLeases:
            known = [name for name, record in self.monitor.knowledge.latest.items() if record]
            for name in dict.fromkeys([*result.records, *known]):
                record = result.records.get(name)
                self._show(name, record, record.version if record else result.version, sightings)
        self._step(m.Answered(request, result))

    def _open_watch(self, cache_lag=0):
        """A watch starts with the Leases as the server's cache has them."""
        self._watching = self._may_watch
        self._connection = WatchConnection()
        self._feed(m.Watching(self._may_watch))
        store = self.world.store
        recent = store.log[-4 * cache_lag :] if cache_lag else []
        for commit in dict.fromkeys([*recent, *(lease.head for lease in store.existing)]):
            if not is_checkpoint(commit.name):
                self._on_commit(commit, is_initial=True)

    def _on_commit(self, commit, is_initial=False):
        if self._watching and self.alive and commit.version:
            connection = self._connection
            number, versions = connection.send(commit)
            versions = versions if self._has_versions and not is_initial else None
            self.link.push(self.run, self._on_event, commit, connection, number, versions)

    def _on_event(self, commit, connection, number, versions):
        if not (connection.receive(number) and connection is self._connection):
            versions = None
        self._heard_at = self.clock
        self._show(commit.name, commit.record, commit.version)
        self._step(m.Watched(commit.record, commit.version, commit.name, versions=versions))

    def _show(self, name, *sighting):
        if ".seat-" in name:
            self.monitor.knowledge.show(name, *sighting)
