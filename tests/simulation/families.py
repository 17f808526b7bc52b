"""The kinds of history. A seed decides the family, and then all that happens in it."""

from collections.abc import Callable

import attrs

from tests.simulation import ambushes, faults
from tests.simulation.history import History


@attrs.frozen
class Family:
    name: str
    kinds: list
    """Its faults, as (those to draw from, how many, in what share of the histories). A history
    keeps to a few kinds, so that they meet each other and themselves."""
    plot: Callable = History.storm
    strict: bool = False
    """Whether the judge excuses nothing. Such a family has to stay clear of every `Limit`: its
    processes exit rather than overrun, its Go replicas never release, and its hand edits wait
    until every follower has seen the claim."""
    gophers: tuple = (0,)  # How many Go replicas there may be.
    noise: tuple = (0, 0, 0.05, 0.3)
    drifting: float = 0.0  # The share of its histories in which the clocks' rates differ.
    drift_excess: float = 1.0  # Above 1, they differ by more than is promised to be safe.
    weight: int = 1

    def draw_kinds(self, random):
        kinds = []
        for pool, number, share in self.kinds:
            if random.random() < share:
                kinds += random.choices(pool, k=number)
        return kinds


def _ambush(name, plot, weight=1):
    return Family(name, NO_HANDS, plot, gophers=(0, 1), noise=(0, 0, 0, 0.05), weight=weight)


def _without(pool, *unwanted):
    return [fault for fault in pool if fault not in unwanted]


NO_HANDS = [(faults.NETWORK, 2, 1), (faults.PROCESS, 2, 1), (faults.REPLICA_ONLY, 2, 1)]
GENTLE_HANDS = [*NO_HANDS, (faults.HARMLESS_EDITS, 1, 0.5), ([faults.mistype_duration], 1, 0.3)]

# A process that is frozen cannot cancel its work, and drift leaves no margin to exit in.
DRIFT = Family(
    "drifting clocks",
    [
        (faults.NETWORK, 3, 1),
        (_without(faults.PROCESS, faults.freeze), 1, 1),
        (_without(faults.REPLICA_ONLY, faults.stall), 1, 1),
    ],
    strict=True,
    gophers=(0, 0, 1),
    drifting=1,
)

FAMILIES = [
    Family("replicas alone", GENTLE_HANDS, strict=True, weight=2),
    Family("beside Go", GENTLE_HANDS, strict=True, gophers=(1,)),
    Family(
        "edits that all can see",
        # With a duration of 1, two more edits can forge a release.
        [*NO_HANDS, (_without(faults.EDITS, faults.shorten_to_one, faults.scramble), 4, 1)],
        strict=True,
        weight=2,
    ),
    Family("beside an eager Go", NO_HANDS, ambushes.eager_go_follower, strict=True, gophers=(1,)),
    DRIFT,
    Family(
        "everything at once",
        [
            *NO_HANDS,
            (faults.HARMLESS_EDITS, 1, 0.5),
            (faults.EDITS, 3, 0.7),
            ([faults.restore], 2, 0.2),
        ],
        gophers=(0, 0, 0, 1, 1, 2),
        drifting=0.2,
        weight=3,
    ),
    _ambush("a wiped claim", ambushes.wiped_claim, weight=3),
    _ambush("a missed claim", ambushes.missed_claim),
    _ambush("a claim that comes back", ambushes.claim_that_comes_back),
    _ambush("a hidden claim", ambushes.hidden_claim),
    _ambush("an edit at a start", ambushes.edit_at_a_start),
    _ambush("a restore", ambushes.restore_to_a_free_lease),
]
_TURNS = [family for family in FAMILIES for _ in range(family.weight)]


def family_of(seed):
    return _TURNS[seed % len(_TURNS)]
