"""Each rule of the protocol, the edit that takes it out, and the story that then fails."""

import attrs

from tests.simulation.rules import elections, proofs, restoring, saves, schedules

_ABOUT_SAVES = saves.MUTANTS + restoring.MUTANTS + schedules.MUTANTS

MUTANTS = [
    *elections.MUTANTS,
    *(attrs.evolve(each, topic="saves") for each in _ABOUT_SAVES),
    *(attrs.evolve(each, topic="proofs") for each in proofs.MUTANTS),
]
