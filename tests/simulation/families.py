"""The kinds of history. A seed decides the family, and then all that happens in it."""

from collections.abc import Callable
from itertools import count, islice

import attrs

from tests.simulation import faults, moments, pod_faults, save_faults, scenarios
from tests.simulation.history import History


@attrs.frozen
class Family:
    name: str
    kinds: list
    """Its faults, as (those to draw from, how many, in what share of the histories). A history
    keeps to a few kinds, so that they meet each other and themselves."""
    scenario: Callable = History.random_faults
    strict: bool = False
    """Whether the judge excuses nothing. Such a family has to stay clear of every `Limit`: its
    replicas have `exit_on="overrun"`, its Go replicas never release, and its outside edits wait
    until every follower has seen the holder's term."""
    sound_network: bool = False
    """Whether no message is lost or late, and no process is held up. Then a term must last until
    it is given up, and saves and takeovers must be prompt."""
    saves: bool = False  # Whether the work saves checkpoints, and runs a schedule.
    requests: bool = False  # Whether operators send requests, some beside the released version.
    renames: float = 0.0  # The share of histories in which replicas differ on that schedule's name.
    pods: bool = False  # Whether the processes run in pods, most of them with fast failover.
    leaky_pods: float = 0.0  # The share of pods in which a process can outlive its container.
    go_replicas: tuple = (0,)  # How many Go replicas there may be.
    noise: tuple = (0, 0, 0.05, 0.3)
    drifting: float = 0.0  # The share of its histories in which the clocks' rates differ.
    drift_excess: float = 1.0  # Above 1, they differ by more than is promised to be safe.
    weight: int = 1

    @property
    def topic(self):
        return "saves" if self.saves else "proofs" if self.pods else "elections"

    @property
    def moments(self):
        return moments.OF_ELECTIONS + self.saves * moments.OF_SAVES + self.pods * moments.OF_PROOFS

    def draw_kinds(self, random):
        kinds = []
        for pool, number, share in self.kinds:
            if random.random() < share:
                kinds += random.choices(pool, k=number)
        return kinds


def _scenario(name, scenario, **more):
    return Family(
        name, NO_EDITS, scenario, **{"go_replicas": (0, 1), "noise": (0, 0, 0, 0.05)} | more
    )


def _mixed(name, kinds, **more):
    return Family(name, kinds, **{"go_replicas": (0, 0, 1)} | more)


def _sound(name, kinds, **more):
    return _mixed(
        name, kinds, strict=True, sound_network=True, noise=(0,), go_replicas=(0,), **more
    )


def _without(pool, *unwanted):
    return [fault for fault in pool if fault not in unwanted]


NO_EDITS = [(faults.NETWORK, 2, 1), (faults.PROCESS, 2, 1), (faults.REPLICA_ONLY, 2, 1)]
GENTLE_EDITS = [*NO_EDITS, (faults.HARMLESS_EDITS, 1, 0.5), ([faults.mistype_duration], 1, 0.3)]
ANY_EDITS = [
    *NO_EDITS,
    (faults.HARMLESS_EDITS, 1, 0.5),
    (faults.EDITS, 3, 0.7),
    ([faults.restore], 2, 0.2),
]
# With a duration of 1, two more edits can forge a release.
PLAIN_EDITS = _without(faults.EDITS, faults.shorten_to_one, faults.scramble)
DEATHS = [faults.crash, faults.crash, pod_faults.kills_in_a_row]
POD_TROUBLE = [(DEATHS, 2, 1), (pod_faults.NO_PROOFS, 5, 1), (pod_faults.BAD_TIMING, 1, 0.5)]

# A process that is frozen cannot cancel its work, and drift leaves no margin to exit in.
DRIFT = Family(
    "drifting clocks",
    [
        (faults.NETWORK, 3, 1),
        (_without(faults.PROCESS, faults.freeze), 1, 1),
        (_without(faults.REPLICA_ONLY, faults.stall, faults.blocking_work), 1, 1),
    ],
    strict=True,
    go_replicas=(0, 0, 1),
    drifting=1,
)

FAMILIES = [
    Family("replicas alone", GENTLE_EDITS, strict=True, weight=2),
    Family("beside Go", GENTLE_EDITS, strict=True, go_replicas=(1,)),
    Family("edits that all can see", [*NO_EDITS, (PLAIN_EDITS, 4, 1)], strict=True, weight=2),
    Family(
        "beside an eager Go", NO_EDITS, scenarios.eager_go_follower, strict=True, go_replicas=(1,)
    ),
    DRIFT,
    Family("everything at once", ANY_EDITS, go_replicas=(0, 0, 0, 1, 1, 2), drifting=0.2, weight=3),
    _scenario("an erased term", scenarios.erased_term, weight=3),
    _scenario("a missed term", scenarios.missed_term),
    _scenario("a term that comes back", scenarios.term_that_comes_back),
    _scenario("a hidden term", scenarios.hidden_term),
    _scenario("an edit at a start", scenarios.edit_at_a_start),
    _scenario("a restore", scenarios.restore_to_a_free_lease),
    _mixed(
        "saves",
        [*NO_EDITS, (faults.HARMLESS_EDITS, 1, 0.5), (save_faults.GENTLE, 3, 1)],
        strict=True,
        saves=True,
        weight=2,
    ),
    _sound(
        "saves on a sound network",
        [
            ([faults.stop, faults.resign, faults.ask_to_resign, faults.label], 3, 1),
            ([save_faults.refused_saves], 1, 0.7),
            ([save_faults.stale_copy_under_a_leader], 2, 0.7),
            ([save_faults.removal_from_no_stale_copy], 1, 0.5),
            ([save_faults.removal_from_a_stale_copy_under_a_leader], 2, 0.3),
            ([save_faults.flood_of_saves], 1, 0.15),
        ],
        saves=True,
    ),
    _mixed(
        "saves, and Leases that are deleted or replaced",
        [*NO_EDITS, (save_faults.RESETS, 5, 1), (save_faults.ALL, 2, 0.5)],
        saves=True,
    ),
    _scenario(
        "a deleted Lease that has saves",
        scenarios.reset_with_saves,
        saves=True,
        strict=True,
        go_replicas=(0,),
        noise=(0,),
    ),
    Family(
        "interrupted runs, and renames",
        [*NO_EDITS, ([save_faults.refused_saves, save_faults.small_clock_step], 3, 1)],
        scenarios.interrupted_runs,
        strict=True,
        saves=True,
        renames=0.7,
    ),
    Family(
        "requests to schedules",
        [*NO_EDITS, ([save_faults.refused_saves, save_faults.small_clock_step], 3, 1)],
        scenarios.operated_schedule,
        strict=True,
        saves=True,
        requests=True,
    ),
    _mixed(
        "saves, pods and everything",
        [*ANY_EDITS, (save_faults.ALL, 6, 1), (DEATHS, 1, 0.5)],
        saves=True,
        pods=True,
        drifting=0.2,
    ),
    _mixed("pods", [*GENTLE_EDITS, *POD_TROUBLE], strict=True, pods=True, leaky_pods=0.3, weight=2),
    _sound(
        "kills on a sound network",
        [(DEATHS, 4, 1), ([faults.stop, faults.label, *pod_faults.BAD_TIMING], 2, 1)],
        pods=True,
    ),
    _mixed(
        "pods, and edits that all can see",
        [*NO_EDITS, (DEATHS, 3, 1), (PLAIN_EDITS, 2, 1), ([pod_faults.old_term_put_back], 3, 1)],
        strict=True,
        pods=True,
        go_replicas=(0,),
    ),
    _mixed(
        "pods and everything",
        [*ANY_EDITS, *POD_TROUBLE, ([pod_faults.old_term_put_back], 2, 0.7)],
        pods=True,
        leaky_pods=0.2,
        drifting=0.2,
    ),
    _scenario("an old term put back", scenarios.old_term_put_back, pods=True),
]
_TURNS = [family for family in FAMILIES for _ in range(family.weight)]


def family_of(seed):
    return _TURNS[seed % len(_TURNS)]


def seeds_about(topic, number, first=0):
    """Return seeds from `first` on, of the families that have this topic."""
    return islice((seed for seed in count(first) if family_of(seed).topic == topic), number)
