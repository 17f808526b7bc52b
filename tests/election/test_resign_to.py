"""`resign(to=)`, on virtual time at 15/10/2 s."""

import asyncio

import pytest

from aioleader import BackendError, ConfigurationError, LeadershipLost, leader
from tests.support.fake_lease import lease

pytestmark = pytest.mark.looptime


def now():
    return pytest.approx(asyncio.get_running_loop().time(), abs=0.02)


async def never():
    return False


async def test_the_named_successor_leads_at_once_whatever_its_rank(start, fake, diary):
    a = await start("a", cleanup=1)
    await start("first choice", rank=0)
    await start("last choice", rank=8)
    await a.resign(to="last choice")
    assert now() == 1
    await asyncio.sleep(60)
    assert diary == ["a starts", "a is cancelled", "a ends", "last choice starts"]
    assert diary.at["last choice starts"] == 1
    assert lease(fake).record.invitation is None


async def test_resign_to_a_pods_name_invites_the_process_in_that_pod(start, fake, monkeypatch):
    a = await start("a")
    await start("b")
    monkeypatch.setenv("POD_NAME", "billing-1")
    invitee = await start(None, rank=3)
    await a.resign(to="billing-1")
    await asyncio.sleep(1)
    assert fake.holder("work") == invitee.identity


@pytest.mark.parametrize("trouble", ["absent", "ineligible", "frozen", "cut off"])
async def test_a_successor_that_does_not_accept_costs_the_leader_nothing(
    start, fake, diary, trouble
):
    a = await start("a")
    await start("bystander")
    if trouble != "absent":
        b = await start("b", eligible=never if trouble == "ineligible" else None)
        {"frozen": fake.freeze, "cut off": fake.cut_off}.get(trouble, id)(b)
    with pytest.raises(TimeoutError, match=r"'b' did not accept within 3.75 s"):
        await a.resign(to="b")
    assert now() == 3.75
    fake.thaw("b")  # It now sees the invitation, which is no longer in the Lease.
    fake.heal("b")
    await asyncio.sleep(60)
    assert diary == ["a starts"]
    assert lease(fake).record.invitation is None


async def test_if_the_successor_dies_after_accepting_the_others_follow_shortly(start, fake, diary):
    a = await start("a", cleanup=1)
    await start("b")
    await start("c")
    asyncio.get_running_loop().call_later(0.5, fake.kill, "b")
    await a.resign(to="b")
    await asyncio.sleep(5)
    assert diary.at["c starts"] == 1.5


async def test_an_unconfirmed_withdrawal_of_an_invitation_raises_backend_error(start, fake):
    a = await start("a")
    asyncio.get_running_loop().call_later(1, fake.cut_off, a)
    with pytest.raises(BackendError, match="may yet be accepted"):
        await a.resign(to="b")
    assert not a.is_leader


async def test_the_withdrawal_of_an_invitation_waits_out_an_outage(start, fake):
    a = await start("a")
    asyncio.get_running_loop().call_later(1, fake.cut_off, a)
    asyncio.get_running_loop().call_later(7, fake.heal, a)
    with pytest.raises(TimeoutError):
        await a.resign(to="b")
    assert (a.is_leader, lease(fake).record.invitation) == (True, None)


async def test_a_loss_during_the_invitation_raises_leadership_lost(start, fake):
    a = await start("a")
    asyncio.get_running_loop().call_later(1, fake.hand_over, "work")
    with pytest.raises(LeadershipLost, match="another writer"):
        await a.resign(to="b")


async def test_resign_to_from_leader_work_returns_on_acceptance_and_the_work_is_then_cancelled(
    start, candidate, diary
):
    a = candidate("a")

    @a.job
    async def work(term):
        await asyncio.sleep(1)
        await a.resign(to="b")
        diary(f"returned, {term.reason}")
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(1)
            diary("cleaned up")

    async with a.running():
        await a.leading.wait()
        await start("b")
        await asyncio.sleep(10)
    assert diary == ["returned, resigned", "cleaned up", "b starts"]
    assert diary.at["b starts"] == 2


async def test_a_block_that_ends_right_after_resign_to_leaks_no_cancellation(
    start, candidate, fake
):
    async with candidate("a").running() as a:
        async with a.lead():
            await start("b")
            await a.resign(to="b")
        await asyncio.sleep(1)
        assert (fake.holder("work"), asyncio.current_task().cancelling()) == ("b", 0)


async def test_leader_work_goes_on_if_nobody_accepts_its_invitation(candidate):
    async with candidate("a").running() as a, a.lead() as term:
        with pytest.raises(TimeoutError):
            await a.resign(to="b")
        assert not term.stopping


async def test_two_calls_of_resign_to_at_once_run_one_after_the_other(start, fake):
    a = await start("a")
    await start("b")
    absent, present = await asyncio.gather(
        a.resign(to="absent"), a.resign(to="b"), return_exceptions=True
    )
    await asyncio.sleep(0.1)
    assert (type(absent), present, fake.holder("work")) == (TimeoutError, None, "b")


async def test_an_invitation_whose_caller_was_cancelled_is_still_withdrawn(start, fake, diary):
    a = await start("a")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(a.resign(to="b"), 1)
    await asyncio.sleep(3)
    await start("b")
    await asyncio.sleep(30)
    assert diary == ["a starts"]


async def test_resign_to_does_nothing_on_a_follower_or_when_it_names_the_leader(start, diary):
    a, b = await start("a"), await start("b")
    await b.resign(to="c")
    await a.resign(to="a")
    assert (now(), diary) == (0, ["a starts"])


async def test_a_leader_block_can_be_the_successor(start, fake):
    a = await start("a")
    await start("b")
    resigning = asyncio.create_task(a.resign(to="block"))
    async with leader("work", backend=fake, identity="block", rank=5):
        assert now() == 0
    await resigning


@pytest.mark.parametrize("to", ["", " ", "a\nb", 7, "x" * 1025])
async def test_resign_to_refuses_a_name_that_no_replica_can_have(candidate, to):
    with pytest.raises(ConfigurationError, match="names no replica"):
        await candidate("a").resign(to=to)


async def test_the_old_leader_soon_returns_if_its_successor_never_takes_the_lease(start, fake):
    a = await start("a", cleanup=1)
    await start("b")
    asyncio.get_running_loop().call_later(0.5, fake.kill, "b")
    await a.resign(to="b")
    await a.leading.wait()
    assert now() == 5


async def test_a_successor_whose_name_begins_the_leaders_is_invited(start, fake):
    numbered = await start("worker_2")
    await start("worker")
    await numbered.resign(to="worker")
    await asyncio.sleep(1)
    assert fake.holder("work") == "worker"


async def test_a_replica_whose_identity_only_begins_with_the_successors_name_does_not_accept(
    start, fake
):
    first = await start("first")
    await start("worker_2")
    with pytest.raises(TimeoutError):
        await first.resign(to="worker")
    await start("worker", rank=8)
    await first.resign(to="worker")
    await asyncio.sleep(1)
    assert fake.holder("work") == "worker"
