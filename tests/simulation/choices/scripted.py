"""The scripted world of an election, with replicas that have a preference."""

from itertools import chain, repeat

from aioleader._core import messages as m
from aioleader._core.preference import Preference
from aioleader._core.record import Invitation
from aioleader._core.timing import Timing
from tests.simulation import scripted
from tests.simulation.choices.replica import Chooser
from tests.simulation.choices.requests import ChoiceWorld
from tests.simulation.store import OUTSIDE_EDITOR


class ScriptedReplica(Chooser, scripted.ScriptedReplica):
    @property
    def outcomes(self):
        """For each `resign(to=)`, the class of its error, or `None`."""
        settled = (action for _, action in self.actions if isinstance(action, m.InviteAnswered))
        return [each.error and type(each.error) for each in settled]

    def rest(self, seconds):
        self.run(self._step, m.BackOff(seconds))

    def answer(self, *answers):
        """Make the `eligible` check give these answers in order, and then repeat the last."""
        self.answers = chain(answers, repeat(answers[-1]))


class ScriptedWorld(scripted.ScriptedWorld, ChoiceWorld):
    timing = Timing.checked()

    def join(self, name, rank=None, preempt_after=None, eligible=None, identity=None, polls=False):
        """Start a replica. `eligible` is what its check says, if it has one."""
        preference = Preference(rank, preempt_after, eligible is not None, pod=f"pod-{name}")
        replica = ScriptedReplica(
            self, name, self.timing, identity, not polls, preference=preference
        )
        replica.answer(eligible)
        self.wait()
        return replica

    def operator_invites(self, to):
        record = self.store.record
        self.requests.invited(record.term, to, OUTSIDE_EDITOR)
        self.store.edit(invitation=Invitation(record.term, record.spec.transitions, to))

    def time_until_led_by(self, replica):
        start, terms = self.now, len(replica.tokens)
        while len(replica.tokens) == terms:
            assert self.now < start + 60
            self.wait()
        return replica.times(m.Begin)[terms] - start


def led_by_a(rank=None, **options):
    world = ScriptedWorld()
    a = world.join("a", rank, **options)
    while not a.leads:
        assert world.now < 3
        world.wait()
    return world, a
