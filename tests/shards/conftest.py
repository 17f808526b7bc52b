import logging

import pytest

from tests.shards.team import Team


@pytest.fixture
async def team(fake, caplog):
    """Two owners of a shard, a token that does not rise, or a crash fails the test."""
    caplog.set_level(logging.INFO, "aioleader")
    team = Team(fake)
    yield team
    assert not team.violations
    assert not [each for each in caplog.get_records("call") if "crashed" in each.getMessage()]
