"""The simulation of shards notices a rule that is missing."""

from itertools import chain

import pytest

from tests.simulation.shards.rules import MUTANTS
from tests.simulation.shards.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
# The check that each trips, and a seed that shows it. They only save time: after a change of the
# histories, `python -m tests.simulation.shards.mutants` finds new ones.
CAUGHT = {
    "shard 1: a shard's term lies within its seat's": ("within the seat", 262),
    "shard 5: failed writes back off": ("no spinning", 1072),
    "shard 6: a silent member is fenced": ("even split", 0),
    "shard 10: and never at rest": ("rest", 0),
    "shard 2: a seat that does not say claims all": ("one owner", 5),
    "shard 2: claims count for their own write only": ("one owner", 336),
    "shard 3: no start on a rival's claim": ("one owner", 0),
    "shard 3: a list comes first": ("one owner", 410),
    "shard 3: no start on a claim that is being dropped": ("own claim", 824),
    "shard 3: the token is the claim's version": ("rising tokens", 72),
    "shard 4: a claim stays until the work has ended": ("release after work", 0),
    "shard 4: one change is in flight": ("own claim", 401),
    "shard 6: no sooner than free_at": ("sound fence", 0),
    "shard 6: no start after a wipe": ("one owner", 13),
    "shard 6: the table tells of wipes": ("one owner", 12),
    "shard 6: and of their duration": ("one owner", 102),
    "shard 6: a wiped member is struck only after it": ("one owner", 66),
    "shard 6: a new uid is a wipe": ("one owner", 138),
    "shard 6: so is an emptied seat": ("one owner", 30),
    "shard 6: and an earlier term": ("one owner", 12),
    "shard 6: and an older write": ("one owner", 49),
    "shard 6: and erased claims": ("one owner", 175),
    "shard 8: no start beside another count": ("one count", 1),
    "shard 11: a load stamps first": ("stamp first", 3),
    "shard 11: the stamp carries what was saved": ("confirmed save", 34),
    "shard 12: a copy is written where the values are gone": ("write-back", 15),
    "shard 12: a list in each minute": ("write-back", 69),
    "shard 12: a check after a shard's work has ended": ("write-back", 15),
    "shard 12: the claim stays until that check is over": ("write-back", 15),
    "shard 12: the release waits for that check": ("write-back", 15),
    "shard 12: the exit waits for the write-backs": ("confirmed save", 124),
    "shard 13: no load beside later checkpoints of another count": ("no silent reset", 143),
    "shard 12: an owner's copy is written over an older one": ("write-back", 663),
    "shard 12: no copy is written over a later one": ("write-back", 3),
    "shard 12: an owner's copy is written over its own older values": ("write-back", 369),
    "shard 12: no copy is written over a later owner's values": ("confirmed save", 34),
}


@pytest.mark.parametrize(
    "rule", sorted({*CAUGHT, *(m.rule for m in MUTANTS if m.is_for_the_search)})
)
def test_the_search_alone_catches_the_want_of_a_rule(rule):
    check, seed = CAUGHT[rule]
    with BY_RULE[rule].applied():
        failures = (search([each]).failure for each in chain([seed], range(2000)))
        failure = next(each for each in failures if each and each.check == check)
    assert f"tests.simulation.shards --histories 1 --seed {failure.seed} " in failure.report
    assert not search([failure.seed]).failure, "that history fails with the rule too"
