"""The promises that span replicas, checked against the truth and never against a `Member`.

A shard's work is protected until it ends or its seat's term expires. The judge never looks at the
table, so no edit of that can excuse anything.
"""

import attrs

from tests.simulation.limits import Lenience, Limit, Violation
from tests.simulation.shards.witness import claimed_by, is_weakened
from tests.simulation.store import HAND


@attrs.define(eq=False)
class Tenure:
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

    tenure: Tenure
    shard: int
    token: int
    claimed_at: int
    began: float
    shared: Limit | None = None  # What excused it, if it met another owner.
    ended_at: int = 0  # In the store's order.
    handed_on: bool = False  # Whether its member dropped the claim while it still had the seat.

    @property
    def key(self):
        return self.tenure.count, self.shard

    def __str__(self):
        return f"{self.tenure.owner} (shard {self.shard} of {self.tenure.count})"


class Judge(Lenience):
    sound_network = False  # Pods ask.

    def __init__(self, world):
        super().__init__()
        self.tenures = {}  # By the term's id.
        self.shared_counts = None  # What excused it, if two counts ran at once.
        self.working = []
        self.terms = 0
        self.changed_at = 0.0  # When work last began or ended.
        self.restored_at = 0  # In the store's order.
        self._world = world
        self._highest = {}  # For each shard, the ownership with the highest token.

    # What happens in the store.

    def committed(self, last, commit, by, blind):
        record, tenure = commit.record, last.tenure
        if by is HAND:
            self._edited(last, commit)
            return
        if record.is_held:
            commit.tenure = self._claimed(commit, by)
        if tenure and blind:
            tenure.damage = tenure.damage or Limit.VERSION_REUSED
        if tenure and tenure.damage:
            self.skip(tenure.damage, "release after work")
        elif tenure:
            self._check_claims_kept(tenure, commit, by)

    def _claimed(self, commit, by):
        record = commit.record
        term, shards = record.term_annotation.term, record.seat_note.shards
        tenure = self.tenures.get(term) or self.tenures.setdefault(term, Tenure(by, shards.count))
        if new := shards.mask & ~tenure.mask:
            tenure.claimed_at |= {n: commit.order for n in range(shards.count) if new >> n & 1}
        tenure.mask = shards.mask
        return tenure

    def _edited(self, last, commit):
        record, tenure = commit.record, last.tenure
        if not tenure:
            return
        is_intact = (
            not is_weakened(record, tenure.owner.timing.lease_duration)
            and record.spec.renewed == last.record.spec.renewed
            and record.current_seat_note in (None, last.record.seat_note)
        )
        if is_intact:
            commit.tenure = tenure
        elif record and record.is_release:
            tenure.damage = tenure.damage or Limit.FORGED_RELEASE
        else:
            tenure.damage = tenure.damage or Limit.NEVER_SAW

    def _check_claims_kept(self, tenure, commit, by):
        """An owner that stops in time by luck does not make an early release right."""
        kept = tenure.mask if commit.tenure is tenure else 0
        for each in self.working:
            if each.tenure is tenure and not kept >> each.shard & 1:
                if by is tenure.owner:
                    raise Violation("release after work", f"{each} drops its claim while it works")
                if tenure.expiry > self._world.now:
                    raise Violation("sound fence", f"{by} fences {each}")
        if by is tenure.owner:
            for each in [each for each in tenure.ending if not kept >> each.shard & 1]:
                tenure.ending.remove(each)
                each.handed_on = True
                self._world.ledger.handed_on(each)

    def restored(self, undone):
        self.skip(Limit.RESTORE, "rising tokens")
        self._highest, self.restored_at = {}, self._world.store.order
        for commit in undone:
            if tenure := commit.tenure:
                tenure.damage = tenure.damage or Limit.RESTORE

    @property
    def has_restored(self):
        return self.restored_at > 0

    # What happens in the replicas.

    def begins(self, tenure, shard, token):
        now = self.changed_at = self._world.now
        if not tenure.mask >> shard & 1:
            if not tenure.damage:
                raise Violation("own claim", f"{tenure.owner} starts shard {shard} without a claim")
            self.skip(tenure.damage, "own claim")
        new = Ownership(tenure, shard, token, tenure.claimed_at.get(shard, 0), now)
        for other in self.working:
            if other.tenure.count != tenure.count:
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
            ownership.tenure.ending.append(ownership)
        self.changed_at = self._world.now

    def work_ended(self, process):
        self.working = [each for each in self.working if each.tenure.owner is not process]

    def _check_overlap(self, other, new, check):
        detail = f"{new} starts while {other} works, which expires at {other.tenure.expiry:.3f}"
        if other.tenure.expiry > self._world.now or other.tenure.owner is new.tenure.owner:
            self._excuse(other, new, check, detail)
        else:
            self.excuse(other.tenure.owner.work.overrun.excuse, check, detail)

    def _check_token(self, new):
        """Tokens compare within one history of the store."""
        if new.claimed_at < self.restored_at:
            self.skip(Limit.RESTORE, "rising tokens")
            return
        for old in self._highest.values():
            shares_keys = old.shard == new.shard or old.tenure.count != new.tenure.count
            if shares_keys and old.token >= new.token:
                self._excuse(old, new, "rising tokens", f"{new}: {new.token} after {old.token}")
        if new.token > self._highest.setdefault(new.key, new).token:
            self._highest[new.key] = new

    def _excuse(self, old, new, check, detail):
        # Whoever claimed last had to see the other's claim, whichever of them started first.
        victim, successor = sorted((old, new), key=lambda each: each.claimed_at)
        old.shared = new.shared = _limit(victim, successor, new)
        self.excuse(new.shared, check, detail)


def _limit(victim, successor, starter):
    """The limit that let `successor` in before the claim of `victim` had run out, if any."""
    tenure, witness = victim.tenure, successor.tenure.owner.conduct.witness
    if tenure.owner is successor.tenure.owner or _sees_rival(starter):
        return None
    if witness.saw_wiping.get(tenure, successor.began + 1) <= successor.began:
        return None
    if tenure.damage is Limit.NEVER_SAW and witness.saw_claim.get(tenure, 0) >> victim.shard & 1:
        return Limit.MISSED_WIPING
    return tenure.damage


def _sees_rival(ownership):
    tenure = ownership.tenure
    return any(
        claimed_by(record, tenure.count) >> ownership.shard & 1
        for name, record in tenure.owner.conduct.witness.latest.items()
        if name != tenure.owner.work.seat
    )
