"""The table's text, the Leases' names, and sets of shards."""

import json
import zlib

import pytest

from aioleader._core.errors import ConfigurationError
from aioleader._core.record import ShardSet
from aioleader._core.shards.masks import describe, mask_of, shards_in
from aioleader._core.shards.names import MOST_SEATS, MOST_SHARDS, LeaseNames, check_count
from aioleader._core.shards.status import owned_by_seat
from aioleader._core.shards.table import Entry, Table, Unreadable, read_table, table_text

ENTRY = Entry(term="t-1", uid="u", token=7, duration=15, count=3, settled=True)
TABLE = Table({0: ENTRY, 17: ENTRY}, bytes([0, 17, 0xFF]))
STORED_ENTRY = {
    **{"term": "t-1", "uid": "u", "token": 7, "duration": 15, "count": 3},
    **{"settled": True, "leaving": False, "stuck": False, "keepsCount": False},
}
STORED = {"v": 1, "members": {"0": STORED_ENTRY, "17": STORED_ENTRY}, "owners": "0011ff"}


def with_checksum(fields):
    compact = json.dumps(fields, separators=(",", ":"), sort_keys=True)
    return json.dumps(fields | {"crc": zlib.crc32(compact.encode())}, indent=2)


def with_entry(**changes):
    return with_checksum(STORED | {"members": {"0": STORED_ENTRY | changes}, "owners": "00"})


def test_a_table_is_stored_as_the_protocol_says():
    assert json.loads(table_text(TABLE)) == json.loads(with_checksum(STORED))
    assert read_table(with_checksum(STORED)) == TABLE


def test_keys_that_a_later_version_added_to_the_table_are_kept():
    text = with_checksum(
        STORED | {"zones": [1], "members": {"0": STORED_ENTRY | {"weight": 2}}} | {"owners": "00"}
    )
    assert json.loads(table_text(read_table(text))) == json.loads(text)


def test_a_table_in_a_newer_format_is_told_apart_from_a_garbled_one():
    assert read_table('{"v":2}') is Unreadable.NEWER


GARBAGE = {
    "nothing": "",
    "cut short": table_text(TABLE)[:-1],
    "a list": "[]",
    "deep": "[" * 100_000,
    "no checksum": json.dumps(STORED),
    "an edit": table_text(TABLE).replace("0011ff", "1100ff"),
    "no shards": with_checksum(STORED | {"owners": ""}),
    "too many shards": with_checksum(STORED | {"owners": "00" * (MOST_SHARDS + 1)}),
    "an owner that is no member": with_checksum(STORED | {"owners": "01"}),
    "owners that are no hex": with_checksum(STORED | {"owners": "zz"}),
    "no such seat": with_checksum(STORED | {"members": {"128": STORED_ENTRY}, "owners": "ff"}),
    "members as a list": with_checksum(STORED | {"members": []}),
    "half an entry": with_checksum(STORED | {"members": {"0": {"term": "t"}}}),
    "a token as text": with_entry(token="7"),
    "a count of 0": with_entry(count=0),
    "a count that is no whole number": with_entry(count=3.0),
    "an endless duration": with_entry(duration=10**400),
}


@pytest.mark.parametrize("case", GARBAGE)
def test_a_garbled_table_is_unreadable(case):
    assert read_table(GARBAGE[case]) is Unreadable.GARBLED


def test_the_largest_table_fits_in_an_annotation():
    entry = Entry(term="f" * 20, uid="f" * 36, token=2**62, duration=15, count=MOST_SHARDS)
    table = Table(dict.fromkeys(range(MOST_SEATS), entry), bytes(MOST_SHARDS))
    assert len(table_text(table)) < 64 * 1024
    assert read_table(table_text(table)) == table


def test_a_moving_shard_belongs_to_its_old_owner_until_that_drops_its_claim():
    assert owned_by_seat(TABLE, {0: ShardSet(3, 0b011), 17: ShardSet(3, 0b010)}) == {
        0: 0b011,
        17: 0,
    }
    assert owned_by_seat(TABLE, {0: ShardSet(3, 0b001), 17: ShardSet(3, 0b010)}) == {
        0: 0b001,
        17: 0b010,
    }
    assert owned_by_seat(TABLE, {0: ShardSet(3, 0b001), 17: ShardSet(8, 0b100)}) == {0: 0, 17: 0}


def test_each_seat_is_known_by_its_name_and_no_other_lease_is():
    names = LeaseNames("a")
    assert all(names.seat_number(names.seat(seat)) == seat for seat in range(MOST_SEATS))
    others = ["a", "a.shards", "a.seat-", "a.seat-01", "a.seat-128", "b.seat-1", "a.seat-1.seat-2"]
    assert {names.seat_number(name) for name in others} == {None}


def test_the_watch_covers_the_table_and_the_seats_but_no_checkpoints():
    names = LeaseNames("a")
    assert names.watched.covers(names.table)
    assert names.watched.covers(names.seat(3))
    assert not names.watched.covers(names.checkpoint(3, 4))


def test_the_longest_name_leaves_room_for_every_lease():
    assert len(LeaseNames("a" * 229).checkpoint(MOST_SHARDS - 1, MOST_SHARDS)) == 253
    with pytest.raises(ConfigurationError, match="at most 229 characters"):
        LeaseNames("a" * 230)


@pytest.mark.parametrize("count", [0, MOST_SHARDS + 1, True, 4.0, "4"])
def test_a_count_that_is_no_whole_number_within_the_limit_is_refused(count):
    with pytest.raises(ConfigurationError, match="from 1 to 4096"):
        check_count(count)


@pytest.mark.parametrize(
    ("shards", "text"), [([], ""), ([0], "0"), ([0, 1, 2, 3, 7, 4094, 4095], "0-3, 7, 4094-4095")]
)
def test_a_mask_gives_back_its_shards_and_describes_them_as_ranges(shards, text):
    assert shards_in(mask_of(shards * 2)) == tuple(shards)
    assert describe(mask_of(shards)) == text
