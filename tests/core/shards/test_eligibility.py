"""A replica with an `eligible` check holds a seat only while that check passes."""

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from tests.simulation.shards.scripted import ScriptedWorld


def test_a_replica_takes_no_seat_until_its_check_has_passed():
    world = ScriptedWorld()
    a = world.join("a", has_check=True)
    a.tell(m.Checked(eligible=False))
    b = world.join("b")
    world.wait(30)
    assert (a.did(m.Begin), b.shards) == ([], {0, 1, 2, 3})
    a.tell(m.Checked(eligible=True))
    world.wait(1)
    assert (a.shards, b.shards) == ({2, 3}, {0, 1})


def test_an_answer_that_came_before_any_seat_was_chosen_counts():
    world = ScriptedWorld()
    a = world.start("a", has_check=True)
    a.tell(m.Checked(eligible=True))
    world.wait(1)
    assert a.shards == {0, 1, 2, 3}


def test_a_member_that_fails_three_checks_gives_up_its_seat_and_takes_no_other():
    world = ScriptedWorld()
    a = world.join("a", has_check=True)
    a.tell(m.Checked(eligible=True))
    world.wait(1)
    b = world.join("b")
    for _ in range(3):
        assert a.shards == {0, 1}
        a.tell(m.Checked(eligible=False))
        world.wait(1)
    assert b.shards == {0, 1, 2, 3}
    assert [end.reason for end in a.did(m.End)] == [LossReason.INELIGIBLE]
    world.join("c")
    world.wait(60)
    assert len(a.did(m.Begin)) == 1
