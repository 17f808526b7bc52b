"""The promises that span processes, checked against the truth and never against a `Campaign`.

Work is protected from the beginning of its term until it ends or the term expires, also after the
term was lost. That covers the time in which the term is valid, as no deadline is past its expiry.
"""

from tests.simulation.knowledge import Knows, TrueTerm, looks_released, write_key
from tests.simulation.limits import Excuses, Limit, Violation
from tests.simulation.store import OUTSIDE_EDITOR, commit_of


class Judge(Excuses):
    def __init__(self, world):
        super().__init__()
        self.terms = {}
        self.first_sent = {}  # By the spec that was written.
        self.hasty = set()  # The terms acquired by a process that had seen a reason to wait.
        self.sound_network = False  # Whether nothing is lost or late, so that more is promised.
        self.stamped_by = {}  # The process that wrote each `renewTime`.
        self.on_leader = lambda sent: None
        self._world = world
        self._true_terms = []
        self._written = {}
        self._true_term_by_spec = {}
        self._first_edited = {}
        self._working = []
        self._fenced = []  # The terms begun since the last restore.
        self._restored_at = -1.0
        self._highest_token_before_restore = 0
        self._judged = set()
        self._go_erased = set()

    # What happens in the store.

    def committed(self, last, commit, written, by):
        record = commit.record
        if by is OUTSIDE_EDITOR:
            if original := record and self._written.get(write_key(record)):
                commit.true_term, commit.sent = original.true_term, original.sent
                commit.true_term.rewound |= original.sent < commit.true_term.last_sent
            self._note_damage(commit, by)
            self._note_relapse(commit)
            self._note_put_back(commit)
            return
        if written.uid and commit_of(written) is not last:
            self.met_reused_version()
        elif not record.spec.holder and not is_go(by):
            self._check_release(last, by)
        if record.spec.holder:
            commit.true_term = self._true_term_of(record, last, by)
            commit.sent = self.first_sent.get((by, record.spec), 0.0)
            commit.true_term.last_sent = max(commit.true_term.last_sent, commit.sent)
            self._written[write_key(record)] = commit
            self._true_term_by_spec[write_key(record)[1:]] = commit.true_term
            self.stamped_by[record.spec.renewed] = by
        if last.true_term and last.true_term is not commit.true_term:
            last.true_term.displaced = True
            is_old_copy = last.true_term.rewound and last.sent < last.true_term.last_sent
            last.true_term.copy_taken_by_go |= is_old_copy and is_go(by)
            self._check_takeover(last.true_term, commit.true_term)
        if is_go(by):
            self._note_damage(commit, by)

    def met_reused_version(self):
        self.skip(Limit.VERSION_REUSED, "what a write may change")
        for true_term in self._true_terms:
            true_term.overrun_blindly |= (
                true_term.last + true_term.owner.timing.lease_duration > self._now
            )

    def restored(self, undone):
        self._fenced, self._restored_at = [], self._now
        self._highest_token_before_restore = max(
            [0, *(each.token or 0 for each in self._true_terms)]
        )
        for commit in undone:
            if true_term := commit.true_term:
                true_term.undone = true_term.displaced = True

    @property
    def has_restored(self):
        return self._restored_at >= 0

    @property
    def _now(self):
        return self._world.now

    def _true_term_of(self, record, last, by):
        term = None if is_go(by) else record.term_annotation and record.term_annotation.term
        true_term = self.terms.get(term) if term else last.true_term
        if not true_term or true_term.owner is not by:
            true_term = TrueTerm(by, term, first=self._now, last=self._now)
            self._true_terms.append(true_term)
            if term:
                self.terms[term] = true_term
            elif last.true_term and is_go(by) and by.timed_uid != record.uid:
                last.true_term.blanked = True  # To Go, a Lease made anew can look unchanged.
            elif is_go(by) and last.record and last.record.spec.holder == by.identity:
                # If an outside edit named a Go replica as the holder, it waits for nobody.
                for other in self._true_terms[:-1]:
                    other.blanked |= not last.true_term
        true_term.last = self._now
        return true_term

    def _note_damage(self, commit, by):
        record = commit.record
        for true_term in self._true_terms:
            if true_term.owner is by or true_term.erased:
                continue
            true_term.displaced |= true_term is not commit.true_term
            if by is OUTSIDE_EDITOR or not record.spec.holder:
                true_term.blanked |= not true_term.is_covered_by(record, annotation=False)
            true_term.erased = not true_term.is_covered_by(record)
            if true_term.erased and by is not OUTSIDE_EDITOR:
                self._go_erased.add(true_term)
        if looks_released(record):
            annotated = record.term_annotation and self.terms.get(record.term_annotation.term)
            for true_term in self._true_terms:
                if true_term is not annotated and true_term.owner is not by:
                    true_term.released_by = true_term.released_by or by

    def _note_relapse(self, commit):
        """An edit that returns the Lease to an earlier state erases the terms in between."""
        if (record := commit.record) and not commit.true_term:
            since = self._first_edited.setdefault((record.spec, record.term_annotation), self._now)
            for true_term in self._true_terms:
                true_term.erased |= true_term.first > since

    def _note_put_back(self, commit):
        """An edit that applies an old write again erases the later terms, even on a recreated
        Lease."""
        if old := commit.record and self._true_term_by_spec.get(write_key(commit.record)[1:]):
            for true_term in self._true_terms[self._true_terms.index(old) + 1 :]:
                true_term.erased = true_term.blanked = true_term.displaced = True

    def _check_takeover(self, victim, successor):
        """A holder that stops in time by luck does not make an early takeover right."""
        at_work = victim in self._working and victim.expiry > self._now
        if not at_work or not successor or not (successor.term or victim.term):
            return
        if successor.term:
            is_misled_by_copy = victim.rewound and successor.term not in self.hasty
        else:
            is_misled_by_copy = victim.copy_taken_by_go
        # If the two then work at once, that is judged as an overlap.
        if self.has_restored:
            self.skip(Limit.RESTORE, "sound claim")
        elif is_misled_by_copy:
            self.skip(Limit.RENEWALS_UNDONE, "sound claim")
        elif victim.blanked and not successor.term:
            self.skip(Limit.GO_TOOK, "sound claim")
        else:
            raise Violation("sound claim", f"{successor.owner} takes it from {victim.owner}")

    def _check_release(self, last, by):
        claim = last.record.term_annotation
        annotated = claim and self.terms.get(claim.term)
        true_term = last.true_term if last.record.spec.holder else annotated
        if not true_term or true_term.owner is not by:
            raise Violation("own release", f"{by} released a claim that is not its own")

    # What happens in the processes.

    def works(self, true_term, sent, expiry):
        """The owner of `true_term` starts work, or goes on with it, on a write `sent` then."""
        true_term.expiry = expiry
        if true_term not in self._working:
            self._working.append(true_term)
            if true_term.term:
                earlier = frozenset(self._true_terms[: self._true_terms.index(true_term)])
                true_term.unseen_at_start = earlier.difference(
                    true_term.owner.monitor.knowledge.knows
                )
        for other in self._working:
            if other.owner is not true_term.owner and (other.term or true_term.term):
                self._check_overlap(other, true_term)
        self.on_leader(sent)

    def work_ended(self, process):
        self._working = [true_term for true_term in self._working if true_term.owner is not process]

    def fence(self, true_term, token):
        """Tokens compare within one history of the store."""
        true_term.token = token
        is_before_restore = true_term.first <= self._restored_at
        if is_before_restore or token <= self._highest_token_before_restore:
            self.skip(Limit.LOWER_TOKENS, "rising tokens")
        if is_before_restore:
            return
        for earlier in self._fenced:
            if earlier.token >= token:
                self._excuse(earlier, true_term, "rising tokens", f"{token} after {earlier.token}")
        self._fenced.append(true_term)

    def _check_overlap(self, other, true_term):
        pair = frozenset((other, true_term))
        if true_term.expiry <= self._now:
            self._skip_once(Limit.GO_LATE, "one leader", pair)  # No replica starts so late.
        elif other.expiry > self._now:
            detail = f"{true_term.owner} works while {other.owner} may, until {other.expiry:.3f}"
            self._excuse(other, true_term, "one leader", detail)
        elif not other.term:
            self._skip_once(Limit.GO_LATE, "one leader", pair)
        elif not (limit := other.owner.work.overrun.excuse) or self._is_new(limit, pair):
            self.excuse(
                limit, "one leader", f"{true_term.owner} works while {other.owner} overruns"
            )

    def _excuse(self, one, other, check, detail):
        if not self._is_new(frozenset((one, other))):
            return
        earlier, later = sorted((one, other), key=lambda true_term: true_term.first)
        limit = self._limit(earlier, later)
        if not limit and earlier.last > later.first:  # After a restore, the earlier came back.
            limit = self._limit(later, earlier)
        self.excuse(limit, check, detail)

    def _skip_once(self, limit, check, subject):
        if self._is_new(limit, check, subject):
            self.skip(limit, check)

    def _is_new(self, *case):
        """Return whether this overlap is yet to be counted. Each renewal reports it again."""
        is_new = case not in self._judged
        self._judged.add(case)
        return is_new

    def _limit(self, victim, successor):
        """The limit that let `successor` in before the term of `victim` had expired, if any."""
        doubted = successor.term and victim in successor.owner.monitor.knowledge.doubted
        if doubted and victim.displaced:
            return Limit.GO_NAMESAKE
        if successor.term in self.hasty:
            return None
        if victim.overrun_blindly:
            return Limit.VERSION_REUSED
        if is_go(successor.owner):
            if victim.copy_taken_by_go and not victim.blanked:
                return Limit.RENEWALS_UNDONE
            return Limit.GO_TOOK if victim.blanked else victim.undone and Limit.RESTORE
        knows = successor.owner.monitor.knowledge.knows.get(victim)
        if knows is Knows.CLAIM and victim in successor.unseen_at_start:
            # An outside edit put that term back, when the successor had already started.
            knows = None
        if knows is Knows.RESET:
            return None
        if victim.undone:
            return Limit.RESTORE
        if knows is Knows.CLAIM and not victim.released_by:
            return victim.rewound and Limit.RENEWALS_UNDONE
        if victim.erased and victim not in self._go_erased and not knows:
            return Limit.NEVER_SAW
        if victim.released_by:
            return Limit.FORGED_RELEASE if victim.released_by is OUTSIDE_EDITOR else Limit.GO_WROTE
        if victim in self._go_erased:
            return victim.blanked and Limit.GO_WROTE
        return victim.erased and Limit.MISSED_RESET


def is_go(process):
    return hasattr(process, "timed_uid")
