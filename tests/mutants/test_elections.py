"""The simulation of elections, saves, schedules and proofs notices a rule that is missing."""

import functools

import pytest

from tests.simulation.families import family_of, seeds_about
from tests.simulation.rules import MUTANTS
from tests.simulation.rules.mutant import Mutant
from tests.simulation.scheduled import Scheduled
from tests.simulation.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
ENOUGH = 5000  # A search ends at its first failure, most often within a hundred.
# These take far longer, so only the family that catches them is searched here, to save time.
CAUGHT_IN = {
    "holder 2: nor if it is stamped in the same second": "beside an eager Go",
    "holder 2: but not if a copy has left before": "a missed claim",
    "follower 3: also after a deletion": "a restore",
    "save 3: the holder keeps its own copy": "saves on a sound network",
    "save 3: so does its release": "saves on a sound network",
    "save 3: an equal one is not": "saves on a sound network",
    "save 7: a candidate restores before it leaves": "a deleted Lease that has saves",
    "save 7: an acquisition carries the copy": "saves, and Leases that are deleted or replaced",
    "save 7: a newcomer's saves stand": "saves, and Leases that are deleted or replaced",
    "proof 4: and a write over a Go namesake's": "an old term put back",
    "proof 4: whose longer duration is no hand's": "an old term put back",
}
CAUGHT_IN |= {
    rule: "interrupted runs, and renames"
    for rule in BY_RULE
    if rule.startswith(
        ("schedule 1: but", "schedule 2: and", "schedule 5: and", "schedule 7", "schedule 8")
    )
}


@functools.cache  # Two tests ask about some rules.
def first_failure_without(mutant, first_seed=0):
    seeds = seeds_about(mutant.topic, ENOUGH, first_seed)
    if name := CAUGHT_IN.get(mutant.rule):
        seeds = (seed for seed in seeds if family_of(seed).name == name)
    with mutant.applied():
        failure = search(seeds).failure
    assert failure
    assert not search([failure.seed]).failure, "that history fails with the rule too"
    return failure


@pytest.mark.parametrize("rule", [mutant.rule for mutant in MUTANTS if mutant.is_for_the_search])
def test_the_search_alone_misses_no_rule_of_safety(rule):
    assert first_failure_without(BY_RULE[rule]).check not in ("no exception", "liveness")


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        ("one leader", "follower 4: a release has duration 1"),
        ("sound claim", "follower 3: each change restarts it"),
        ("rising tokens", "the token is the version"),
        ("release after work", "holder 5: no release while ousted work runs"),
        ("own release", "follower 4: only on their own annotation"),
        ("liveness", "follower 5: a takeover at free_at"),
        ("liveness", "follower 3: and not once it is put back"),
        ("liveness", "follower 3: or by the annotation"),
        ("no spinning", "holder 3: the deadline ends a term"),
        ("request rate", "holder 4: failures back off"),
        ("no copies", "holder 4: no copy of what waits in its own queue"),
        ("no needless loss", "holder 1: a conflict is no loss"),
        ("no needless loss", "holder 3: nor does the count of transitions"),
        ("confirmed save", "save 3: the holder keeps its own copy"),
        ("written back", "save 7: lost data is written back"),
        ("harmless restore", "save 7: a restore is no release"),
        ("left absent", "save 7: a deleted Lease is left absent for a moment"),
        ("late save", "save 2: none outlives its term"),
        ("removal", "save 3: a higher number is adopted"),
        ("term kept", "save 5: a plain renewal follows a failure"),
        ("prompt save", "save 1: one that did not land is sent again"),
        ("gap", "save 1: saves leave a gap"),
        ("no second run", "schedule 4: a start moves the mark"),
        ("no silent drop", "schedule 2: so are skipped ones"),
        ("tries", "schedule 1: tries are bounded"),
        ("no second run", "schedule 7: a process remembers its finish"),
        ("pause", "schedule 6: a failure is followed by a pause"),
        ("previous", "schedule 9: the mark keeps the slot of the last success"),
        ("prompt takeover", "proof 2: so does the last"),
        ("prompt takeover", "proof 4: also for the next to die"),
    ],
)
def test_the_search_trips_each_check_and_tells_how(check, rule):
    failure = first_failure_without(BY_RULE[rule])
    for _ in range(5):  # The lack of one rule can trip several checks, in any order.
        if failure.check != check:
            failure = first_failure_without(BY_RULE[rule], failure.seed + 1)
    assert failure.check == check
    assert f"--seed {failure.seed} " in failure.report
    assert len(failure.report.splitlines()) > 5


def test_a_run_that_starts_before_its_mark_is_stored_is_caught():
    hasty = Mutant(
        "the mark comes first",
        Scheduled.job,
        "elif error:",
        "elif False:",
        story=None,
        topic="saves",
    )
    assert first_failure_without(hasty).check == "recorded first"
