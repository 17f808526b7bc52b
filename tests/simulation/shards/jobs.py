"""What the user's jobs do in a history: save by shard or by key, or run a schedule by shard."""

from functools import partial

from aioleader._core import messages as m
from aioleader._core.saved import Section
from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.shards.keys import shard_of
from tests.simulation.limits import Violation

KEYS = ["acme", "globex", "hooli", "initech"]
TENANTS = [f"tenant-{number}" for number in range(40)]  # Enough for every shard to have some.


class SavingJobs:
    """The first `shards` shards load, and then save to both sections now and then."""

    def __init__(self, fleet, world, shards):
        self._fleet, self._world, self._shards = fleet, world, shards

    def start(self, replica, ownership):
        if ownership.shard < self._shards:
            self._load_and_save(replica, ownership)

    def _load_and_save(self, replica, ownership, delay=0):
        self._world.after(0, replica.run, replica.work.load, ownership)
        self._save_later(replica, ownership, delay)

    def _save_later(self, replica, ownership, delay=0):
        pause = delay + 0.05 + self._world.random.random() ** 2 * self._fleet.scale / 2
        self._world.after(pause, replica.run, self._save, replica, ownership)

    def _save(self, replica, ownership):
        fleet, key = self._fleet, self._world.random.choice("xxys")
        if not (fleet.is_calm or fleet.saves_pause) and replica.work.save(ownership, key):
            self._save_later(replica, ownership)


class KeyJobs(SavingJobs):
    """Each replica has a list of keys of its own, and keys come and go. Some only ever load."""

    def __init__(self, fleet, world):
        super().__init__(fleet, world, shards=0)
        self._lists = {}

    def start(self, replica, ownership):
        if replica not in self._lists:
            self._lists[replica] = {key for key in KEYS if self._world.random.random() < 0.7}
            self._refresh_later(replica)
        self._follow_list(replica)

    def _refresh_later(self, replica):
        pause = self._world.random.random() * self._fleet.scale / 2
        self._world.after(pause, replica.run, self._refresh, replica)

    def _refresh(self, replica):
        if not self._fleet.is_calm:
            self._lists[replica] ^= {self._world.random.choice(KEYS)}
            self._follow_list(replica)
            self._refresh_later(replica)

    def _follow_list(self, replica):
        work, listed = replica.work, self._lists[replica]
        for key in KEYS:
            shard = shard_of(key, replica.options.count)
            may_start = work.leads and shard in work.owned and shard not in work.stopping
            if key in work.keys and key not in listed:
                work.end_key(key)
            elif key in listed and key not in work.keys and may_start:
                delay = self._world.random.choice([0, 0, 0, 1000])
                self._load_and_save(replica, work.start_key(work.owned[shard], key), delay)


class ScheduledJobs:
    """Each shard runs the latest slot of one schedule for its tenants, and repeats an open one.

    Through any change of count, no slot may begin as a first attempt twice for a tenant, and no
    record may show a slot as finished that a tenant of that shard has yet to get.
    """

    def __init__(self, fleet, world):
        self._fleet, self._world = fleet, world
        self._last_run = dict.fromkeys(TENANTS, 0)  # For each, the latest slot that it got.

    def start(self, replica, ownership):
        self._later(replica, ownership, m.Load(ownership.shard), self._next)

    def _later(self, replica, ownership, call, then):
        pause = self._world.random.random() ** 3 * self._fleet.scale / 4
        if not self._fleet.is_calm:
            then = partial(then, replica, ownership)
            self._world.after(pause, replica.run, replica.work.ask, ownership, call, then)

    def _save(self, replica, ownership, record, then):
        call = m.Save(Section.SCHEDULES, "nightly", record.encode(), ownership.shard)
        self._later(replica, ownership, call, then)

    def _tenants(self, ownership):
        count = ownership.true_term.count
        return [each for each in TENANTS if shard_of(each, count) == ownership.shard]

    def _next(self, replica, ownership, error):
        if error or not replica.work.is_valid(ownership):
            return
        stored = replica.work.saved(ownership).saved[Section.SCHEDULES].values.get("nightly")
        last = ScheduleRecord.decode(stored) or ScheduleRecord(rule={}, through=0)
        if not last.attempt and any(self._last_run[t] < last.due for t in self._tenants(ownership)):
            raise Violation("no dropped slot", f"{ownership} takes slot {last.due} for finished")
        slot = last.due if last.attempt else 1 + int(self._world.now / (self._fleet.scale / 3))
        if last.attempt or slot > last.through:
            record = ScheduleRecord(rule={}, through=slot, due=slot, attempt=last.attempt + 1)
            self._save(replica, ownership, record, partial(self._run, record))
        else:
            self._world.after(0.2, self.start, replica, ownership)

    def _run(self, record, replica, ownership, error):
        if error or not replica.work.is_valid(ownership):
            return
        for tenant in self._tenants(ownership):
            if record.attempt == 1 and self._last_run[tenant] >= record.due:
                raise Violation("no repeated slot", f"{ownership} starts slot {record.due} afresh")
            self._last_run[tenant] = max(self._last_run[tenant], record.due)
        self._save(replica, ownership, record.without(record.open_slot), self._next)
