"""The user's work on a replica's shards and keys. It imitates `aioleader/_runtime/terms/`."""

from aioleader._core import messages as m
from aioleader._core.record import Record
from aioleader._core.saved import Section
from tests.simulation.limits import Violation
from tests.simulation.moments import Moment
from tests.simulation.overrun import OverrunExit
from tests.simulation.shards.judge import KeyOwnership
from tests.simulation.shards.save_checker import section_of, values_in


class ShardWork:
    """The `Terms` of the replica's `Runner`, whose term is the seat's."""

    def __init__(self, replica):
        self.owned = {}  # By shard, from the beginning of its work until the end.
        self.keys = {}  # The same for the keys of those shards.
        self.stopping = set()
        self.calls = {}  # The saves and loads that have no answer yet, each with its ownership.
        self.seat = None  # The name of its Lease.
        self.true_term = None
        self.seated_at = 0.0
        self.was_stuck = False  # In this term of the seat.
        self.stuck_until = 0.0  # Until then, the work of some shard does not end.
        self.overrun = OverrunExit(replica, self)
        self.stalls = False  # Whether its next renewal is held up on the way to the term.
        self.on_started = lambda ownership: None
        self.split = lambda shards: replica.world.random.randint(0, len(shards))
        self._replica, self._world = replica, replica.world
        self._token, self._last_true_term = 0, None
        self._deadline = 0.0
        self._is_ending = self._missed_extension = False
        self._lost = set()
        self._then = {}

    @property
    def work_runs(self):
        return bool(self.owned)

    @property
    def seen_lapsed(self):
        return self._missed_extension and self._replica.clock >= self._deadline

    @property
    def leads(self):
        return bool(self.true_term) and not self._is_ending and self._replica.clock < self._deadline

    # The seat.

    def begin(self, begin):
        if self.owned:
            self._fail("one term at a time", "takes a seat while the work of its last one runs")
        self._replica.note_action(begin)
        self._world.note(self._replica.name, begin)
        self.true_term, self._token = self._world.judge.true_terms[begin.record.term], begin.token
        self._last_true_term = self.true_term
        self.seat, self.seated_at = begin.record.source["commit"].name, self._world.now
        self._rely_on(begin)

    def extend(self, extend):
        replica = self._replica
        if not self.true_term:
            return  # Its work has ended, and the seat is kept only for the checkpoints' sake.
        if not self.stalls:
            self._rely_on(extend)
            return
        # The loop's thread stops in mid-step, until another has found the term run out.
        self.stalls, self._missed_extension = False, True
        replica.freeze(replica.world_time(self._deadline) - self._world.now + 0.001)
        replica.tick()

    def end(self, end):
        self._replica.note_action(end)
        self._world.note(self._replica.name, end)
        if end.lost:
            self._last_true_term.ending.clear()
        if not self.true_term:
            return
        self._is_ending = True
        self._stop(list(self.owned), end.lost)

    def retire(self):
        self.true_term = None
        self._is_ending = self._missed_extension = self.was_stuck = False

    def _rely_on(self, action):
        replica, duration = self._replica, self._replica.timing.lease_duration
        self._deadline = action.deadline
        # A slow clock uses up the margin after the deadline, but the deadline itself has to hold.
        counted_from = replica.world_time(action.expiry - duration)
        expiry = max(counted_from + duration, replica.world_time(action.deadline))
        self.true_term.expiry = expiry
        self.overrun.follow(action)

    # The shards.

    def begin_units(self, action):
        world = self._world
        self._replica.note_action(action)
        world.note(self._replica.name, "STARTS", action.units, "with token", action.token)
        if not self.leads:
            self._fail("within the seat", "starts a shard without a valid seat")
        for shard in action.units:
            self.owned[shard] = world.judge.begins(self.true_term, shard, action.token)
            self.on_started(self.owned[shard])
        world.reach(Moment.TERM_BEGUN, self._replica)

    def end_units(self, action):
        self._replica.note_action(action)
        self._world.note(self._replica.name, "stops", action.units, "as", action.reason)
        self._stop([each for each in action.units if each in self.owned], action.lost)

    def units_stuck(self, action):
        self._replica.note_action(action)
        self.was_stuck = True

    def answer(self, settled):
        self._replica.note_action(settled)
        if settled.save in self.calls:
            self._on_settled(self.calls.pop(settled.save), settled.save, settled.error)

    def _stop(self, shards, lost):
        """Those up to the `split` end together, and the rest at another time."""
        replica, world = self._replica, self._world
        if lost:
            self._lost.update(shards)
            self.calls = {call: by for call, by in self.calls.items() if by.shard not in shards}
        shards = [shard for shard in shards if shard not in self.stopping]
        self.stopping.update(shards)
        split = self.split(shards)
        ends_at = world.now + replica.cleanup
        if split < len(shards):
            world.at(max(ends_at, self.stuck_until), replica.run, self._finish, shards[split:])
        if split:
            delay = replica.cleanup * world.random.choice([0, 1, world.random.random()])
            world.after(delay, replica.run, self._finish, shards[:split])
        if shards:
            world.reach(Moment.WORK_CANCELLED, replica)

    def _finish(self, shards):
        replica, world = self._replica, self._world
        world.note(replica.name, "ends its work on", *shards)
        for key in [key for key, work in self.keys.items() if work.shard in shards]:
            world.judge.key_ends(self.keys.pop(key))
        for shard in shards:
            world.judge.ends(self.owned.pop(shard), lost=shard in self._lost)
        self.stopping.difference_update(shards)
        self._lost.difference_update(shards)
        self.calls = {call: by for call, by in self.calls.items() if by.shard not in shards}
        world.after(0, replica.tell, m.UnitsEnded(tuple(shards), self._token))
        if not self.owned:
            replica.tick()

    # Checkpoints.

    def start_key(self, ownership, key):
        """Begin the work of `key`, within that of its shard."""
        work = self.keys[key] = KeyOwnership(ownership, key)
        self._world.judge.key_begins(work)
        return work

    def end_key(self, key):
        """The key is no longer listed. Its work ends, and its shard goes on."""
        work = self.keys.pop(key)
        self._world.judge.key_ends(work)
        self.calls = {call: by for call, by in self.calls.items() if by is not work}
        self._replica.tell(m.UnitsEnded((key,), self._token))

    def load(self, ownership):
        self.ask(ownership, m.Load(ownership.unit))

    def save(self, ownership, key):
        """Returns whether that work can still save. It waits for its last save of `key`."""
        waits = (by is ownership and getattr(c, "key", key) == key for c, by in self.calls.items())
        if not any(waits):
            value = self._world.save_checker.new_value()
            self.ask(ownership, m.Save(section_of(key), key, value, ownership.unit))
            self._world.reach(Moment.SAVE_MADE, self._replica)
        return self.is_valid(ownership)

    def is_valid(self, ownership):
        running = self.keys if type(ownership) is KeyOwnership else self.owned
        is_ours = running.get(ownership.unit) is ownership and ownership.shard not in self._lost
        return is_ours and self._replica.clock < self._deadline

    def ask(self, ownership, call, then=None):
        """`then` is given the call's error or `None`. The checker leaves such a save alone."""
        if self.is_valid(ownership):
            self._then[call] = then
            if type(call) is m.Load:
                self._world.save_checker.asks_to_load(ownership)
            self.calls[call] = ownership
            self._replica.tell(call)

    def _on_settled(self, ownership, call, error):
        if then := self._then.pop(call, None):
            self._world.after(0, self._replica.run, then, error)
        if error or (then and type(call) is m.Save):
            return
        if type(call) is m.Save:
            self._world.save_checker.saved(ownership, call.key, call.value)
        else:
            values = values_in(self.saved(ownership))
            self._world.note(self._replica.name, "loads", str(values), "of", ownership.unit)
            self._world.save_checker.loaded(ownership, values)

    def saved(self, ownership):
        member = self._replica.campaign
        return Record(saved={each: member.saved(ownership.unit, each) for each in Section})

    def _fail(self, check, detail):
        raise Violation(check, f"{self._replica} {detail}")
