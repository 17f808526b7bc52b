"""Two thousand histories, and proof that the checks on them have teeth."""

import attrs
import pytest

from tests.simulation.families import DRIFT, FAMILIES, family_of
from tests.simulation.history import History
from tests.simulation.mutants import story_fails
from tests.simulation.rules import MUTANTS
from tests.simulation.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
ENOUGH = range(5000)  # A search ends at its first failure, most often within a hundred.


@pytest.mark.parametrize("first", range(0, 2000, 500))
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


def test_drift_a_twentieth_past_the_promised_ratio_is_caught():
    failure = search(ENOUGH, family=attrs.evolve(DRIFT, drift_excess=1.05)).failure
    assert failure.check in ("one leader", "sound claim")


@pytest.mark.parametrize("rule", BY_RULE)
def test_a_story_fails_without_the_rule(rule):
    assert story_fails(BY_RULE[rule])


@pytest.mark.parametrize("rule", [mutant.rule for mutant in MUTANTS if mutant.is_for_the_search])
def test_the_search_alone_misses_no_rule_of_safety(rule):
    with BY_RULE[rule].applied():
        failure = search(ENOUGH).failure
    assert failure
    assert failure.check not in ("no exception", "liveness")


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
    ],
)
def test_the_search_trips_each_check_and_tells_how(check, rule):
    with BY_RULE[rule].applied():
        failure = search(ENOUGH).failure
    assert failure.check == check
    assert f"--seed {failure.seed} " in failure.report
    assert "starts with a duration" in failure.report or "FAULT" in failure.report
