"""Properties of the plan: shards 7 and 8."""

from itertools import count
from random import Random

import attrs
import pytest

from aioleader._core.shards.names import MOST_SEATS, MOST_SHARDS
from aioleader._core.shards.plan import follows_the_rules, replanned
from aioleader._core.shards.table import NOBODY, Entry, Table

SIZES = [(1, 1), (1, 3), (7, 2), (16, 5), (64, 3), (100, 7), (256, 5), (256, 20)]


class Fleet:
    """Members that come and go. It counts how often a shard changes hands."""

    def __init__(self, shards, members=0):
        self.table, self.moves, self._tokens = Table.empty(shards), 0, count(1)
        for _ in range(members):
            self.join()
        self.moves = 0

    @property
    def loads(self):
        return [self.table.owners.count(seat) for seat in self.table.members]

    def join(self, **fields):
        seat = min(set(range(MOST_SEATS)) - set(self.table.members))
        token, defaults = next(self._tokens), {"count": self.table.count, "settled": True}
        entry = Entry(term=f"t{token}", uid="u", token=token, duration=15, **defaults | fields)
        self._plan({**self.table.members, seat: entry})
        return seat

    def change(self, seat, **fields):
        self._plan({**self.table.members, seat: attrs.evolve(self.table.members[seat], **fields)})

    def leave(self, seat):
        self.change(seat, leaving=True)
        self._plan({other: each for other, each in self.table.members.items() if other != seat})

    def _plan(self, members):
        before, self.table = self.table.owners, replanned(self.table, members)
        self.moves += sum(old != new for old, new in zip(before, self.table.owners, strict=False))
        assert follows_the_rules(self.table)


@pytest.mark.parametrize(("shards", "members"), SIZES)
def test_any_joins_and_leaves_give_a_split_within_one_by_the_fewest_moves(shards, members):
    fleet, random = Fleet(shards, members), Random(shards)
    for _ in range(40):
        fleet.moves, table = 0, fleet.table
        if len(table.members) == 1 or random.random() < 0.5:
            fleet.join()
            assert fleet.moves == shards // len(fleet.table.members)
        else:
            fleet.leave(seat := random.choice(list(table.members)))
            assert fleet.moves == table.owners.count(seat)
        assert NOBODY not in fleet.table.owners
        assert max(fleet.loads) - min(fleet.loads) <= 1
        assert replanned(fleet.table, fleet.table.members) == fleet.table


def test_a_rollout_with_one_surge_pod_moves_each_shard_about_once():
    for shards, members in [(16, 5), (64, 3), (100, 7), (256, 5), (256, 20)]:
        fleet = Fleet(shards, members)
        for old in list(fleet.table.members):
            fleet.join(settled=False)
            fleet.leave(old)
        for seat in list(fleet.table.members):
            fleet.change(seat, settled=True)
        assert shards <= fleet.moves <= 1.1 * shards
        assert max(fleet.loads) - min(fleet.loads) <= 1


def test_a_shard_moves_when_one_member_has_two_more_than_another():
    assert Fleet(2, 2).loads == [1, 1]


def test_a_member_in_a_crash_loop_moves_nothing():
    fleet = Fleet(64, 3)
    for _ in range(5):
        fleet.leave(fleet.join(settled=False))
    assert fleet.moves == 0


def test_while_no_member_is_settled_all_of_them_get_shards():
    fleet = Fleet(64)
    fleet.join(settled=False)
    fleet.join(settled=False)
    assert fleet.loads == [32, 32]


def test_on_a_tie_the_newest_member_gets_the_ownerless_shard():
    fleet = Fleet(1, 3)
    fleet.leave(0)
    assert fleet.table.owners == bytes([2])


def test_a_new_term_on_the_same_seat_inherits_no_shard():
    fleet = Fleet(2, 2)
    waiting = fleet.join()
    fleet.change(0, term="new", token=0)
    assert fleet.table.masks[waiting]


def test_the_count_of_most_members_is_active_and_the_present_one_on_a_tie():
    fleet = Fleet(4, 1)
    fleet.join(count=8)
    assert fleet.loads == [4, 0]
    fleet.join(count=8)
    assert fleet.loads == [0, 4, 4]


def test_the_largest_table_is_split_evenly():
    entry = Entry(term="t", uid="u", token=1, duration=15, count=MOST_SHARDS, settled=True)
    members = dict.fromkeys(range(MOST_SEATS), entry)
    full = replanned(Table.empty(MOST_SHARDS), members)
    assert {mask.bit_count() for mask in full.masks.values()} == {32}
    del members[5]
    fewer = replanned(full, members)
    assert {mask.bit_count() for mask in fewer.masks.values()} == {32, 33}
    assert all(full.masks[seat] & ~mask == 0 for seat, mask in fewer.masks.items())
