"""Tasks that leader work starts are work too. These run on virtual time."""

import asyncio
import contextlib
import contextvars

import anyio
import pytest

from aioleader import LeadershipLost, leader
from aioleader.shards import Shards
from aioleader.upstream import UpstreamSelector

pytestmark = pytest.mark.looptime

started = []  # Keeps the bare tasks alive, as an application would.


def start(coroutine, **options):
    started[:] = [task for task in started if not task.done()]
    started.append(asyncio.create_task(coroutine, **options))
    return started[-1]


async def forever():
    await asyncio.Event().wait()


async def fail_after(seconds):
    await asyncio.sleep(seconds)
    raise KeyError


async def bare(child):
    start(child)
    await forever()


async def left_behind(child):
    start(child)


async def gathered(child):
    await asyncio.gather(forever(), child)


async def in_task_group(child):
    async with asyncio.TaskGroup() as group:
        group.create_task(child)


async def waited_for(child):
    await asyncio.wait_for(child, 1000)


async def in_asyncio_wait(child):
    await asyncio.wait([asyncio.ensure_future(child)])


async def as_grandchild(child):
    await left_behind(bare(child))


async def deep_in_task_groups(child):
    await in_task_group(in_task_group(waited_for(in_task_group(child))))


async def from_a_callback(child):
    asyncio.get_running_loop().call_later(0.5, start, child)


async def straight_from_the_loop(child):
    asyncio.get_running_loop().call_soon(asyncio.create_task, child)


async def below_an_anyio_task(child):
    async with anyio.create_task_group() as group:
        group.start_soon(bare, child)


WAYS = [
    *(bare, left_behind, gathered, in_task_group, waited_for, in_asyncio_wait, as_grandchild),
    *(deep_in_task_groups, from_a_callback, straight_from_the_loop, below_an_anyio_task),
]


@pytest.mark.parametrize("way", WAYS)
async def test_a_child_cleans_up_and_saves_before_the_release(candidate, diary, way):
    async def child(term):
        try:
            await forever()
        finally:
            await asyncio.sleep(0.5)
            await term.save("cursor", asyncio.current_task().cancelling())

    a, b = candidate("a"), candidate("b")
    a.job(lambda term: way(child(term)))
    async with a.running(), b.running():
        await asyncio.sleep(1)
        await a.resign()
        async with b.lead() as term:
            diary(await term.load("cursor"))
    assert diary.at == {1: 1.5}  # It had exactly one cancel.


@pytest.mark.parametrize("way", WAYS)
async def test_a_loss_cancels_a_child_once_and_without_waiting_for_its_parent(
    fake, candidate, diary, way
):
    async def job(term):
        try:
            await way(diary.job("child", cleanup=1)(term))
        finally:
            await asyncio.sleep(3 if term.reason else 0)

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
        fake.hand_over("work")
        await asyncio.sleep(5)
    assert 1 <= diary.at["child is cancelled"].expected < 1.011
    assert 2 <= diary.at["child ends"].expected < 2.011


async def test_a_cleanup_can_still_use_the_tasks_that_its_job_started(candidate, diary):
    async def job(term):
        start(diary.job("writer")(term))
        await diary.job("job", cleanup=2)(term)

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
    assert (diary.at["job is cancelled"], diary.at["writer is cancelled"]) == (1, 3)


async def test_tasks_that_a_cleanup_starts_after_a_loss_may_finish(fake, candidate, diary):
    async def job(term):
        try:
            await forever()
        finally:
            await asyncio.gather(asyncio.sleep(1), asyncio.sleep(2))
            diary("flushed")

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
        fake.hand_over("work")
        await asyncio.sleep(5)
    assert diary.at == {"flushed": 3}


async def test_a_child_that_is_inside_its_own_timeout_at_the_stop_is_still_cancelled(
    candidate, diary
):
    async def child(term):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await diary.job("step", cleanup=1)(term)
        await diary.job("child")(term)

    async with candidate("a", on_started_leading=lambda term: left_behind(child(term))).running():
        await asyncio.sleep(1)
    assert diary.at["step ends"] == 1.5
    assert diary.at["child is cancelled"].expected < 1.61


@pytest.mark.parametrize("is_scheduled", [False, True])
async def test_a_child_that_once_caught_a_task_groups_failure_is_cancelled_promptly(
    candidate, diary, is_scheduled
):
    async def reconnecting(term):
        with contextlib.suppress(ExceptionGroup):
            await in_task_group(fail_after(0.5))
        await diary.job("child")(term)

    async def leave_it_running(run):
        start(reconnecting(run.term))

    a = candidate("a")
    if is_scheduled:
        a.schedule(every=60)(leave_it_running)
    else:
        a.job(lambda term: bare(reconnecting(term)))
    async with a.running():
        await asyncio.sleep(60)
    assert diary.at["child is cancelled"].expected < 60.11


@pytest.mark.parametrize("way", [lambda child: child, waited_for, gathered, in_task_group])
async def test_a_child_that_its_job_cancelled_before_the_stop_may_finish_its_cleanup(
    candidate, diary, way
):
    async def job(term):
        child = start(way(diary.job("child", cleanup=3)(term)))
        await asyncio.sleep(0.5)
        child.cancel()

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
    assert diary.at["child ends"] == 3.5


async def test_a_child_that_swallows_its_cancel_is_stopped_before_another_leads(
    fake, candidate, diary
):
    async def stubborn(term):
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await diary.job("child")(term)

    a = candidate("a", on_started_leading=lambda term: in_task_group(stubborn(term)))
    async with a.running(), candidate("b", on_started_leading=diary.job("b")).running():
        await asyncio.sleep(1)
        fake.cut_off(a)
        await asyncio.sleep(20)
    assert diary.index("child ends") < diary.index("b starts")


async def test_after_a_freeze_no_child_waits_for_its_parent(candidate, suspend):
    async def busy(term):
        while True:
            late.append(not term.valid)
            await asyncio.sleep(0.001)

    async def job(term):
        start(busy(term))
        try:
            await forever()
        finally:
            await asyncio.sleep(1)

    late = []
    async with candidate("a", on_started_leading=job).running() as a:
        await asyncio.sleep(0.1)
        suspend(20)
        await a.resign()
    assert sum(late) <= 1


async def shielding_a_coroutine(child):
    await asyncio.shield(child)


async def shielding_a_task(child):
    await asyncio.shield(start(child))


async def shielding_a_gather(child):
    await asyncio.shield(asyncio.gather(child, asyncio.sleep(0)))


async def shielding_a_wait(child):
    await asyncio.shield(asyncio.wait([start(child)]))


@pytest.mark.parametrize(
    "way", [shielding_a_coroutine, shielding_a_task, shielding_a_gather, shielding_a_wait]
)
@pytest.mark.parametrize(
    ("end", "takes", "outcome"),
    [("stop", 4, {"done": 4}), ("stop", 100, {"cut": 8}), ("loss", 4, {"cut": 1})],
    ids=["is waited for", "only within the grace", "not after a loss"],
)
async def test_a_shielded_task_may_finish_after_a_voluntary_stop_but_not_after_a_loss(
    fake, candidate, diary, way, end, takes, outcome
):
    async def commit():
        try:
            await asyncio.sleep(takes)
            diary("done")
        except asyncio.CancelledError:
            diary("cut")

    a = candidate("a", shutdown_grace=7, on_started_leading=lambda term: way(commit()))
    async with a.running():
        await asyncio.sleep(1)
        if end == "loss":
            fake.hand_over("work")
            await asyncio.sleep(1)
    assert diary.at == outcome


async def test_a_task_with_an_empty_context_outlives_the_term_with_all_that_it_starts(
    candidate, diary
):
    async def job(term):
        start(bare(diary.job("inner")(term)), context=contextvars.Context())

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
    await asyncio.sleep(1)
    assert diary == ["inner starts"]


async def test_a_task_of_other_code_is_left_alone(candidate, diary):
    async with candidate("a", on_started_leading=diary.job("job")).running():
        await asyncio.sleep(1)
        start(diary.job("outside")(None))
    await asyncio.sleep(1)
    assert "outside is cancelled" not in diary


class Copies:
    """Work in which one child of `gather` fails. It counts how many of its siblings run at once."""

    def __init__(self):
        self.now = self.most = self.starts = 0

    async def sibling(self):
        self.now, self.starts = self.now + 1, self.starts + 1
        self.most = max(self.most, self.now)
        try:
            await forever()
        finally:
            await asyncio.sleep(3)
            self.now -= 1

    async def work(self, *_):
        await asyncio.gather(self.sibling(), fail_after(1))


class Hub:
    name = "hub"

    async def announce(self, member, elected): ...


@pytest.mark.parametrize("kind", ["job", "schedule", "shard", "lead()", "upstream", "use()"])
async def test_a_retry_starts_only_once_all_that_the_failed_try_started_has_ended(
    fake, candidate, kind
):
    async def retry(block):
        while True:
            with contextlib.suppress(KeyError):
                async with block():
                    await copies.work()

    copies, a, shards = Copies(), candidate("a"), Shards("shards", 1, backend=fake)
    selector = UpstreamSelector([Hub()], member="m")
    if kind == "job":
        a.job(copies.work, on_error="restart")
    elif kind == "schedule":
        a.schedule(every=1)(copies.work)
    elif kind in ("shard", "upstream"):
        (shards if kind == "shard" else selector).job(copies.work)
    async with a.running(), shards.running(), selector:
        if block := {"lead()": a.lead, "use()": selector.use}.get(kind):
            start(retry(block)).add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.sleep(20)
    assert copies.starts >= 3
    assert (copies.most, copies.now) == (1, 0)


async def test_a_retry_of_a_block_that_timed_out_waits_for_what_that_started(candidate):
    copies = Copies()
    async with candidate("a").running() as a:
        for _ in range(3):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(4), a.lead():
                    await bare(copies.sibling())
    assert (copies.starts, copies.most) == (3, 1)


async def test_a_failed_jobs_child_that_will_not_stop_is_logged_and_cancelled_again(
    candidate, diary, caplog
):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await asyncio.sleep(1000)  # the stuck line

    async def job(term):
        diary(f"try {len(diary)}")
        if len(diary) == 1:
            await asyncio.gather(stubborn(), fail_after(1))

    a = candidate("a", shutdown_grace=5)
    a.job(job, on_error="restart")
    async with a.running():
        await asyncio.sleep(10)
    assert diary.at == {"try 0": 0, "try 1": 6}
    assert "# the stuck line" in caplog.text


async def test_what_a_run_leaves_behind_outlasts_a_later_failure_but_not_the_term(candidate, diary):
    a = candidate("a")

    @a.schedule(every=1)
    async def run(run):
        if diary:
            raise KeyError
        start(diary.job("child")(None))

    async with a.running():
        await asyncio.sleep(10)
    assert diary.at["child is cancelled"] == 10


async def test_leaving_leader_cancels_the_tasks_left_running_and_names_them(fake, diary, caplog):
    async with leader("work", backend=fake):
        start(diary.job("child", cleanup=2)(None), name="poller")
        await start(asyncio.sleep(1), name="finished")
    diary("released")
    assert (diary.at["child ends"], diary.at["released"]) == (3, 3)
    (warning,) = caplog.messages
    assert "'poller'" in warning
    assert "finished" not in warning


@pytest.mark.parametrize("lost", ["outer", "inner"])
async def test_a_task_inside_two_terms_ends_with_either(fake, candidate, diary, lost):
    async def job(term):
        async with inner.lead():
            start(diary.job("child")(term))
        await forever()

    inner, outer = candidate("a", namespace="inner"), candidate("a", namespace="outer")
    outer.job(job)
    async with inner.running(), outer.running():
        await asyncio.sleep(1)
        fake.hand_over("work", namespace=lost)
        await asyncio.sleep(1)
    assert diary.at["child is cancelled"] == 1


async def test_a_shard_moves_only_after_the_tasks_of_its_job_have_ended(fake):
    async def poll(shard):
        assert shard not in polling
        polling.add(shard)
        try:
            await forever()
        finally:
            await asyncio.sleep(1)
            polling.remove(shard)

    def replica():
        shards = Shards("shards", 4, backend=fake, settle=0)
        shards.job(lambda shard, term: left_behind(poll(shard)))
        return shards

    polling = set()
    async with replica().running():
        await asyncio.sleep(1)
        async with replica().running() as second:
            await asyncio.sleep(5)
            assert (len(second.owned), len(polling)) == (2, 4)
    assert not polling


@pytest.mark.parametrize("strike", ["kill", "freeze"])
@pytest.mark.parametrize("way", [bare, gathered, in_task_group, as_grandchild])
async def test_the_fake_clusters_faults_affect_all_of_a_jobs_tasks(fake, candidate, strike, way):
    async def child():
        try:
            while True:
                await asyncio.sleep(1)
                steps.append("step")
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")

    steps = []
    async with candidate("a", on_started_leading=lambda term: way(child())).running() as a:
        await asyncio.sleep(1.5)
        getattr(fake, strike)(a)
        await asyncio.sleep(30)
        assert steps == ["step"]


async def test_a_child_can_resign_without_waiting_for_itself(fake, candidate):
    async def resign():
        await asyncio.sleep(1)
        await a.resign()

    a = candidate("a", on_started_leading=lambda term: left_behind(resign()))
    async with a.running():
        await asyncio.sleep(1.1)
        assert fake.holder("work") is None


async def test_a_block_that_is_lost_leaves_no_task_behind(fake, diary):
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake):
            asyncio.get_running_loop().call_later(1, fake.hand_over, "work")
            await bare(diary.job("child", cleanup=1)(None))
    assert diary.at["child ends"] == 2


async def test_the_hooks_are_in_place_only_while_an_election_runs(candidate):
    def hooks():
        (backend,) = anyio.abc.AsyncBackend.__subclasses__()
        return [loop.create_task, loop.run_in_executor, backend.run_sync_in_worker_thread]

    await anyio.sleep(0)
    loop = asyncio.get_running_loop()
    before = hooks()
    async with candidate("a").running():
        async with candidate("b").running():
            pass
        assert not set(before) & set(hooks())
    assert hooks() == before
