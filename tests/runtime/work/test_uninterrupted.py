"""`term.uninterrupted()`, on virtual time unless a thread is needed."""

import asyncio
import gc
import threading
import weakref

import pytest

from aioleader import LeadershipLost, LossReason, leader
from tests.election.test_habits import ask_to_resign

pytestmark = pytest.mark.looptime


def batches(diary, name="a", seconds=5):
    async def work(term):
        try:
            while True:
                async with term.uninterrupted():
                    await asyncio.sleep(seconds)
                    diary(f"{name} whole, stopping={term.stopping}")
                diary(f"{name} between")
        except asyncio.CancelledError:
            diary(f"{name} cancelled")
            raise

    return work


async def test_a_voluntary_stop_waits_for_an_uninterrupted_block_and_cancels_at_its_end(
    candidate, diary
):
    a, b = candidate("a"), candidate("b", on_started_leading=diary.job("b"))
    a.job(batches(diary))
    async with a.running(), b.running():
        await asyncio.sleep(1)
        term, resigning = a.term, asyncio.create_task(a.resign())
        await asyncio.sleep(1)
        assert (term.stopping, term.valid, term.reason) == (True, True, LossReason.RESIGNED)
        await resigning
        await asyncio.sleep(1)
        assert diary == ["a whole, stopping=False", "a cancelled", "b starts"]
        assert diary.at["b starts"] == 5


async def test_an_uninterrupted_block_does_not_delay_the_cancel_of_other_jobs(candidate, diary):
    a = candidate("a", on_started_leading=diary.job("other"))
    a.job(batches(diary))
    async with a.running():
        await asyncio.sleep(1)
    assert (diary.at["other is cancelled"], diary.at["a cancelled"]) == (1, 5)


@pytest.mark.parametrize("after_a_resignation", [False, True])
async def test_a_loss_does_not_wait_for_an_uninterrupted_block(
    fake, candidate, diary, after_a_resignation
):
    async with candidate("a", on_started_leading=batches(diary)).running() as a:
        await asyncio.sleep(1)
        resigning = asyncio.create_task(a.resign() if after_a_resignation else asyncio.sleep(0))
        await asyncio.sleep(1)
        fake.hand_over("work")
        await asyncio.sleep(10)
        await resigning
    assert diary.at == {"a cancelled": 2}


async def test_an_uninterrupted_block_delays_a_stop_for_no_longer_than_the_grace(candidate, diary):
    a = candidate("a", shutdown_grace=7, on_started_leading=batches(diary, seconds=100))
    async with a.running():
        await asyncio.sleep(1)
    assert diary.at == {"a cancelled": 8}


async def test_uninterrupted_blocks_nest_and_a_new_outer_one_raises_after_the_stop(
    candidate, diary
):
    async def job(term):
        try:
            async with term.uninterrupted():
                await a.resign()
                async with term.uninterrupted():
                    await asyncio.sleep(1)
                await asyncio.sleep(1)
                diary("outer whole")
        finally:
            with pytest.raises(LeadershipLost, match="resign"):
                async with term.uninterrupted():
                    diary("entered late")
            await asyncio.sleep(1)
            diary("cleaned up")

    async with (a := candidate("a", on_started_leading=job)).running():
        await asyncio.sleep(5)
    assert diary.at == {"outer whole": 2, "cleaned up": 3}


@pytest.mark.parametrize("how", ["task group", "gather"])
async def test_each_child_task_finishes_its_block(candidate, diary, caplog, how):
    async def job(term):
        children = [batches(diary, "x", 3)(term), batches(diary, "y", 7)(term)]
        if how == "gather":
            await asyncio.gather(*children)
        async with asyncio.TaskGroup() as group:
            for child in children:
                group.create_task(child)

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
    whole = {"x whole, stopping=False": 3, "y whole, stopping=False": 7}
    assert diary.at == whole | {"x cancelled": 7, "y cancelled": 7}
    assert "raised" not in caplog.text


@pytest.mark.parametrize("how", ["task group", "gather"])
async def test_a_task_that_enters_after_the_stop_does_not_cancel_its_busy_sibling(
    candidate, diary, caplog, how
):
    async def fast(term):
        while True:
            await asyncio.sleep(0.3)  # The stop comes here, outside any block.
            async with term.uninterrupted():
                assert term.reason is None

    async def job(term):
        children = [fast(term), batches(diary, "slow")(term)]
        if how == "gather":
            await asyncio.gather(*children)
        async with asyncio.TaskGroup() as group:
            for child in children:
                group.create_task(child)

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
    assert diary.at == {"slow whole, stopping=False": 5, "slow cancelled": 5}
    assert "raised" not in caplog.text


async def test_uninterrupted_works_in_a_leader_block_that_is_asked_to_resign(fake, diary):
    asyncio.get_running_loop().call_later(1, ask_to_resign, fake)
    with pytest.raises(LeadershipLost, match="resign"):
        async with leader("work", backend=fake) as term:
            await batches(diary)(term)
    assert diary.at == {"a whole, stopping=False": 5, "a cancelled": 5}
    assert asyncio.current_task().cancelling() == 0


async def test_a_lead_block_inside_an_uninterrupted_block_is_protected_too(candidate, diary):
    async def job(term):
        async with term.uninterrupted(), a.lead():
            await asyncio.sleep(5)
            diary("whole")

    async with (a := candidate("a", on_started_leading=job)).running():
        await asyncio.sleep(1)
    assert diary.at == {"whole": 5}


async def test_an_uninterrupted_block_outside_any_job_is_itself_leader_work(fake, candidate, diary):
    async with candidate("a").running() as a:
        await a.leading.wait()
        outside = asyncio.create_task(batches(diary)(a.term))
        await asyncio.sleep(1)
        await a.resign()
        diary("released")
        with pytest.raises(LeadershipLost):
            await outside
    assert diary.at == {"a whole, stopping=False": 5, "released": 5}


async def test_the_release_waits_for_a_child_task_that_outlives_its_job(fake, candidate, diary):
    async def fail():
        await asyncio.sleep(1)
        raise KeyError

    async def job(term):
        await asyncio.gather(batches(diary, "child")(term), fail())

    a, b = candidate("a", on_started_leading=job), candidate("b", on_started_leading=diary.job("b"))
    async with a.running(), b.running():
        await asyncio.sleep(10)
        assert diary.at == {"child whole, stopping=False": 5, "child cancelled": 5, "b starts": 5}


@pytest.mark.parametrize(("end", "cancelled_at"), [("loss", 1), ("grace", 4)])
async def test_a_child_whose_job_does_not_pass_the_cancel_on_gets_its_own(
    fake, candidate, diary, end, cancelled_at
):
    async def job(term):
        await asyncio.wait([asyncio.create_task(batches(diary, "child", 100)(term))])

    async with candidate("a", shutdown_grace=3, on_started_leading=job).running():
        await asyncio.sleep(1)
        if end == "loss":
            fake.hand_over("work")
            await asyncio.sleep(20)
    assert diary.at == {"child cancelled": cancelled_at}


async def test_a_loss_cancels_a_child_task_only_once(fake, candidate, diary):
    async def child(term):
        async with term.uninterrupted():
            await diary.job("child", cleanup=1)(term)

    async def job(term):
        async with asyncio.TaskGroup() as group:
            group.create_task(child(term))

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
        fake.hand_over("work")
        await asyncio.sleep(5)
    assert diary.at == {"child starts": 0, "child is cancelled": 1, "child ends": 2}


@pytest.mark.parametrize("step", ["batch", "save", "load"])
async def test_a_loop_that_retries_every_error_at_once_can_be_cancelled(fake, candidate, step):
    async def batch(term):
        async with term.uninterrupted():
            await asyncio.sleep(2)
            raise KeyError

    async def job(term):
        if step != "batch":
            await asyncio.sleep(2)
        steps = {"batch": batch, "save": lambda t: t.save("k", 1), "load": lambda t: t.load("k")}
        while len(errors) < 100:
            try:
                await steps[step](term)
            except Exception as error:
                errors.append(error)

    errors = []
    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
        if step != "batch":  # It wakes with its term over, before it is cancelled.
            fake.freeze("a")
            await asyncio.sleep(11)
    assert 0 < len(errors) < 10


async def test_a_loss_leaves_no_delayed_cancel_to_cut_the_cleanup_short(fake, candidate, diary):
    async def job(term):
        try:
            async with term.uninterrupted():
                await a.resign()
                fake.hand_over("work")
                await asyncio.sleep(5)
        finally:
            await asyncio.sleep(1)
            diary("cleaned up")

    async with (a := candidate("a", on_started_leading=job)).running():
        await asyncio.sleep(5)
    assert diary.at == {"cleaned up": 1}


async def test_an_uninterrupted_block_cannot_be_entered_once_the_term_has_run_out(
    candidate, suspend, diary
):
    async with candidate("a").running() as a:
        await a.leading.wait()
        term = a.term
        suspend(11)
        with pytest.raises(LeadershipLost):
            async with term.uninterrupted():
                diary("entered")
    assert not diary


async def test_no_thread_starts_in_an_uninterrupted_block_once_the_term_has_run_out(
    candidate, suspend
):
    async def job(term):
        async with term.uninterrupted():
            await a.resign()
            suspend(11)
            await term.to_thread(ran.append, True)

    ran = []
    async with (a := candidate("a", on_started_leading=job)).running():
        await asyncio.sleep(1)
    assert not ran


async def test_an_uninterrupted_block_does_not_delay_a_cancel_from_other_code(fake):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), leader("work", backend=fake) as term, term.uninterrupted():
            await asyncio.sleep(5)
    assert asyncio.get_running_loop().time() == pytest.approx(1, abs=0.01)


@pytest.mark.looptime(False)
async def test_a_thread_inside_an_uninterrupted_block_is_not_asked_to_stop(candidate):
    def work(term):
        started.set()
        assert stopped.wait(30)
        seen.append((term.reason, term.stopping))

    async def job(term):
        async with term.uninterrupted():
            await term.to_thread(work, term)

    started, stopped, seen = threading.Event(), threading.Event(), []
    a = candidate("a", lease_duration=600, on_started_leading=job, on_stopped_leading=stopped.set)
    async with a.running():
        await asyncio.to_thread(started.wait, 30)
    assert seen == [(LossReason.STOPPED, False)]


async def test_a_loss_does_not_wait_for_the_job_of_a_bare_child_task(candidate, fake, diary):
    a, children = candidate("a"), []

    async def child(term):
        async with term.uninterrupted():
            await diary.job("child")(term)

    @a.job
    async def parent(term):
        children.append(asyncio.create_task(child(term)))
        await diary.job("parent", cleanup=3)(term)

    async with a.running():
        await asyncio.sleep(1)
        fake.hand_over("work")
        await asyncio.sleep(0.1)
        assert "child ends" in diary
    assert children[0].cancelled()


async def test_lead_inside_a_block_that_holds_back_a_stop_joins_that_term(candidate, diary):
    a = candidate("a")

    @a.job
    async def job(term):
        async with term.uninterrupted():
            await asyncio.sleep(2)
            async with a.lead() as joined:
                await asyncio.sleep(1)
                diary(f"whole, in the same term: {joined is term}")

    async with a.running():
        await asyncio.sleep(1)
    assert diary.at == {"whole, in the same term: True": 3}


async def test_a_task_that_starts_its_successor_inside_a_block_is_freed(candidate):
    async def step(term):
        async with term.uninterrupted():
            await asyncio.sleep(0.01)
            tasks.add(asyncio.create_task(step(term)))

    tasks = weakref.WeakSet()
    async with candidate("a", on_started_leading=step).running():
        await asyncio.sleep(1)
        gc.collect()
        assert 0 < len(tasks) < 5
