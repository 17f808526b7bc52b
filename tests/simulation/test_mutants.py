"""Each mutant still applies, and its test then fails. `nox -s mutants` goes on to search."""

import ast
import importlib
import sys

import pytest

import aioleader
from tests.simulation import rules
from tests.simulation.choices import rules as choice_rules
from tests.simulation.locks import rules as lock_rules
from tests.simulation.mutants import fails_its_test
from tests.simulation.rules import markers
from tests.simulation.rules.edits import always, becomes, followed_by, never, preceded_by, removed
from tests.simulation.rules.mutant import Mutant
from tests.simulation.shards import rules as shard_rules

MUTANTS = [*rules.MUTANTS, *choice_rules.MUTANTS, *lock_rules.MUTANTS, *shard_rules.MUTANTS]

EXAMPLE = """
class Door:
    @staticmethod
    def opens(has_key, is_day, is_awake):
        # Rule: whole-condition
        # Other comments may stand in between.
        if (
            # Rule: first-operand
            has_key
            # Safety rule (door 1): second-operand
            and (is_day or is_awake)
        ):
            # Rule: statement
            has_key = "open"
        return has_key == "open"
"""


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.rule)
def test_the_mutants_own_test_fails_without_the_rule(mutant):
    assert fails_its_test(mutant)


def test_each_marker_in_the_package_has_one_mutant():
    marked = [marker.name for marker in markers.markers_in(aioleader)]
    assert sorted(marked) == sorted(mutant.rule for mutant in MUTANTS)


@pytest.fixture
def door(tmp_path, monkeypatch):
    """The class in `EXAMPLE`, whose markers are the only ones that mutants find."""
    (tmp_path / "house").mkdir()
    (tmp_path / "house" / "__init__.py").write_text(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)
    house = importlib.import_module("house")
    monkeypatch.setattr(markers, "PACKAGES", [house])
    yield house.Door
    del sys.modules["house"]


@pytest.mark.parametrize(
    ("rule", "edit", "arguments", "opens"),
    [
        ("whole-condition", always, (False, False, False), True),
        ("whole-condition", never, (True, True, True), False),
        ("whole-condition", becomes("it and is_awake"), (True, True, False), False),
        ("whole-condition", preceded_by("is_day = True"), (True, False, False), True),
        ("first-operand", removed, (False, True, False), True),
        ("second-operand", removed, (True, False, False), True),
        ("statement", removed, (True, True, True), False),
        ("statement", followed_by("has_key = None"), (True, True, True), False),
    ],
)
def test_a_mutant_changes_the_marked_code_until_it_is_undone(door, rule, edit, arguments, opens):
    with Mutant(rule, edit).applied():
        assert door.opens(*arguments) == opens
    assert door.opens(*arguments) != opens


@pytest.mark.parametrize(
    ("rule", "code"),
    [("first-operand", "has_key"), ("second-operand", "is_day or is_awake")],
)
def test_a_marker_in_a_condition_marks_one_operand(door, rule, code):
    assert ast.unparse(markers.marker_named(rule).marked_node(ast.parse(EXAMPLE))) == code


def test_a_missing_marker_is_named_in_the_error():
    with pytest.raises(LookupError, match="0 markers named no-such-rule"):
        fails_its_test(Mutant("no-such-rule", never))
