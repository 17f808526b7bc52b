"""The promises that span replicas, checked against the truth and never against a `Member`.

A shard's work is protected until it ends or its seat's term expires. The judge never looks at the
table, so no edit of that can excuse anything.
"""

import attrs

from aioleader._core.shards.keys import Key
from tests.simulation.limits import Excuses, Limit, Violation
from tests.simulation.shards.knowledge import claimed_by, is_weakened
from tests.simulation.shards.store import NAMES
from tests.simulation.store import OUTSIDE_EDITOR


@attrs.define(eq=False)
class TrueTerm:
    """One term on a seat."""

    owner: object
    count: int
    expiry: float = 0.0  # In the world's time.
    mask: int = 0  # What its last write claimed.
    claimed_at: dict = attrs.Factory(dict)  # For each shard, the order of its last new claim.
    damage: Limit | None = None  # What took its claims out of the store, other than a member.
    ending: list = attrs.Factory(list)  # The ownerships that ended politely, and are still claimed.


@attrs.define(eq=False)
class Ownership:
    """One term on a shard."""

    true_term: TrueTerm
    shard: int
    token: int
    claimed_at: int
    began: float
    shared: Limit | None = None  # What excused it, if it met another owner.
    ended_at: int = 0  # In the store's order.
    handed_on: bool = False  # Whether its member dropped the claim while it still had the seat.

    keys: list = attrs.Factory(list)  # Each `KeyOwnership` that has begun under it.

    @property
    def unit(self):
        return self.shard

    @property
    def lease(self):
        return NAMES.checkpoint(self.shard, self.true_term.count)

    def __str__(self):
        return f"{self.true_term.owner} (shard {self.shard} of {self.true_term.count})"


class KeyOwnership:
    """One term on a key. In all else it is the ownership of its shard."""

    def __init__(self, of_shard, key):
        self.of_shard, self.unit = of_shard, key
        self.lease = NAMES.checkpoint_of(Key.of(key))
        of_shard.keys.append(self)

    def __getattr__(self, name):
        return getattr(self.of_shard, name)

    def __str__(self):
        return f"{self.of_shard}, key {self.unit}"


class Judge(Excuses):
    sound_network = False  # The simulated pods read this. No family of shards has a sound network.

    def __init__(self, world):
        super().__init__()
        self.true_terms = {}  # By the term's id.
        self.shared_counts = None  # What excused it, if two counts ran at once.
        self.working = []
        self.terms = self.key_terms = 0
        self.changed_at = 0.0  # When work last began or ended.
        self.restored_at = 0  # In the store's order.
        self._world = world
        self._working_keys = []
        self._last_of_key = {}  # For each key, the term that began last.
        self._highest = {}  # For each shard, the ownership with the highest token.

    # What happens in the store.

    def committed(self, last, commit, by, blind):
        record, true_term = commit.record, last.true_term
        if by is OUTSIDE_EDITOR:
            self._edited(last, commit)
            return
        if record.is_held:
            commit.true_term = self._claimed(commit, by)
        if true_term and blind:
            true_term.damage = true_term.damage or Limit.VERSION_REUSED
        if true_term and true_term.damage:
            self.skip(true_term.damage, "release after work")
        elif true_term:
            self._check_claims_kept(true_term, commit, by)

    def _claimed(self, commit, by):
        record = commit.record
        term, shards = record.term_annotation.term, record.seat_note.shards
        true_term = self.true_terms.get(term) or self.true_terms.setdefault(
            term, TrueTerm(by, shards.count)
        )
        if new := shards.mask & ~true_term.mask:
            true_term.claimed_at |= {n: commit.order for n in range(shards.count) if new >> n & 1}
        true_term.mask = shards.mask
        return true_term

    def _edited(self, last, commit):
        record, true_term = commit.record, last.true_term
        if not true_term:
            return
        is_intact = (
            not is_weakened(record, true_term.owner.timing.lease_duration)
            and record.spec.renewed == last.record.spec.renewed
            and record.current_seat_note in (None, last.record.seat_note)
        )
        if is_intact:
            commit.true_term = true_term
        elif record and record.is_release:
            true_term.damage = true_term.damage or Limit.FORGED_RELEASE
        else:
            true_term.damage = true_term.damage or Limit.NEVER_SAW

    def _check_claims_kept(self, true_term, commit, by):
        """An owner that stops in time by luck does not make an early release right."""
        kept = true_term.mask if commit.true_term is true_term else 0
        for each in self.working:
            if each.true_term is true_term and not kept >> each.shard & 1:
                if by is true_term.owner:
                    raise Violation("release after work", f"{each} drops its claim while it works")
                if true_term.expiry > self._world.now:
                    raise Violation("sound fence", f"{by} fences {each}")
        if by is true_term.owner:
            for each in [each for each in true_term.ending if not kept >> each.shard & 1]:
                true_term.ending.remove(each)
                each.handed_on = True
                for ownership in (each, *each.keys):
                    self._world.save_checker.handed_on(ownership)

    def restored(self, undone):
        self.skip(Limit.RESTORE, "rising tokens")
        self._highest, self._last_of_key, self.restored_at = {}, {}, self._world.store.order
        for commit in undone:
            if true_term := commit.true_term:
                true_term.damage = true_term.damage or Limit.RESTORE

    @property
    def has_restored(self):
        return self.restored_at > 0

    # What happens in the replicas.

    def begins(self, true_term, shard, token):
        now = self.changed_at = self._world.now
        if not true_term.mask >> shard & 1:
            if not true_term.damage:
                raise Violation(
                    "own claim", f"{true_term.owner} starts shard {shard} without a claim"
                )
            self.skip(true_term.damage, "own claim")
        new = Ownership(true_term, shard, token, true_term.claimed_at.get(shard, 0), now)
        for other in self.working:
            if other.true_term.count != true_term.count:
                self._check_overlap(other, new, "one count")
                self.shared_counts = new.shared
            elif other.shard == shard:
                self._check_overlap(other, new, "one owner")
        self._check_token(new)
        self.working.append(new)
        self.terms += 1
        return new

    def ends(self, ownership, lost):
        self.working.remove(ownership)
        ownership.ended_at = self._world.store.order
        if not lost:
            ownership.true_term.ending.append(ownership)
        self.changed_at = self._world.now

    def key_begins(self, new):
        """This looks only at the key itself, and not at which shard it is said to belong to."""
        for other in self._working_keys:
            if other.unit == new.unit and other.of_shard in self.working:
                self._check_overlap(other.of_shard, new.of_shard, "one owner of a key")
        last = self._last_of_key.get(new.unit)
        if new.claimed_at >= self.restored_at:
            self._last_of_key[new.unit] = new
            if last and last.of_shard is not new.of_shard and last.token >= new.token:
                detail = f"{new}: {new.token} after {last.token}"
                self._excuse_key_token(last.of_shard, new.of_shard, detail)
        self._working_keys.append(new)
        self.key_terms += 1

    def _excuse_key_token(self, old, new, detail):
        """Two owners of a shard take its keys in any order, and that overlap has been judged."""
        self.excuse(new.shared if old.shared else None, "rising tokens of a key", detail)

    def key_ends(self, ownership):
        self._working_keys.remove(ownership)

    def work_ended(self, process):
        self.working = [each for each in self.working if each.true_term.owner is not process]

    def _check_overlap(self, other, new, check):
        detail = f"{new} starts while {other} works, which expires at {other.true_term.expiry:.3f}"
        if other.true_term.expiry > self._world.now or other.true_term.owner is new.true_term.owner:
            self._excuse(other, new, check, detail)
        else:
            self.excuse(other.true_term.owner.work.overrun.excuse, check, detail)

    def _check_token(self, new):
        """Tokens compare within one history of the store."""
        if new.claimed_at < self.restored_at:
            self.skip(Limit.RESTORE, "rising tokens")
            return
        for old in self._highest.values():
            shares_keys = old.shard == new.shard or old.true_term.count != new.true_term.count
            if shares_keys and old.token >= new.token:
                self._excuse(old, new, "rising tokens", f"{new}: {new.token} after {old.token}")
        shard = new.true_term.count, new.shard
        if new.token > self._highest.setdefault(shard, new).token:
            self._highest[shard] = new

    def _excuse(self, old, new, check, detail):
        # Whoever claimed last had to see the other's claim, whichever of them started first.
        victim, successor = sorted((old, new), key=lambda each: each.claimed_at)
        old.shared = new.shared = _limit(victim, successor, new)
        self.excuse(new.shared, check, detail)


def _limit(victim, successor, starter):
    """The limit that let `successor` in before the claim of `victim` had run out, if any."""
    true_term, knowledge = victim.true_term, successor.true_term.owner.monitor.knowledge
    if true_term.owner is successor.true_term.owner or _sees_rival(starter):
        return None
    if knowledge.saw_reset.get(true_term, successor.began + 1) <= successor.began:
        return None
    if (
        true_term.damage is Limit.NEVER_SAW
        and knowledge.saw_claim.get(true_term, 0) >> victim.shard & 1
    ):
        return Limit.MISSED_RESET
    return true_term.damage


def _sees_rival(ownership):
    true_term = ownership.true_term
    return any(
        claimed_by(record, true_term.count) >> ownership.shard & 1
        for name, record in true_term.owner.monitor.knowledge.latest.items()
        if name != true_term.owner.work.seat
    )
