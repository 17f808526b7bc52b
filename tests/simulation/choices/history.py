"""One history, which goes on after a leader has returned: until the right one leads, at rest."""

from math import ceil, inf

from aioleader._core import messages as m
from aioleader._core.store import Purpose
from tests.simulation.choices.fleet import ChoiceFleet
from tests.simulation.choices.monitor import rank_of
from tests.simulation.choices.requests import ChoiceWorld, names_the_term
from tests.simulation.history import History, liveness_bound
from tests.simulation.judge import is_go
from tests.simulation.limits import Limit, Violation
from tests.simulation.store import commit_of


class ChoiceHistory(History):
    def __init__(self, seed, family):
        super().__init__(seed, family, ChoiceWorld, ChoiceFleet)
        self.world.fleet = self.fleet

    def run(self):
        super().run()
        world = self.world
        world.over, world.judge.on_leader = False, lambda sent: None
        self.fleet.stop_flipping()
        world.note("", "no check changes its answer from here on")
        while self._settle():
            if self._check_rest():
                return
        world.judge.skip(Limit.MIXED_PERIODS, "right leader, and at rest")

    def _settle(self):
        """Run until one term has lasted for a while, with nobody who should take its place.

        Returns `False` if that does not happen, for a reason that the manual allows.
        """
        world, fleet = self.world, self.fleet
        pause = max(timing.lease_duration for timing in fleet.timings)
        true_term, since, handovers = None, world.now, 0
        while True:
            world.run(pause / 2)
            if (holds := world.store.head.true_term) and holds is not true_term:
                true_term, since, handovers = holds, world.now, handovers + 1
            flaw = self._flaw()
            if not flaw and world.now >= since + pause:
                return True
            # Each may lose one term by its check or its pod's end, and one to a better rank.
            if handovers > 2 * len(fleet.alive) + 2:
                if self._may_go_on_preempting():
                    return False
                raise Violation("right leader", "the Lease keeps changing hands")
            if world.now > max(since, world.calm_at) + pause + liveness_bound(fleet.everyone):
                raise Violation("right leader", flaw)

    def _may_go_on_preempting(self):
        """A favourite with no watch needs a head start that is as long as its own step of rank."""
        favourites = (each for each in self.fleet.choosers if self._preempts(each))
        return not self.fleet.keeps_one_pace and any(each.polls for each in favourites)

    def _preempts(self, process):
        return process.preference.preempt_after is not None and self._could_follow(process)

    def _could_follow(self, process):
        return self.fleet.stays_eligible(process) and not process.terminating

    def _flaw(self):
        holder, record = self.fleet.holder, self.world.store.record
        if not holder or not (is_go(holder) or holder.monitor.valid):
            return "nobody leads"
        if is_go(holder):
            return None
        if record.term and record.resign == record.term:
            return f"{holder} is asked to resign"
        if not (holder.monitor.leads and self.fleet.stays_eligible(holder)):
            return f"{holder} should have stepped down"
        if names_the_term(record) and (record.invitation.to or not holder.terminating):
            return f"{holder} leaves an invitation standing"
        for other in self.fleet.choosers:
            if self._preempts(other) and rank_of(other) < rank_of(holder):
                return f"{holder} leads, and {other} outranks it"
            if holder.terminating and self._could_follow(other):
                return f"{holder} is terminating, and {other} could follow"
        return None

    def _awaits_handover(self, replica):
        """Whether it has asked for the Lease so lately that it may still be polling for a release.

        A Go replica that took over under the last holder's identity ignores such a request.
        """
        longest = (replica.timing.lease_duration + replica.timing.shutdown_grace) / replica.rate
        return any(
            time > self.world.now - longest and getattr(action, "purpose", None) is Purpose.ASK
            for time, action in replica.actions
        )

    def _check_rest(self):
        """The holder renews and saves, those with no watch poll, and that is all.

        Returns `False` if the fleet turned out not to be idle, so that the check has to be
        repeated.
        """
        world, holder = self.world, self.fleet.holder
        start, started = world.now, len(self.fleet.everyone)
        # One whose watch has died may have yet to find out who leads.
        shown = (each.monitor.knowledge.record for each in self.fleet.choosers)
        all_know = all(
            each and commit_of(each).true_term is world.store.head.true_term for each in shown
        )
        is_asked_in_vain = is_go(holder) and any(map(self._awaits_handover, self.fleet.choosers))
        period = holder.timing.retry_period / holder.rate
        world.run(3 * period)
        was_refusing = start < world.store.refuses_until + holder.timing.lease_duration
        was_restarted = len(self.fleet.everyone) > started
        is_refusing = world.store.refusal and was_refusing
        if was_restarted or not all_know or is_refusing or is_asked_in_vain:
            return False
        world.requests.count["rests"] += 1
        # A follower also reads when the holder has been silent for half its duration.
        seems_silent = period > holder.timing.lease_duration / 2 - 0.02
        for replica in self.fleet.choosers:
            sent = [
                (time, action.purpose)
                for time, action in replica.actions
                if time > start and isinstance(action, m.Request)
            ]
            own_period = replica.timing.retry_period / replica.rate
            polls = replica.polls * ceil(3 * period / own_period - 1e-6)
            if replica is holder:
                allowed, most = {Purpose.RENEW}, inf if self.family.saves else 3
            elif polls and own_period + period > holder.timing.lease_duration:
                # It can miss every renewal in a duration. Its write then conflicts, and it reads.
                allowed, most = {Purpose.READ, Purpose.ACQUIRE}, 3 * polls + 3
            else:
                allowed, most = {Purpose.READ}, polls + seems_silent * 3
            if len(sent) > most or any(purpose not in allowed for _, purpose in sent):
                raise Violation("at rest", f"{replica} sends {sent}")
        return True
