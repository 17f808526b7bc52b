"""When a scheduled run has finished, and that nothing in one reaches the next or the process."""

import asyncio
import contextvars
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import click
import pytest

from aioleader import Election, LeadershipLost
from aioleader._core.saved import Section
from aioleader.shards import Owner, Shards
from aioleader.upstream import UpstreamSelector
from tests.features.schedules.helpers import midnight, replica, runs, seconds, until
from tests.support.fake_lease import intercept_writes, values
from tests.support.waiting import eventually

__all__ = ["midnight", "replica", "runs"]
virtual = pytest.mark.looptime


@virtual
@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.parametrize("enters_again", [None, "the same election", "a new election"])
async def test_a_run_that_returns_during_an_outage_is_not_run_again(
    fake, replica, runs, caplog, attempts, enters_again
):
    a = replica("a", takes=3, attempts=attempts)
    async with a.running():
        await until(101)
        fake.cut_off(a)
        await until(113)
        if not enters_again:
            fake.heal(a)
            await until(150)
    fake.heal(a)
    if enters_again == "a new election":
        a = replica("a", takes=3, attempts=attempts)
    async with a.running():
        await until(201)
    assert (runs, runs.previous) == ([("a", 100, 1), ("a", 200, 1)], [None, 100])
    assert "abandons" not in caplog.text


@virtual
@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_finished_run_is_not_repeated_after_another_leader_failed_or_abandoned_its_slot(
    fake, replica, runs, attempts
):
    a = replica("a", takes=3, attempts=attempts)
    b = replica("b", fails=lambda run: True, attempts=attempts, retry_delay=30)
    async with a.running(), b.running():
        await until(101)
        fake.cut_off(a)
        await until(120)
        fake.heal(a)
        await b.resign()
        await until(201)
    assert [each for each in runs if each[0] == "a"] == [("a", 100, 1), ("a", 200, 1)]
    assert runs.previous[-1] == 100


@virtual
async def test_a_replica_that_was_killed_does_not_remember_its_unrecorded_runs(fake, replica, runs):
    a = replica("a", takes=3)
    async with a.running():
        await until(101)
        fake.cut_off(a)
        await until(105)
        fake.kill(a)
    fake.heal(a)
    async with a.running():
        await until(150)
    assert runs == [("a", 100, 1), ("a", 100, 2)]


def checks(election, term):
    with suppress(LeadershipLost):
        term.check()


LOOKS = {
    "nothing": lambda election, term: (term.token, repr(term)),
    "stopping": lambda election, term: term.stopping,
    "valid": lambda election, term: term.valid,
    "remaining": lambda election, term: term.remaining,
    "reason": lambda election, term: term.reason,
    "check": checks,
    "is_leader": lambda election, term: election.is_leader,
}


@virtual
@pytest.mark.parametrize("look", LOOKS)
async def test_a_run_that_blocks_the_loop_past_the_deadline_has_finished_unless_it_saw_that(
    candidate, runs, suspend, look
):
    a = candidate("a")

    @a.schedule(every=100)
    async def bill(run):
        runs.note("a", run)
        if run.attempt == 1:
            suspend(11)
            LOOKS[look](a, run.term)

    async with a.running():
        await until(150)
        assert a.report().jobs["bill"].last_success
    assert len(runs) == (1 if look == "nothing" else 2)


def waits_in(place, term, released):
    def poll():
        while not term.stopping:
            released.wait(0.005)

    if place == "a pool of its own":
        with ThreadPoolExecutor() as pool:
            return pool.submit(poll).result()
    return poll() if place == "its own thread" else released.wait(60)


@pytest.mark.parametrize("place", ["nowhere", "its own thread", "a pool of its own"])
async def test_a_plain_function_that_outlasts_the_grace_has_finished_unless_it_saw_the_stop(
    fake, candidate, place
):
    """A job polls `stopping` in its threads meanwhile, which must not count as the run seeing the
    stop."""
    a, started, released = candidate("a", shutdown_grace=0), threading.Event(), threading.Event()

    @a.schedule(every=0.01)
    def bill(run):
        started.set()
        waits_in(place, run.term, released)

    @a.job
    async def job(term):
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(None, waits_in, "its own thread", term, released)
        finally:
            await loop.run_in_executor(None, lambda: term.stopping)
            loop.call_later(0.05, released.set)

    async with a.running():
        await eventually(started.is_set)
    record = values(fake, Section.SCHEDULES)["bill"]
    assert ("succeeded" in record, record.get("spared")) == (
        (True, None) if place == "nowhere" else (False, 1)
    )


async def test_a_run_whose_executor_thread_gives_up_at_a_graceful_stop_has_not_finished(
    fake, candidate
):
    a, started = candidate("a"), asyncio.Event()

    @a.schedule(every=0.01)
    async def bill(run):
        started.set()
        arguments = ("its own thread", run.term, threading.Event())
        await asyncio.get_running_loop().run_in_executor(None, waits_in, *arguments)

    async with a.running():
        await started.wait()
    assert values(fake, Section.SCHEDULES)["bill"]["spared"] == 1


async def test_a_thread_that_a_runs_child_task_starts_holds_up_the_next_try(candidate):
    a, steps, failed = candidate("a"), [], threading.Event()

    def export():
        steps.append("export begins")
        failed.wait(60)
        time.sleep(0.05)
        steps.append("export ends")

    async def fail():
        await eventually(lambda: steps)
        failed.set()
        raise KeyError

    @a.schedule(every=0.01, retry_delay=0)
    async def bill(run):
        if steps:
            steps.append("next try")
        else:
            await asyncio.gather(asyncio.to_thread(export), fail())

    async with a.running():
        await eventually(lambda: "next try" in steps)
    assert steps[:3] == ["export begins", "export ends", "next try"]


@virtual
async def test_a_stop_during_the_write_of_its_record_costs_a_slot_no_try(
    replica, runs, monkeypatch
):
    intercept_writes(monkeypatch, lambda record: asyncio.sleep(0.5))
    async with replica("a", attempts=1, election={"shutdown_grace": 0}).running():
        await until(100.2)
    async with replica("b", attempts=1).running():
        await until(150)
    assert [each[:2] for each in runs] == [("b", 100)]


@pytest.mark.parametrize(
    "cleanup", [0, 0.02], ids=["the stop comes first", "the cancel comes first"]
)
def test_tries_that_a_closing_event_loop_cancels_do_not_count(fake, candidate, cleanup):
    tries = []

    async def serve(election):
        async with election.running():
            try:
                await asyncio.Event().wait()
            finally:
                if cleanup:
                    await asyncio.sleep(cleanup)

    async def main():
        election, started = candidate("a"), asyncio.Event()

        @election.schedule(every=0.01, attempts=2)
        async def bill(run):
            tries.append((run.due, run.attempt))
            started.set()
            await asyncio.Event().wait()

        running = asyncio.create_task(serve(election))
        await started.wait()
        return running

    for _ in range(4):
        asyncio.run(main())
    assert tries == [(tries[0][0], attempt) for attempt in (1, 2, 3, 4)]


@click.command()
@click.argument("status", type=int)
def command(status):
    sys.exit(status)


async def directly(status):
    command([status])


async def in_a_thread(status):
    await asyncio.to_thread(command, [status])


async def in_a_child_task(status):
    await asyncio.gather(directly(status))


async def in_a_thread_of_a_child_task(status):
    await asyncio.wait_for(asyncio.create_task(in_a_thread(status)), 60)


@pytest.mark.parametrize("status", ["0", "3"])
@pytest.mark.parametrize(
    "call", [directly, in_a_thread, in_a_child_task, in_a_thread_of_a_child_task, "a plain def"]
)
async def test_sys_exit_in_a_run_is_its_result_and_ends_no_term(candidate, call, status):
    a, tries = candidate("a"), []

    def plain(run):
        tries.append(run)
        command([status])

    async def bill(run):
        tries.append(run)
        await call(status)

    function = plain if call == "a plain def" else bill
    a.schedule(every=0.01, name="bill", missed="all", attempts=2, retry_delay=0)(function)
    async with a.running():
        await eventually(lambda: len(tries) > 1)
        report = a.report().jobs["bill"]
        assert tries[0].term is a.term
    assert (tries[1].attempt, bool(report.last_success)) == (
        (1, True) if status == "0" else (2, False)
    )
    assert status == "0" or "sys.exit(3)" in str(report.error)


@pytest.mark.parametrize(
    "handler", [lambda *_: sys.exit(0), lambda number, frame: sys.exit(143)], ids=["0", "143"]
)
def test_sys_exit_in_a_signal_handler_during_a_run_still_ends_the_process(fake, candidate, handler):
    election = candidate("a")

    @election.schedule(every=0.01)
    async def bill(run):
        signal.raise_signal(signal.SIGUSR1)

    async def main():
        async with election.running():
            await asyncio.sleep(5)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit):
            asyncio.run(main())
    finally:
        signal.signal(signal.SIGUSR1, before)
    record = values(fake, Section.SCHEDULES)["bill"]
    assert (record["attempt"], record["spared"], record.get("succeeded")) == (1, 1, None)


class Broker:
    name = "broker"

    async def announce(self, member, elected):
        pass


def running_again_and_again(kind, fake, function):
    """A block in which `function()` is started again whenever it raises."""

    async def job(*_):
        await function()

    if kind == "an upstream's job":
        selector = UpstreamSelector([Broker()], member="a")
        selector.job(job)
        return selector
    if kind == "a shard's job":
        shards = Shards("work", 1, backend=fake, settle=0)
        shards.job(job)
        return shards.running()
    election = Election("work", backend=fake)
    if kind == "a schedule":
        election.schedule(every=10, attempts=9)(job)
    else:
        election.job(job, on_error="restart")
    return election.running()


KINDS = ["a schedule", "a job", "a shard's job", "an upstream's job"]
tenant = contextvars.ContextVar("tenant", default=None)


@virtual
@pytest.mark.parametrize("kind", KINDS)
async def test_nothing_that_one_start_of_a_job_or_run_changes_reaches_the_next_start(fake, kind):
    found, left_behind = [], []

    async def careless():
        task = asyncio.current_task()
        busy = [each for each in left_behind if not each.done()]
        found.append((tenant.get(), task.cancelling(), task.get_name(), busy))
        tenant.set("acme")
        task.set_name("for acme")
        left_behind.append(asyncio.create_task(asyncio.sleep(1000)))
        task.cancel()
        if len(found) == 2:
            await asyncio.sleep(0)  # This one ends by its own cancel.
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        raise KeyError

    async with running_again_and_again(kind, fake, careless):
        await until(13.5 if kind == "a schedule" else 4)
    assert len(found) >= 3
    assert found == [(None, 0, found[0][2], [])] * len(found)


@virtual
@pytest.mark.parametrize("kind", KINDS)
async def test_sys_exit_in_a_thread_ends_only_that_call(fake, kind, caplog):
    steps = []

    async def calls_commands():
        steps.append("begins")
        await in_a_thread("0")
        steps.append("goes on")
        await in_a_thread_of_a_child_task("3")

    async with running_again_and_again(kind, fake, calls_commands):
        await until(14)
    assert steps[:3] == ["begins", "goes on", "begins"]
    assert "it called sys.exit(3)" in caplog.text


@dataclass(frozen=True)
class Declined(Exception):
    code: int


@virtual
async def test_a_runs_error_is_reported_as_it_was_raised(candidate):
    a = candidate("a")

    @a.schedule(every=100)
    def bill(run):
        raise Declined(7)

    async with a.running():
        await until(150)
        report = a.report().jobs["bill"]
    assert (report.error, seconds(report.last_run)) == (Declined(7), 100)


async def catch_a_task_groups_failure(term):
    async def fail():
        raise KeyError

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())


async def give_up_on_a_thread(term):
    call = asyncio.create_task(term.to_thread(waits_in, "its own thread", term, threading.Event()))
    await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])


@pytest.mark.parametrize("earlier", [catch_a_task_groups_failure, give_up_on_a_thread])
async def test_a_run_that_a_shutdown_waits_for_has_finished_despite_a_cancel_of_its_own(
    fake, candidate, earlier
):
    a, is_under_way, is_stopping = candidate("a"), asyncio.Event(), asyncio.Event()
    a.on_stopped_leading(is_stopping.set)

    @a.schedule(every=0.01)
    async def bill(run):
        await earlier(run.term)
        is_under_way.set()
        await is_stopping.wait()

    async with a.running():
        await is_under_way.wait()
    assert a.report().jobs["bill"].last_outcome == "succeeded"


SEES_A_SHUTDOWN = {
    "is_leader": lambda election, term: not election.is_leader,
    "term": lambda election, term: election.term is None,
    "leading": lambda election, term: not election.leading.is_set(),
    "report": lambda election, term: not election.report().is_leader,
    "reason": lambda election, term: term.reason,
}
SEES_A_SHUTDOWN_OF_SHARDS = {
    "owned": lambda shards, term: 0 not in shards.owned,
    "term_for": lambda shards, term: shards.term_for("acme") is None,
    "owner": lambda shards, term: shards.owner(0) != Owner(shards.identity),
    "owner_of": lambda shards, term: shards.owner_of("acme") != Owner(shards.identity),
    "report of shards": lambda shards, term: 0 not in shards.report().owned,
}


@virtual
@pytest.mark.parametrize("look", SEES_A_SHUTDOWN | SEES_A_SHUTDOWN_OF_SHARDS)
async def test_a_run_that_returns_because_it_sees_a_shutdown_is_tried_again(
    fake, candidate, runs, look
):
    is_sharded = look in SEES_A_SHUTDOWN_OF_SHARDS
    a = Shards("mail", 1, backend=fake, settle=0) if is_sharded else candidate("a")

    @a.schedule(every=100)
    async def bill(*arguments):
        run = arguments[-1]
        runs.note("a", run)
        for _ in range(10):
            if (SEES_A_SHUTDOWN | SEES_A_SHUTDOWN_OF_SHARDS)[look](a, run.term):
                return
            await asyncio.sleep(1)

    for end in (105, 150):
        async with a.running():
            await until(end)
    assert runs == [("a", 100, 1), ("a", 100, 2)]


@virtual
async def test_a_run_that_asks_for_another_shards_owner_during_a_shutdown_is_not_repeated(
    fake, runs
):
    shards = Shards("mail", 2, backend=fake, settle=0)

    @shards.schedule(every=100)
    async def bill(shard, run):
        runs.note(shard, run)
        await asyncio.sleep(10)
        shards.owner(1 - shard)

    for end in (105, 150):
        async with shards.running():
            await until(end)
    assert sorted(runs) == [(0, 100, 1), (1, 100, 1)]
