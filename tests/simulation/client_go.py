"""A model of client-go's elector, with the behaviour that matters to other candidates.

It polls. It compares records with their times cut to whole seconds, and ignores versions and
annotations. It takes an absent or empty Lease at once. It carries annotations along. It takes
any Lease that is held under its identity for its own. It leads on until its own deadline whatever
it reads, and its release blanks whoever holds the Lease by then.
"""

from functools import partial

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.record import Record, Spec, format_time
from tests.simulation.process import Process
from tests.simulation.store import commit_of


class GoReplica(Process):
    def __init__(self, world, name, timing, rate=1.0):
        super().__init__(world, name, timing, rate)
        self.releases = True  # This is client-go's option ReleaseOnCancel.
        self.timed_uid = None  # The Lease on which its wait began.
        self._lease = None
        self._observed = None
        self._observed_at = 0.0
        self._stopping = False
        self._turn = 0
        self._life = self._live()
        world.after(0, self.run, self._resume, 0, None)

    def stop(self):
        self._stopping = True

    def _resume(self, turn, result):
        """`_live` yields seconds to sleep, or an operation to run at the store."""
        if turn != self._turn:
            return
        self._turn += 1
        wish = self._life.send(result)
        if callable(wish):
            self.link.call(wish, partial(self.run, self._resume, self._turn))
        else:
            self.world.after(wish / self.rate, self.run, self._resume, self._turn, None)

    def _live(self):
        world, timing = self.world, self.timing
        while not self._stopping and not (yield from self._acquire_or_renew()):
            yield timing.retry_period * (1 + 1.2 * world.random.random())
        give_up_at = self.clock + timing.renew_deadline
        while not self._stopping and self.clock < give_up_at:
            yield timing.retry_period
            if not self._stopping and (yield from self._acquire_or_renew()):
                give_up_at = self.clock + timing.retry_period + timing.renew_deadline
        world.judge.work_ended(self)
        releases = self.releases and self._is_named()
        if releases and isinstance(lease := (yield world.store.read), Record):
            now = format_time(self.wall)
            yield from self._put(lease, Spec("", 1, now, now, lease.spec.transitions))
        self.exit()
        yield 0

    def _acquire_or_renew(self):
        if self._is_named() and self._is_unexpired() and (yield from self._claim(self._lease)):
            return True
        lease = yield self.world.store.read
        if isinstance(lease, BackendError):
            return False
        if lease:
            self._observe(lease)
            if lease.spec.holder and self._is_unexpired() and not self._is_named():
                return False
        return (yield from self._claim(lease))

    def _claim(self, lease):
        now, sent = format_time(self.wall), self.world.now
        spec = Spec(self.identity, self.timing.lease_duration, now, now, 0)
        if lease and self._is_named():
            spec = attrs.evolve(lease.spec, duration=spec.duration, renewed=now)
        elif lease:
            spec = attrs.evolve(spec, transitions=lease.spec.transitions + 1)
        written = yield from self._put(lease or Record(), spec)
        if written:
            self._observe(written)
            true_term = commit_of(written).true_term
            self.world.judge.works(true_term, sent, expiry=sent + spec.duration)
        return bool(written)

    def _put(self, lease, spec):
        result = yield partial(self.world.store.write, attrs.evolve(lease, spec=spec), self)
        return result if isinstance(result, Record) else None

    def _observe(self, lease):
        self._lease, spec = lease, lease.spec
        times = (spec.acquired or "")[:19], (spec.renewed or "")[:19]
        observed = spec.holder, spec.duration, times, spec.transitions
        if observed != self._observed:
            self._observed, self._observed_at, self.timed_uid = observed, self.clock, lease.uid

    def _is_named(self):
        return bool(self._lease) and self._lease.spec.holder == self.identity

    def _is_unexpired(self):
        return self.clock < self._observed_at + (self._lease.spec.duration or 0)
