"""Each rule of the protocol, the edit that takes it out, and the story that then fails."""

import attrs

from tests.simulation.rules import elections, proofs, saves, schedules

MUTANTS = [
    *elections.MUTANTS,
    *(attrs.evolve(each, topic="saves") for each in saves.MUTANTS + schedules.MUTANTS),
    *(attrs.evolve(each, topic="proofs") for each in proofs.MUTANTS),
]
