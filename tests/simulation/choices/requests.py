"""The promises about requests to resign, checked as each lands in the store."""

from collections import Counter, defaultdict

import attrs

from tests.simulation.knowledge import ROUNDING
from tests.simulation.limits import Limit, Violation
from tests.simulation.store import OUTSIDE_EDITOR, commit_of
from tests.simulation.world import World


class ChoiceWorld(World):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.requests = Requests(self)


class Requests:
    def __init__(self, world):
        self.count = Counter()  # Of what has happened, to show that the histories get that far.
        self._world = world
        self._inviters = defaultdict(set)  # By term and name: who has not been told "nobody came".
        self._preempted = None  # The last term that was preempted, and when.

    def invited(self, term, to, by):
        self._inviters[term, to].add(by)

    def withdrawn(self, term, to, by):
        self._inviters[term, to].discard(by)
        self.count["withdrawals"] += 1

    def put(self, record, by):
        """Store a request to resign. The other checks take it for a harmless edit, so first check
        that it is one."""
        world, base = self._world, commit_of(record)
        if attrs.evolve(base.record, resign=record.resign, invitation=record.invitation) != record:
            raise Violation("harmless request", f"{by} changes more than it asks")
        last = world.store.head
        if last.version == base.version and last.record and last.record.uid == record.uid:
            world.note(by.name, "asks for the Lease:", record.invitation)
            if last is not base:
                world.judge.met_reused_version()
            elif world.judge.has_restored:
                world.judge.skip(Limit.RESTORE, "withdrawn, and one preemption")
            else:
                self._check_landing(base.record, by)
        return world.store.write(record, OUTSIDE_EDITOR)

    def _check_landing(self, base, by):
        if not by.is_invited_by(base):
            self._check_preemption(base.term, by)
            # A preemption writes an invitation to its sender, which an edit may put back later.
            self.invited(base.term, by.identity, by)
            return
        to = base.invitation.to
        self.count["acceptances" if to else "open acceptances"] += 1
        if to and not self._inviters[base.term, to]:
            raise Violation("withdrawn", f"{by} accepts after the inviter was told that none did")

    def _check_preemption(self, term, by):
        now, true_term = self._world.now, self._world.judge.terms[term]
        if self._preempted and self._preempted[0].first < true_term.first:
            gap = now - self._preempted[1]
            if gap < by.preference.preempt_after - ROUNDING:
                raise Violation("one preemption", f"{by} preempts {gap:.3f} s after the last")
        self._preempted = true_term, now
        self.count["preemptions"] += 1


def names_the_term(record):
    """Whether the invitation in `record` is of the term that it shows."""
    invitation = record.invitation
    term = record.term, record.spec.transitions
    return bool(invitation) and (invitation.term, invitation.transitions) == term
