"""How terms begin and end, on virtual time at the default timings."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
import types

import anyio
import pytest

from aioleader import AioleaderError, LeadershipLost, LossReason, leader
from aioleader._core.lease.campaign import Campaign
from aioleader._runtime.terms import enforcer
from aioleader.backends._base import provider_of
from aioleader.backends._memory import MemoryStore
from aioleader.testing import FakeCluster
from tests.support.fake_lease import intercept_writes

pytestmark = pytest.mark.looptime


async def test_a_cut_off_leader_stops_at_its_deadline_and_the_next_starts_at_the_expiry(
    fake, candidate, diary
):
    a, b = candidate("a"), candidate("b")
    a.job(diary.job("a", cleanup=3))
    b.job(diary.job("b"))
    async with a.running(), b.running():
        await asyncio.sleep(5)  # The last renewal was sent at 4 s.
        first = a.term
        fake.cut_off(a)
        await b.leading.wait()
        await asyncio.sleep(1)
        assert diary == ["a starts", "a is cancelled", "a ends", "b starts"]
        assert (diary.at["a is cancelled"], diary.at["b starts"]) == (14, 19)
        assert b.term.token > first.token
        assert (first.valid, a.is_leader, a.term, a.leading.is_set()) == (False, False, None, False)


async def test_an_ended_term_stays_invalid_when_the_next_term_begins(fake, candidate):
    async with candidate("a").running() as a:
        for _ in range(10):
            await a.leading.wait()
            term = a.term
            fake.cut_off(a)
            await asyncio.sleep(30)
            assert (a.is_leader, a.report().healthy) == (False, True)
            fake.heal(a)
            await asyncio.wait_for(a.leading.wait(), 3)
            assert a.term.token > term.token
            with pytest.raises(LeadershipLost, match="deadline"):
                term.check()


async def test_time_spent_suspended_counts_towards_the_deadline(candidate, suspend):
    async with candidate("a").running() as a:
        await a.leading.wait()
        term = a.term
        suspend(20)
        assert not a.is_leader
        assert not term.valid
        assert a.report().holder is None


async def test_a_term_that_a_thread_saw_run_out_ends_though_a_renewal_beat_the_deadline(
    candidate, diary, monkeypatch
):
    a = candidate("a")
    a.job(diary.job("a"))
    async with a.running():
        await asyncio.sleep(1)
        term = a.term
        with monkeypatch.context() as patch:  # As for a thread that read the old deadline.
            patch.setattr(term._state.lease, "deadline", 0)
            assert not term.valid
        assert not term.valid
        await asyncio.sleep(2)
        assert diary.at.get("a is cancelled") == 2


async def test_a_job_does_not_start_once_an_earlier_one_has_used_up_the_term(
    fake, candidate, diary, suspend
):
    a = candidate("a")

    @a.job
    async def stall(term):
        fake.cut_off(a)
        suspend(11)

    a.job(diary.job("second"))
    async with a.running():
        await asyncio.sleep(1)
    assert not diary


@pytest.mark.parametrize("step", [-3600, 0, 3600])
async def test_a_jump_of_the_wall_clock_does_not_affect_a_term(fake, candidate, monkeypatch, step):
    async with candidate("a").running() as a, candidate("b").running() as b:
        await a.leading.wait()
        term, stuck = a.term, time.time() + step
        monkeypatch.setattr(provider_of(fake).wall_clock, "now", lambda: stuck)
        await asyncio.sleep(100)
        assert (a.term, b.is_leader) == (term, False)


async def test_shutdown_renews_through_a_long_cleanup_and_then_releases(candidate, diary):
    a, b = candidate("a"), candidate("b")
    b.job(diary.job("b"))
    during = []

    @a.job
    async def job(term):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(18)
            during.append((term.valid, a.is_leader, b.report().holder))

    async with contextlib.AsyncExitStack() as stack:
        async with a.running():
            await a.leading.wait()
            await stack.enter_async_context(b.running())
            await asyncio.sleep(1)
        await asyncio.sleep(1)
    assert during == [(True, False, "a")]
    assert diary.at["b starts"] == 19


async def test_renewals_stop_after_the_shutdown_grace(fake, candidate, diary):
    a = candidate("a", shutdown_grace=4)
    a.job(diary.job("a", cleanup=1000))
    async with a.running():
        await asyncio.sleep(1)
    # The last renewal within the grace was sent at 4, and the deadline cut the cleanup short.
    assert asyncio.get_running_loop().time() == pytest.approx(14, abs=0.01)
    assert "a ends" not in diary


async def test_slow_cleanup_is_cancelled_again_shortly_before_the_lease_expires(
    fake, candidate, diary
):
    a = candidate("a")
    cancels = []

    @a.job
    async def stubborn(term):
        while len(cancels) < 4:
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                cancels.append(asyncio.get_running_loop().time())

    async with a.running():
        await asyncio.sleep(1)
        fake.cut_off(a)
        await asyncio.sleep(20)
        assert a.report().healthy
    assert cancels == pytest.approx([10, 14, 14.1, 14.2], abs=0.01)


async def test_work_that_outlives_the_expiry_is_an_overrun_and_prevents_a_new_term(
    fake, candidate, caplog
):
    a = candidate("a")
    give_up = asyncio.Event()

    @a.job
    async def stubborn_job(term):
        while not give_up.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await give_up.wait()

    async with a.running():
        await asyncio.sleep(1)
        fake.cut_off(a)
        await asyncio.sleep(13.9)
        assert a.report().healthy
        fake.heal(a)
        await asyncio.sleep(30)
        assert (a.report().healthy, a.is_leader, fake.holder("work")) == (False, False, "a")
        (overrun,) = [r.getMessage() for r in caplog.records if r.levelno == logging.ERROR]
        assert "overrun" in overrun
        assert "in stubborn_job" in overrun
        give_up.set()
        await a.leading.wait()
        assert a.report().healthy


@pytest.fixture
def exits(monkeypatch, fake):
    """Record the exits that `exit_on` asks for, instead of ending this process."""
    exits = types.SimpleNamespace(backstop=None, logs=queue.Queue())

    def set_backstop(owner, seconds):
        exits.backstop = seconds and asyncio.get_running_loop().time() + seconds

    def end_process(message, *args, stacks, within):
        exits.within = within
        exits.logs.put(message % args + stacks())
        raise RuntimeError("the process would have ended")

    monkeypatch.setattr(enforcer.backstop, "set", set_backstop)
    monkeypatch.setattr(enforcer, "end_process", end_process)
    provider_of(fake).may_exit = True
    return exits


async def test_a_fake_cluster_ignores_exit_on(exits):
    async with leader("work", backend=FakeCluster(), exit_on="overrun"):
        assert exits.backstop is None


async def test_each_renewal_postpones_the_forced_exit_and_the_end_of_the_work_cancels_it(
    fake, exits
):
    async with leader("work", backend=fake, exit_on="overrun"):
        await asyncio.sleep(61)
        assert exits.backstop == pytest.approx(60 + 14.5, abs=0.01)
    assert exits.backstop is None


async def test_the_watchdog_ends_a_blocked_process_and_says_where_it_is(fake, exits, suspend):
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake, exit_on="overrun"):
            suspend(14.3)
            last_words = exits.logs.get(timeout=30)  # the blocking line
    assert "# the blocking line" in last_words
    assert 14.3 + exits.within < 15  # The wait for the log ends before the Lease expires.


async def test_a_forked_child_that_unwinds_releases_nothing(fake, candidate, monkeypatch):
    async with candidate("a").running() as a:
        await a.leading.wait()
        monkeypatch.setattr("os.getpid", lambda: 1_000_000_000)
    assert fake.holder("work") == "a"


async def test_all_jobs_have_ended_before_the_next_term(fake, candidate, diary):
    a = candidate("a")
    for cleanup in (1, 2, 3):
        a.job(diary.job(cleanup, cleanup))
    async with a.running():
        await asyncio.sleep(1)
        fake.hand_over("work")
        await asyncio.sleep(0.1)
        fake.release("work")
        await asyncio.sleep(10)
        assert diary[6:] == ["1 ends", "2 ends", "3 ends", "1 starts", "2 starts", "3 starts"]


async def test_a_job_that_returns_is_done_for_that_term(candidate, diary):
    a = candidate("a")

    @a.job
    async def once(term):
        diary(term.token)

    async with a.running():
        await asyncio.sleep(100)
        assert diary == [a.term.token]


async def test_a_job_added_during_a_term_starts_at_once(candidate, diary):
    async with candidate("a").running() as a:
        await a.leading.wait()
        a.job(diary.job("late"))
        await asyncio.sleep(1)
    assert diary == ["late starts", "late is cancelled", "late ends"]


async def test_a_job_that_raises_is_logged_and_another_replica_leads(candidate, diary, caplog):
    a, b = candidate("a"), candidate("b")
    a.job(diary.job("sibling", cleanup=1))
    b.job(diary.job("b"))

    @a.job
    async def broken(term):
        await asyncio.sleep(1)
        raise KeyError("the cause")

    async with a.running(), b.running():
        await asyncio.sleep(60)
        assert diary[1:] == ["sibling is cancelled", "sibling ends", "b starts"]
        assert diary.at["b starts"] == 2
        assert a.report().healthy
    assert "KeyError: 'the cause'" in caplog.text


async def test_a_job_that_awaits_a_cancelled_task_is_logged_as_failed(candidate, caplog):
    a = candidate("a")

    @a.job
    async def broken(term):
        child = asyncio.create_task(asyncio.sleep(60))
        child.cancel()
        await child

    async with a.running():
        await asyncio.sleep(1)
        assert not a.is_leader
    assert "in broken" in caplog.text


async def test_a_lone_replica_whose_job_keeps_failing_backs_off(candidate):
    a, starts = candidate("a"), []

    @a.job
    async def broken(term):
        starts.append(asyncio.get_running_loop().time())
        raise KeyError

    async with a.running():
        await asyncio.sleep(200)
    assert starts == pytest.approx([0, 5, 15, 35, 75, 135, 195], abs=0.01)


async def test_resign_returns_after_the_cleanup_and_the_release(fake, candidate, diary):
    a = candidate("a")
    a.job(diary.job("a", cleanup=3))
    async with a.running():
        await asyncio.sleep(1)
        await a.resign()
        assert (diary[-1], fake.holder("work")) == ("a ends", None)
        await asyncio.sleep(20)
        assert diary.at["a starts"] == 4 + 15


async def test_a_replica_that_resigned_campaigns_again_once_another_has_led(candidate):
    async with candidate("a").running() as a, candidate("b").running() as b:
        await a.leading.wait()
        await a.resign()
        await asyncio.wait_for(b.leading.wait(), 0.1)
        await a.resign()  # It does not lead, so this does nothing.
        await b.resign()
        await asyncio.wait_for(a.leading.wait(), 0.1)


@pytest.mark.parametrize("call", [lambda resign: resign, asyncio.shield], ids=["own", "child"])
async def test_resign_from_leader_work_does_not_wait_for_itself(fake, candidate, call):
    async with candidate("a").running() as a:
        with pytest.raises(LeadershipLost) as lost:
            async with a.lead():
                await call(a.resign())
                await asyncio.sleep(1)
        assert lost.value.reason is LossReason.RESIGNED
        await asyncio.sleep(1)
        assert fake.holder("work") is None


async def test_a_lead_block_that_resigns_as_its_last_step_ends_cleanly(candidate):
    async with candidate("a").running() as a:
        async with a.lead():
            await a.resign()
        await asyncio.sleep(1)
        assert (asyncio.current_task().cancelling(), a.is_leader) == (0, False)


async def test_lead_blocks_share_a_term_and_leaving_one_keeps_the_lease(fake, candidate):
    async def block():
        async with a.lead() as term:
            seen.append(term)
            await asyncio.Event().wait()

    seen = []
    async with candidate("a").running() as a:
        async with a.lead() as term, a.lead() as inner:
            assert inner is term
        blocks = asyncio.gather(block(), block(), return_exceptions=True)
        await asyncio.sleep(30)
        assert seen == [term, term]
        fake.hand_over("work")
        assert [error.reason for error in await blocks] == [LossReason.OVERWRITTEN] * 2


async def test_a_loss_just_ahead_of_an_outer_anyio_cancel_leaks_no_cancel_past_the_scope(fake):
    with pytest.raises(LeadershipLost), anyio.CancelScope() as scope:
        async with leader("work", backend=fake):
            fake.hand_over("work")
            asyncio.get_running_loop().call_soon(scope.cancel)
            await asyncio.sleep(1)
    await asyncio.sleep(1)
    assert asyncio.current_task().cancelling() == 0


async def test_nested_lead_blocks_raise_leadership_lost_once_and_leak_no_cancellation(
    fake, candidate
):
    async with candidate("a").running() as a:
        with pytest.raises(LeadershipLost):
            async with a.lead(), a.lead():
                fake.hand_over("work")
                await asyncio.sleep(1)
        await asyncio.sleep(30)
        assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("first", [0, 1], ids=["block first", "election first"])
async def test_a_lead_block_that_is_cancelled_with_its_election_finishes_its_cleanup(
    fake, candidate, diary, first
):
    async def block():
        async with a.lead() as term:
            await diary.job("a", cleanup=3)(term)

    a = candidate("a")
    run, work = asyncio.create_task(a.run()), asyncio.create_task(block())
    await asyncio.sleep(1)
    both = asyncio.gather(*((run, work) if first else (work, run)), return_exceptions=True)
    both.cancel()
    await asyncio.wait([both, run, work])
    assert isinstance(both.exception(), asyncio.CancelledError)
    assert (diary[-1], fake.holder("work")) == ("a ends", None)


async def test_an_election_that_ends_stops_a_lead_block_in_another_task(candidate, diary):
    async def block():
        async with a.lead() as term:
            await diary.job("a")(term)

    a = candidate("a")
    run, work = asyncio.create_task(a.run()), asyncio.create_task(block())
    await asyncio.sleep(1)
    run.cancel()
    with pytest.raises(LeadershipLost, match="stopped"):
        await work
    await asyncio.wait([run])
    assert diary.at["a ends"] == 1


async def test_a_waiting_lead_block_raises_when_the_election_ends(fake, candidate):
    async def block():
        async with a.lead():
            pass

    fake.hand_over("work")
    async with candidate("a").running() as a:
        task = asyncio.create_task(block())
        await asyncio.sleep(1)
    with pytest.raises(LeadershipLost, match="stopped"):
        await task


async def test_replicas_that_wait_in_leader_each_get_a_term(fake, diary):
    async def replica(name):
        async with leader("work", backend=fake) as term:
            diary(f"{name} in")
            await asyncio.sleep(30)
            diary(f"{name} out")
            return term

    terms = await asyncio.gather(*map(replica, "abc"))
    assert [entry[2:] for entry in diary] == ["in", "out"] * 3
    assert asyncio.get_running_loop().time() == pytest.approx(90, abs=0.1)
    assert not any(term.valid for term in terms)
    assert fake.holder("work") is None


@pytest.mark.parametrize("timeout", [0, 5])
async def test_acquire_timeout_bounds_the_wait_and_not_the_block(fake, timeout):
    fake.hand_over("work", to="rival")
    with pytest.raises(TimeoutError, match="'rival' leads"):
        async with leader("work", backend=fake, acquire_timeout=timeout):
            pytest.fail("entered")
    assert asyncio.get_running_loop().time() == pytest.approx(timeout, abs=0.01)
    fake.release("work")
    async with leader("work", backend=fake, acquire_timeout=timeout) as term:
        await asyncio.sleep(60)
        assert 8 <= term.remaining <= 10


async def test_nested_leader_calls_raise_for_one_name_and_work_for_two(fake):
    async with leader("work", backend=fake), leader("other", backend=fake):
        with pytest.raises(AioleaderError, match="inside itself"):
            async with leader("work", backend=fake):
                pytest.fail("entered")


async def test_to_thread_works_during_cleanup_but_not_after_the_term(fake):
    flushed = []
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake) as term:
            try:
                fake.hand_over("work")
                await asyncio.sleep(1)
            finally:
                await term.to_thread(flushed.append, "cleanup")
    with pytest.raises(LeadershipLost):
        await term.to_thread(flushed.append, "late")
    assert flushed == ["cleanup"]


async def test_to_thread_is_refused_during_cleanup_after_the_expiry(fake, suspend):
    flushed = []
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake) as term:
            try:
                fake.hand_over("work")
                await asyncio.sleep(1)
            finally:
                suspend(16)
                await term.to_thread(flushed.append, "cleanup")
    assert not flushed


async def test_the_release_waits_for_a_thread_that_no_block_or_job_awaits(fake, candidate):
    go_on = threading.Event()
    async with candidate("a").running() as a:
        await a.leading.wait()
        thread = asyncio.create_task(a.term.to_thread(go_on.wait))
        await asyncio.sleep(0)
        resigning = asyncio.create_task(a.resign())
        await asyncio.sleep(1)
        holder = fake.holder("work")
        go_on.set()
        await asyncio.wait([thread, resigning])
        assert (holder, fake.holder("work")) == ("a", None)


async def test_a_thread_that_raises_stop_iteration_fails_as_a_coroutine_would(fake):
    with pytest.raises(RuntimeError, match="StopIteration"):
        async with leader("work", backend=fake) as term:
            await term.to_thread(next, iter([]))
    assert fake.holder("work") is None


async def test_an_unexpected_error_in_a_request_is_retried(candidate, monkeypatch, caplog):
    async with candidate("a").running() as a:
        await a.leading.wait()
        term = a.term
        with monkeypatch.context() as patch:
            patch.setattr(MemoryStore, "write", None)
            await asyncio.sleep(5)
            assert "TypeError" in str(a.report().error)
        await asyncio.sleep(30)
        assert (a.term, a.report().error) == (term, None)
    assert "Traceback" in caplog.text


async def test_a_crash_of_the_election_stops_the_work_and_is_unhealthy(
    candidate, diary, monkeypatch
):
    a = candidate("a")
    a.job(diary.job("a"))
    task = asyncio.create_task(a.run())
    await asyncio.sleep(1)
    monkeypatch.setattr(Campaign, "step", None)
    with pytest.raises(AioleaderError, match="crashed"):
        await task
    assert diary.at["a ends"] == 2
    assert (a.is_leader, a.report().healthy) == (False, False)


async def test_a_signal_handler_that_raises_inside_the_state_machine_causes_no_hang(
    candidate, diary, monkeypatch
):
    def interrupted(*_):
        raise KeyboardInterrupt

    a = candidate("a")
    a.job(diary.job("a"))
    async with a.running():
        await asyncio.sleep(1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Campaign, "step", interrupted)
            await a.resign()
    assert diary.at["a ends"] == 1


async def test_a_stop_long_after_a_missed_deadline_has_the_usual_time_to_release(
    candidate, fake, monkeypatch
):
    async with candidate("a").running() as a:
        await a.leading.wait()
        fake.cut_off(a)
        await asyncio.sleep(11)
        assert not a.is_leader
        intercept_writes(monkeypatch, lambda _: asyncio.sleep(0.3))
        fake.heal(a)
    assert fake.holder("work") is None
