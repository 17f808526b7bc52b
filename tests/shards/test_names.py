"""The names of the Leases that shards use, when something else is given one."""

import asyncio

import pytest

from aioleader import ConfigurationError, Election, leader
from aioleader.shards import Shards
from aioleader.upstream import ClusterUpstream
from tests.cli.conftest import cli, local
from tests.shards.team import TABLE

__all__ = ["cli", "local"]

TAKEN = ["mail.seat-0", "a.b.seat-127", "mail.checkpoint-0-of-1", "mail.checkpoint-4095-of-4096"]
FREE = [
    *("seat-0", "mail-seat-0", "mail.seat-belt", "mail.seat-128", "mail.seat-01", "mail.seat-0.x"),
    *("mail.checkpoint-8-of-8", "mail.checkpoint-0-of-4097", "mail.checkpoint-01-of-8"),
    "m" * 230 + ".seat-0",
]


@pytest.mark.parametrize("make", [Election, leader])
@pytest.mark.parametrize("name", TAKEN)
def test_an_election_cannot_have_the_name_of_a_seat_or_of_a_shards_checkpoints(make, name):
    with pytest.raises(ConfigurationError, match=r"since Shards\(.*choose another") as refusal:
        make(name)
    assert Election(str(refusal.value).split("'")[-2]).name == "-".join(name.rsplit(".", 1))


async def test_a_member_of_an_upstream_cannot_have_the_name_of_a_seat():
    with pytest.raises(ConfigurationError, match="keeps a seat"):
        await ClusterUpstream("west").announce("mail.seat-0", None)


@pytest.mark.parametrize(
    "command",
    [
        "run mail.seat-0 -- true",
        "doctor mail.seat-0",
        "rbac mail.seat-0 --namespace shop --service-account app",
    ],
)
def test_the_commands_for_an_election_refuse_the_name_of_a_seat(cli, local, command):
    result = cli(*command.split())
    assert result.status != 0
    assert "Shards('mail') keeps a seat" in result.stderr


@pytest.mark.parametrize("name", FREE)
def test_a_name_that_no_shards_use_is_accepted(name):
    assert Election(name).name == name


@pytest.mark.looptime
async def test_shards_may_be_named_like_a_seat_of_other_shards(team, fake):
    async with team, Shards("work.seat-0", 2, backend=fake).running() as namesake:
        member = await team.join("a")
        await asyncio.sleep(60)
        assert (len(member.owned), len(namesake.owned)) == (4, 2)


@pytest.mark.looptime
async def test_an_election_and_a_table_share_their_lease_and_both_work(team, fake, caplog):
    async with team, Election(TABLE, backend=fake).running() as election, election.lead() as term:
        await term.save("cursor", 1)
        first, second = await team.join("a"), await team.join("b")
        await asyncio.sleep(60)
        assert (len(first.owned), len(second.owned)) == (2, 2)
        await team.stop(first)
        await asyncio.sleep(60)
        assert (len(second.owned), await term.load("cursor")) == (4, 1)
    assert "WARNING" not in caplog.text
