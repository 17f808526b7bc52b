"""Fifteen hundred histories, and proof that the checks on them have teeth."""

import functools

import attrs
import pytest

from tests.simulation.families import DRIFT, FAMILIES, family_of, seeds_about
from tests.simulation.history import History
from tests.simulation.limits import Limit
from tests.simulation.mutants import story_fails
from tests.simulation.overrun import OverrunExit
from tests.simulation.rules import MUTANTS
from tests.simulation.rules.mutant import Mutant
from tests.simulation.scheduled import Scheduled
from tests.simulation.search import search
from tests.support.paths import CHECKOUT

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
    "save 7: also if its term was seen to begin": "saves, and Leases that are deleted or replaced",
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


@pytest.mark.parametrize("first", range(0, 1500, 500))
def test_no_history_breaks_a_promise(first):
    summary = search(range(first, first + 500))
    if summary.failure:
        pytest.fail(summary.failure.report, pytrace=False)
    assert summary.terms > summary.histories == 500
    assert len(summary.by_family) == len(FAMILIES)


def test_a_seed_always_gives_the_same_history():
    def story(seed):
        history = History(seed, family_of(seed))
        history.run()
        return history.world.story(lines=10_000)

    assert story(0) == story(0) != story(1)


def test_a_strict_family_excuses_nothing():
    (lenient,) = (family for family in FAMILIES if family.name == "a hidden claim")
    assert search(range(20), family=lenient).excused
    assert search(range(20), family=attrs.evolve(lenient, strict=True)).failure


def test_each_excuse_names_a_limit_that_the_manual_states():
    manual = (CHECKOUT / "docs" / "guarantees.md").read_text()
    assert [limit.name for limit in Limit if f"**{limit.heading}.**" not in manual] == []


def test_an_overrun_that_the_default_exit_prevents_is_not_excused():
    no_exit = Mutant("the exit", OverrunExit._check, "process.exit()", "pass", story=None)
    (lenient,) = (family for family in FAMILIES if family.name == "everything at once")
    with no_exit.applied():
        assert "overruns" in search(range(ENOUGH), family=lenient).failure.report


def test_drift_a_twentieth_past_the_promised_ratio_is_caught():
    failure = search(range(ENOUGH), family=attrs.evolve(DRIFT, drift_excess=1.05)).failure
    assert failure.check in ("one leader", "sound claim")


@pytest.mark.parametrize("rule", BY_RULE)
def test_a_story_fails_without_the_rule(rule):
    assert story_fails(BY_RULE[rule])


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
