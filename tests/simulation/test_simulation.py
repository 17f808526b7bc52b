"""Two thousand histories, and proof that the checks on them have teeth."""

import pytest

from tests.simulation.history import History
from tests.simulation.mutants import story_fails
from tests.simulation.rules import MUTANTS
from tests.simulation.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_no_history_breaks_a_promise(first):
    summary = search(range(first, first + 500))
    if summary.failure:
        pytest.fail(summary.failure.report, pytrace=False)
    assert summary.terms > summary.histories == 500


def test_a_seed_always_gives_the_same_history():
    def story(seed):
        history = History(seed)
        history.run()
        return history.world.story(lines=10_000)

    assert story(1) == story(1) != story(2)


@pytest.mark.parametrize("rule", BY_RULE)
def test_a_story_fails_without_the_rule(rule):
    assert story_fails(BY_RULE[rule])


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        ("one leader", "follower 4: a release has no annotation"),
        ("sound claim", "follower 5: no takeover before free_at"),
        ("rising tokens", "the token is the version"),
        ("release after work", "holder 5: no release while ousted work runs"),
        ("own release", "holder 6: no release of another's claim"),
        ("liveness", "follower 5: a takeover at free_at"),
        ("no spinning", "holder 3: the deadline ends a term"),
        ("request rate", "holder 4: failures back off"),
        ("no needless loss", "holder 1: a conflict is no loss"),
    ],
)
def test_the_search_trips_each_check_and_tells_how(check, rule):
    with BY_RULE[rule].applied():
        failure = search(range(2000)).failure
    assert failure.check == check
    assert f"--seed {failure.seed} " in failure.report
    assert "starts with a duration" in failure.report or "FAULT" in failure.report
