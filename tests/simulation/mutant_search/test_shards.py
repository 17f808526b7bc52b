"""The simulation of shards notices a rule that is missing."""

from itertools import chain

import pytest

from tests.simulation.shards.rules import MUTANTS
from tests.simulation.shards.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
# The check that each trips, and a seed that shows it. They only save time: after a change of the
# histories, `python -m tests.simulation.shards.mutants` finds new ones.
CAUGHT = {
    "shard-term-lies-within-seat-term": ("within the seat", 2382),
    "failed-table-writes-back-off": ("no spinning", 1827),
    "silent-member-is-fenced": ("even split", 0),
    "no-list-at-rest": ("rest", 0),
    "seat-without-claims-blocks-all-shards": ("one owner", 5),
    "claims-count-only-in-own-write": ("one owner", 403),
    "no-start-on-shard-claimed-by-another": ("one owner", 0),
    "no-start-before-list": ("one owner", 520),
    "watch-replaces-list-only-if-all-versions-match": ("one owner", 35),
    "watch-reveals-absent-seat-as-a-list-does": ("one owner", 81),
    "no-start-on-claim-being-dropped": ("own claim", 911),
    "shard-token-is-version-of-claim": ("rising tokens", 93),
    "claim-stays-until-work-ends": ("release after work", 0),
    "one-change-of-claims-in-flight": ("own claim", 3038),
    "no-fencing-before-expiry": ("sound fence", 0),
    "no-start-soon-after-reset": ("one owner", 13),
    "table-reveals-unseen-deletion": ("one owner", 12),
    "unseen-deletion-waits-duration-in-table": ("one owner", 104),
    "entry-stays-during-wait-after-reset": ("one owner", 35),
    "new-uid-of-seat-starts-wait": ("one owner", 81),
    "emptied-seat-starts-wait": ("one owner", 150),
    "earlier-term-in-seat-starts-wait": ("one owner", 12),
    "older-write-of-seat-starts-wait": ("one owner", 36),
    "edited-claims-start-wait": ("one owner", 59),
    "no-start-beside-other-count": ("one count", 1),
    "load-waits-for-own-stamp": ("stamp first", 3),
    "stamping-keeps-saved-values": ("confirmed save", 62),
    "copy-replaces-missing-values": ("write-back", 15),
    "checkpoints-are-listed-periodically": ("write-back", 337),
    "checkpoints-are-checked-after-work": ("write-back", 15),
    "claim-stays-until-checkpoints-are-checked": ("write-back", 15),
    "release-waits-for-checkpoint-check": ("write-back", 15),
    "exit-waits-for-write-backs": ("confirmed save", 131),
    "no-load-if-other-count-saved-later": ("no silent reset", 86),
    "copy-replaces-values-of-earlier-owner": ("write-back", 958),
    "copy-spares-own-later-values": ("write-back", 96),
    "copy-replaces-own-older-values": ("write-back", 2516),
    "copy-spares-values-of-later-owner": ("confirmed save", 4639),
    "claims-count-until-seat-is-released": ("one owner", 1509),
    "own-checkpoints-may-be-outdated": ("no silent reset", 4456),
    "schedule-records-are-written-back-too": ("write-back", 43),
    "schedules-are-carried-over": ("no repeated slot", 137),
    "slot-that-some-shard-missed-stays-open": ("no dropped slot", 68),
    "no-finished-slot-starts-afresh": ("no repeated slot", 137),
    "keys-are-checked-with-their-shard": ("write-back", 43),
    "creating-write-carries-no-save": ("late save", 2321),
}


@pytest.mark.parametrize(
    "rule", sorted({*CAUGHT, *(m.rule for m in MUTANTS if m.is_for_the_search)})
)
def test_the_search_alone_catches_a_missing_rule_of_shards(rule):
    check, seed = CAUGHT[rule]
    with BY_RULE[rule].applied():
        failures = (search([each]).failure for each in chain([seed], range(2000)))
        failure = next(each for each in failures if each and each.check == check)
    assert f"tests.simulation.shards --histories 1 --seed {failure.seed} " in failure.report
    assert not search([failure.seed]).failure, "that history fails with the rule too"
