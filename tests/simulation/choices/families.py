"""The kinds of history in which the leader is chosen."""

import attrs

from tests.simulation import faults, moments, pod_faults, save_faults
from tests.simulation.choices import scenarios
from tests.simulation.choices.faults import FITNESS, INVITATIONS
from tests.simulation.families import (
    ANY_EDITS,
    DEATHS,
    DRIFT,
    GENTLE_EDITS,
    NO_EDITS,
    POD_TROUBLE,
    Family,
)

CHOICES = [(INVITATIONS, 4, 0.8), (FITNESS, 3, 0.7)]
HANDOVERS = [faults.stop, faults.resign, faults.reset_transitions, faults.ask_to_resign]


@attrs.frozen
class ChoiceFamily(Family):
    @property
    def moments(self):
        return super().moments + 2 * moments.OF_CHOICES


def _family(name, kinds, **more):
    return ChoiceFamily(name, [*kinds, *CHOICES], **more)


def _mixed(name, kinds, **more):
    return _family(name, kinds, **{"go_replicas": (0, 0, 1)} | more)


def _scenario(name, scenario):
    return _family(name, GENTLE_EDITS, scenario=scenario, strict=True, noise=(0, 0, 0, 0.05))


FAMILIES = [
    _mixed(
        "choices on a sound network",
        [(HANDOVERS, 2, 1)],
        strict=True,
        sound_network=True,
        noise=(0,),
        go_replicas=(0,),
    ),
    _family("choices alone", GENTLE_EDITS, strict=True),
    _mixed("choices beside others", [*GENTLE_EDITS, (HANDOVERS, 2, 1)], strict=True),
    _mixed("choices and drifting clocks", DRIFT.kinds, strict=True, drifting=1),
    _mixed("choices and everything", ANY_EDITS, go_replicas=(0, 0, 1, 2), drifting=0.2),
    _mixed("choices in pods", [*GENTLE_EDITS, *POD_TROUBLE], strict=True, pods=True),
    _mixed(
        "choices and saves",
        [*NO_EDITS, (faults.HARMLESS_EDITS, 1, 0.5), (save_faults.GENTLE, 3, 1)],
        strict=True,
        saves=True,
    ),
    _mixed(
        "choices, saves, pods and everything",
        [*ANY_EDITS, (save_faults.ALL, 3, 1), ([*DEATHS, pod_faults.old_term_put_back], 2, 0.7)],
        saves=True,
        pods=True,
        drifting=0.2,
    ),
    _scenario("a late acceptance", scenarios.late_acceptance),
    _scenario("a returning favourite", scenarios.returning_favourite),
]


def family_of(seed):
    return FAMILIES[seed % len(FAMILIES)]
