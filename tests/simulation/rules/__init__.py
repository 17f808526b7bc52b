"""The rules that have a marker in the source, each with an edit that takes it out and a test.

These are the safety rules, and a few others whose absence shows that a check of the simulation
works. `markers` says how a mutant finds its code, and `edits` what it can do there.
"""

import attrs

from tests.simulation.rules import elections, proofs, restoring, saves, schedules

_ABOUT_SAVES = saves.MUTANTS + restoring.MUTANTS + schedules.MUTANTS

MUTANTS = [
    *elections.MUTANTS,
    *(attrs.evolve(each, topic="saves") for each in _ABOUT_SAVES),
    *(attrs.evolve(each, topic="proofs") for each in proofs.MUTANTS),
]
