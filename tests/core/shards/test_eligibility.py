"""A replica with an `eligible` check holds a seat only while that check passes."""

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from tests.simulation.shards.stage import Stage


def test_a_replica_takes_no_seat_until_its_check_has_passed():
    stage = Stage()
    a = stage.join("a", has_check=True)
    a.tell(m.Checked(eligible=False))
    b = stage.join("b")
    stage.wait(30)
    assert (a.did(m.Begin), b.shards) == ([], {0, 1, 2, 3})
    a.tell(m.Checked(eligible=True))
    stage.wait(1)
    assert (a.shards, b.shards) == ({2, 3}, {0, 1})


def test_an_answer_that_came_before_any_seat_was_chosen_counts():
    stage = Stage()
    a = stage.start("a", has_check=True)
    a.tell(m.Checked(eligible=True))
    stage.wait(1)
    assert a.shards == {0, 1, 2, 3}


def test_a_member_that_fails_three_checks_gives_up_its_seat_and_takes_no_other():
    stage = Stage()
    a = stage.join("a", has_check=True)
    a.tell(m.Checked(eligible=True))
    stage.wait(1)
    b = stage.join("b")
    for _ in range(3):
        assert a.shards == {0, 1}
        a.tell(m.Checked(eligible=False))
        stage.wait(1)
    assert b.shards == {0, 1, 2, 3}
    assert [end.reason for end in a.did(m.End)] == [LossReason.INELIGIBLE]
    stage.join("c")
    stage.wait(60)
    assert len(a.did(m.Begin)) == 1
