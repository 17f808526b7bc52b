"""The simulation of elections, saves, schedules and proofs notices a rule that is missing."""

import functools

import pytest

from tests.simulation.families import family_of, seeds_about
from tests.simulation.rules import MUTANTS
from tests.simulation.rules.edits import never
from tests.simulation.rules.mutant import Mutant
from tests.simulation.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
ENOUGH = 5000  # A search ends at its first failure, most often within a hundred.
# These take far longer, so only the family that catches them is searched here, to save time.
CAUGHT_IN = {
    "same-second-moves-no-deadline": "beside an eager Go",
    "deadline-counts-from-first-send": "drifting clocks",
    "lower-version-after-deletion-starts-wait": "a restore",
    "holder-keeps-own-saves": "saves on a sound network",
    "release-carries-own-saves": "saves on a sound network",
    "stale-copy-is-not-adopted": "saves on a sound network",
    "restore-before-leaving": "a deleted Lease that has saves",
    "acquisition-carries-own-saves": "saves, and Leases that are deleted or replaced",
    "restore-spares-saves-of-newcomer": "saves, and Leases that are deleted or replaced",
    "returning-write-starts-wait": "an old term put back",
    "go-holder-of-same-name-may-lengthen-duration": "an old term put back",
}
CAUGHT_IN |= dict.fromkeys(
    [
        "single-attempt-never-starts-twice",
        "skipped-retry-is-logged",
        "change-of-timetable-repeats-no-slot",
        "last-try-is-remembered-across-terms",
        "finish-counts-after-other-tries",
        "finish-closes-only-its-own-slot",
        "renamed-schedule-keeps-position",
        "rename-follows-latest-name",
        "slot-finished-under-other-name-is-skipped",
        "chains-of-renames-are-followed",
        "open-slot-finished-under-other-name-is-skipped",
        "single-attempt-holds-across-names",
    ],
    "interrupted runs, and renames",
)
CAUGHT_IN |= {
    mutant.rule: "requests to schedules"
    for mutant in MUTANTS
    if mutant.test and mutant.test.__module__.endswith("test_requests")
}


@functools.cache  # Two tests ask about some rules.
def first_failure_without(mutant, first_seed=0):
    name = CAUGHT_IN.get(mutant.rule)
    seeds = seeds_about(mutant.topic, 4 * ENOUGH if name else ENOUGH, first_seed)
    if name:
        seeds = (seed for seed in seeds if family_of(seed).name == name)
    with mutant.applied():
        failure = search(seeds).failure
    assert failure
    assert not search([failure.seed]).failure, "that history fails with the rule too"
    return failure


@pytest.mark.parametrize("rule", [mutant.rule for mutant in MUTANTS if mutant.is_for_the_search])
def test_the_search_alone_catches_each_missing_safety_rule(rule):
    assert first_failure_without(BY_RULE[rule]).check not in ("no exception", "liveness")


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        ("one leader", "release-has-duration-1"),
        ("sound claim", "each-change-restarts-wait"),
        ("rising tokens", "token-is-version"),
        ("release after work", "no-release-while-lost-work-runs"),
        ("own release", "no-release-of-other-annotation"),
        ("liveness", "takeover-at-expiry"),
        ("liveness", "undone-edit-ends-its-wait"),
        ("liveness", "annotation-exposes-edited-duration"),
        ("no spinning", "deadline-ends-term"),
        ("request rate", "failed-requests-back-off"),
        ("no copies", "queued-request-is-not-sent-twice"),
        ("no needless loss", "conflict-ends-no-term"),
        ("no needless loss", "edit-of-transitions-ends-no-term"),
        ("confirmed save", "holder-keeps-own-saves"),
        ("written back", "lost-data-is-restored"),
        ("harmless restore", "restore-is-no-release"),
        ("left absent", "deleted-lease-stays-absent-briefly"),
        ("late save", "no-save-outlives-term"),
        ("removal", "holder-adopts-later-copy"),
        ("term kept", "failed-save-costs-no-term"),
        ("prompt save", "unconfirmed-save-is-sent-again"),
        ("gap", "saves-leave-gap-for-other-writers"),
        ("no second run", "start-advances-position"),
        ("no silent drop", "skipped-slots-are-logged"),
        ("tries", "tries-are-bounded"),
        ("no second run", "last-try-is-remembered-across-terms"),
        ("pause", "retry-waits-for-pause"),
        ("previous", "slot-of-last-success-is-kept"),
        ("one effect", "request-takes-effect-once"),
        ("confirmed request", "sender-waits-for-record"),
        ("pause holds", "pause-starts-no-slot"),
        ("later run", "cancel-keeps-its-first-target"),
        ("prompt takeover", "last-state-is-proof-too"),
        ("prompt takeover", "several-deaths-are-remembered"),
    ],
)
def test_each_check_fails_for_some_mutant_and_reports_how_to_replay_it(check, rule):
    failure = first_failure_without(BY_RULE[rule])
    for _ in range(5):  # The lack of one rule can trip several checks, in any order.
        if failure.check != check:
            failure = first_failure_without(BY_RULE[rule], failure.seed + 1)
    assert failure.check == check
    assert f"--seed {failure.seed} " in failure.report
    assert len(failure.report.splitlines()) > 5


def test_a_run_that_starts_before_its_record_is_stored_is_caught():
    hasty = Mutant("run-starts-only-once-recorded", never, topic="saves")
    assert first_failure_without(hasty).check == "recorded first"
