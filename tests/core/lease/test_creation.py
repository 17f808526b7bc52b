"""A write that creates the Lease has "no Lease" as its condition, which a deletion restores."""

import attrs
import pytest

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign
from aioleader._core.store import Conflict
from aioleader._core.timing import Instant, Timing


@pytest.mark.parametrize("sign", ["a deletion event", "a conflict, and then no Lease"])
def test_a_creation_that_lands_after_a_deletion_starts_no_term_until_the_wait_is_over(sign):
    def step(event, time):
        return campaign.step(event, Instant(time, 1_800_000_000 + time))

    def land(write, version, time):
        return step(m.Answered(write, attrs.evolve(write.record, uid="u", version=version)), time)

    campaign = Campaign("b", None, Timing.checked(), seed=0)
    (read,) = step(m.Tick(), 0)
    (creation,) = step(m.Answered(read, None), 0)
    if sign == "a deletion event":
        step(m.Watched(None, version=7), 1)
    else:
        (read,) = step(m.Answered(creation, Conflict.CONFLICT), 1)
        step(m.Answered(read, None), 1)
    release, *_ = land(creation, 8, 2)
    assert not campaign.holding
    assert release.record.is_release
    assert land(release, 9, 2) == []
    assert campaign.acquire_at == 16
