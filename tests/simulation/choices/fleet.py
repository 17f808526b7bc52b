"""The election's fleet, in which each seat has a preference."""

from functools import partial
from itertools import cycle, repeat

from aioleader._core.preference import Preference
from tests.simulation.choices.replica import Chooser
from tests.simulation.fleet import Fleet

RANKS = [None, 0, 0, 1, 1, 2, 3, 8, 20]
ANSWERS = [[True], [True], [True, False], [False, True], [True] * 3 + [False] * 4, [False]]


class ChoiceFleet(Fleet):
    def __init__(self, world, family):
        super().__init__(world, family)
        self._preempting = self._random.choice([0, 0.5, 1])
        self._checking = self._random.choice([0, 0.5, 1])
        self._preferences, self._answers = {}, {}  # By seat.
        self._seats = {}

    @property
    def choosers(self):
        return [process for process in self.alive if isinstance(process, Chooser)]

    @property
    def keeps_one_pace(self):
        """Whether one step of rank is the same delay for all replicas."""
        return len(self.timings) == 1 and not self._drifts

    def prefer(self, seat, rank, preempt_after=None):
        self._preferences[seat] = Preference(rank, preempt_after, pod=f"pod-{seat}")

    def calm_down(self):
        """A leader is promised only while someone stays eligible. The other replicas' checks may go
        on changing their answers."""
        super().calm_down()
        self._answer_always("a", True)
        self._world.disturb(max(each.timing.retry_period / each.rate for each in self.everyone))

    def stop_flipping(self):
        for seat in "bcde":
            self._answer_always(seat, self._random.random() < 0.7)

    def stays_eligible(self, process):
        if not (isinstance(process, Chooser) and process.preference.has_check):
            return True
        return self._answers[self._seats[process]] == [True]

    def _answer_always(self, seat, answer):
        self._answers[seat] = [answer]
        for process in self.choosers:
            if self._seats[process] == seat:
                process.answers = repeat(answer)

    def start(self, seat, *more, **options):
        process = super().start(seat, *more, **options)
        self._seats[process] = seat
        return process

    def _kind_for(self, seat):
        if seat not in self._preferences:
            self._preferences[seat] = self._draw_preference(seat)
        answers = self._answers.setdefault(seat, self._random.choice(ANSWERS))
        return partial(Chooser, preference=self._preferences[seat], answers=cycle(answers))

    def _draw_preference(self, seat):
        random = self._random
        rank = random.choice(RANKS)
        preempts = rank is not None and random.random() < self._preempting
        after = random.choice([0, 0.1, 0.3, 1]) * self.scale if preempts else None
        return Preference(rank, after, random.random() < self._checking, pod=f"pod-{seat}")
