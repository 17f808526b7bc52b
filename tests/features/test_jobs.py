"""Jobs that raise, and what the report says of jobs. On virtual time."""

import asyncio
import functools
import itertools

import pytest

from aioleader import ConfigurationError, LossReason

pytestmark = pytest.mark.looptime


def now():
    return round(asyncio.get_running_loop().time(), 2)


async def test_a_failing_job_starts_again_alone_with_a_growing_pause(candidate, diary, caplog):
    a, starts = candidate("a"), []
    a.job(diary.job("report"))

    @a.job(on_error="restart")
    async def flaky(term):
        starts.append((now(), term.token))
        raise KeyError("flaky")

    async with a.running():
        await asyncio.sleep(100)
        report = a.report().jobs["flaky"]
        assert diary == ["report starts"]
    times, tokens = zip(*starts, strict=True)
    assert [b - a for a, b in itertools.pairwise(times)] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    assert len(set(tokens)) == 1
    assert (report.state, report.failures, repr(report.error)) == (
        "restarting",
        9,
        "KeyError('flaky')",
    )
    assert "flaky raised; it starts again in 0.5 s" in caplog.text
    assert {each.state for each in a.report().jobs.values()} == {"idle"}


async def test_a_job_that_has_run_for_a_minute_is_no_longer_failing(candidate):
    a, lives, starts = candidate("a"), iter([0, 0, 0, 100, 1000]), []

    @a.job(on_error="restart")
    async def job(term):
        starts.append(now())
        await asyncio.sleep(next(lives))
        raise KeyError

    async with a.running():
        await asyncio.sleep(30)
        assert (a.report().jobs["job"].state, a.report().jobs["job"].failures) == ("running", 3)
        await asyncio.sleep(40)
        assert a.report().jobs["job"].failures == 0
        await asyncio.sleep(40)
    assert starts[-2:] == [3.5, 104]


@pytest.mark.parametrize("end", ["resign", "loss"])
async def test_a_job_does_not_start_again_once_its_term_is_over(fake, candidate, end):
    a, starts = candidate("a"), []

    @a.job(on_error="restart")
    async def job(term):
        starts.append(now())
        raise KeyError

    async with a.running():
        await asyncio.sleep(0.25)
        await a.resign() if end == "resign" else fake.hand_over("work")
        await asyncio.sleep(10)
        assert (starts, a.report().jobs["job"].state) == ([0], "idle")


async def test_a_job_does_not_start_again_while_another_cleans_up(candidate, diary):
    a = candidate("a", on_started_leading=diary.job("other", cleanup=5))

    @a.job(on_error="restart")
    async def flaky(term):
        diary("flaky starts")
        raise KeyError

    async with a.running():
        await asyncio.sleep(0.1)
    assert diary.count("flaky starts") == 1


async def test_a_failed_task_group_or_a_stray_cancellation_counts_as_a_failure_of_the_job(
    candidate,
):
    async def fail():
        raise KeyError

    a, tries = candidate("a"), []

    @a.job(on_error="restart")
    async def job(term):
        tries.append(term)
        if len(tries) == 1:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
        if len(tries) == 2:
            raise asyncio.CancelledError

    async with a.running():
        await asyncio.sleep(5)
        assert tries == [a.term] * 3
        assert (a.report().jobs["job"].state, a.report().jobs["job"].failures) == ("done", 0)


async def test_by_default_a_job_that_fails_ends_the_term(candidate):
    a, terms = candidate("a"), []

    @a.job()
    async def job(term):
        terms.append(term)
        assert term.reason is None
        raise KeyError

    async with a.running():
        await asyncio.sleep(1)
        report = a.report().jobs["job"]
    assert (terms[0].reason, report.state, report.failures) == (LossReason.JOB_FAILED, "failed", 1)


async def test_a_term_keeps_the_first_reason_for_which_it_ended(fake, candidate, diary):
    a = candidate("a", on_started_leading=diary.job("a", cleanup=5))
    async with a.running():
        await a.leading.wait()
        term, resigning = a.term, asyncio.create_task(a.resign())
        await asyncio.sleep(1)
        fake.hand_over("work")
        await resigning
    assert (term.valid, term.reason) == (False, LossReason.RESIGNED)


async def test_a_term_past_its_deadline_gives_that_reason_before_the_loop_has_noticed(
    candidate, suspend
):
    async with candidate("a").running() as a:
        await a.leading.wait()
        term = a.term
        suspend(11)
        assert term.reason is LossReason.DEADLINE


async def test_a_change_of_a_jobs_state_is_not_yielded_as_a_change_of_the_report(candidate):
    async def collect():
        return [report async for report in a.changes()]

    async def fail(term):
        raise KeyError

    a = candidate("a")
    a.job(fail, on_error="restart")
    async with a.running():
        await a.leading.wait()
        first, changes = a.report(), asyncio.create_task(collect())
        await asyncio.sleep(20)
        assert a.report().jobs != first.jobs
        assert (a.report(), hash(a.report())) == (first, hash(first))
    assert [each.is_leader for each in await changes].count(True) == 1


def test_jobs_with_the_same_name_are_numbered_in_the_report(candidate):
    async def serve(port, term):
        pass

    a = candidate("a")
    for port in (1, 2):
        a.job(functools.partial(serve, port))
    assert list(a.report().jobs) == ["serve", "serve#2"]


def test_an_unknown_on_error_is_refused(candidate):
    with pytest.raises(ConfigurationError, match="'retry' is unknown: use 'resign' or 'restart'"):
        candidate("a").job(on_error="retry")


async def test_the_log_says_once_in_each_term_that_the_last_job_has_returned(candidate, caplog):
    caplog.set_level("INFO", "aioleader")
    a = candidate("a")
    a.job(lambda term: asyncio.sleep(1))
    a.job(lambda term: asyncio.sleep(5))

    def lines():
        return caplog.text.count("the last job has returned")

    async with a.running():
        for term in range(2):
            await a.leading.wait()
            await asyncio.sleep(3)
            assert lines() == term
            await asyncio.sleep(60)
            assert lines() == term + 1
            await a.resign()
        await a.leading.wait()
        await asyncio.sleep(3)
    assert lines() == 2  # A job that is cancelled has not returned.
