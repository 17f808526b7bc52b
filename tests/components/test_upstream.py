import asyncio
import collections
import contextlib
import contextvars
import pickle

import attrs
import pytest

from aioleader import BackendError
from aioleader.upstream import ClusterUpstream, UpstreamLost, UpstreamSelector, UpstreamState
from tests.components.virtual import now

pytestmark = pytest.mark.looptime


@attrs.define(eq=False)
class Hub:
    name: str
    fault: object = None
    heard: list = attrs.Factory(list)

    async def announce(self, member, elected):
        self.heard.append((now(), member, elected))
        if self.fault:
            await self.fault()


async def refuse():
    raise ConnectionError("https://user:secret@hub refused")


async def hang():
    await asyncio.sleep(1e6)


async def hang_and_swallow():
    with contextlib.suppress(asyncio.CancelledError):
        await hang()


async def await_something_cancelled():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


@pytest.fixture
def hubs():
    return Hub("east"), Hub("west")


@pytest.fixture
def selector(hubs):
    return UpstreamSelector(hubs, member="edge")


async def elected(selector):
    async with asyncio.timeout(600), selector.use() as upstream:
        return upstream


def other(hubs, hub):
    return hubs[hub is hubs[0]]


async def test_every_upstream_gets_an_announcement_each_interval_with_the_latest_choice(
    hubs, selector
):
    async with selector:
        name = (await elected(selector)).name
        await asyncio.sleep(25)
    await asyncio.sleep(60)
    for hub in hubs:
        assert hub.heard == [(0, "edge", None), (10, "edge", name), (20, "edge", name)]
    assert selector.elected is None
    assert not any(state.connected for state in selector.states.values())


@pytest.mark.parametrize("fault", [hang, hang_and_swallow])
async def test_a_hung_upstream_times_out_and_delays_no_other(hubs, fault):
    east, west = hubs
    east.fault = fault
    async with UpstreamSelector(hubs, member="edge", interval=2, timeout=5) as selector:
        assert (await elected(selector), now()) == (west, 5)
        assert isinstance(selector.states["east"].last_error, TimeoutError)
        await asyncio.sleep(2)
    assert [time for time, *_ in west.heard] == [0, 2, 4, 6]
    assert ([time for time, *_ in east.heard], now()) == ([0, 5], 7)


async def test_each_connected_upstream_is_equally_likely_to_be_elected_whatever_its_speed():
    picks = collections.Counter()
    hubs = [Hub("a"), Hub("b", lambda: asyncio.sleep(1)), Hub("c"), Hub("down", refuse)]
    for _ in range(600):
        async with UpstreamSelector(hubs, member="edge") as selector:
            picks[(await elected(selector)).name] += 1
    assert picks.keys() == {"a", "b", "c"}
    assert all(125 < count < 275 for count in picks.values())  # 6.5 standard deviations.


@pytest.mark.parametrize("fault", [refuse, await_something_cancelled])
async def test_the_choice_moves_when_its_upstream_fails_and_stays_when_that_one_returns(
    hubs, selector, fault, caplog
):
    async with selector:
        first = await elected(selector)
        first.fault = fault
        with pytest.raises(UpstreamLost, match=first.name) as lost:
            async with selector.use():
                await hang()
        assert pickle.loads(pickle.dumps(lost.value)).name == first.name
        assert (selector.elected, now()) == (other(hubs, first), 10)
        first.fault = None
        await asyncio.sleep(500)
        assert selector.states[first.name].connected
        assert {name for time, _, name in first.heard if time > 10} == {other(hubs, first).name}
    assert f"upstream {first.name} failed" in caplog.text
    assert "secret" not in caplog.text


async def test_an_upstream_disconnects_only_after_failure_threshold_failures_in_a_row():
    hub = Hub("east", refuse)
    async with UpstreamSelector([hub], member="edge", failure_threshold=3) as selector:
        seen = []
        await asyncio.sleep(5)
        for fault in (None, refuse, refuse, None, refuse, refuse, refuse, None):
            seen.append((selector.states["east"].failures, selector.elected is hub))
            hub.fault = fault
            await asyncio.sleep(10)
    assert [failures for failures, _ in seen] == [1, 0, 1, 2, 0, 1, 2, 3]
    assert [chosen for _, chosen in seen] == [False, *[True] * 6, False]


async def test_with_no_upstream_connected_none_is_elected_and_work_waits(hubs, selector):
    east, west = hubs
    east.fault = west.fault = refuse
    async with selector:
        waiter = asyncio.create_task(elected(selector))
        await asyncio.sleep(95)
        assert (selector.elected, waiter.done()) == (None, False)
        west.fault = None
        assert (await waiter, now()) == (west, 100)


async def test_states_are_read_only_snapshots(selector):
    before = selector.states
    async with selector:
        await elected(selector)
        assert selector.states["east"].last_success
        assert before == {"east": UpstreamState(), "west": UpstreamState()}
    with pytest.raises(TypeError):
        before["east"] = None
    with pytest.raises(AttributeError):
        before["east"].connected = True


async def test_all_old_work_has_cleaned_up_before_any_new_work_starts(hubs, selector):
    story = []

    async def work(who, cleanup, upstream):
        story.append((now(), who, "starts", upstream))
        try:
            await hang()
        finally:
            await asyncio.sleep(cleanup)
            story.append((now(), who, "flushed", upstream))

    async def blocks():
        for _ in range(2):
            with contextlib.suppress(UpstreamLost):
                async with selector.use() as upstream:
                    await work("block", 1, upstream)

    selector.job(lambda upstream: work("job", 4, upstream))
    async with selector:
        user = asyncio.create_task(blocks())
        old = await elected(selector)
        old.fault, new = refuse, other(hubs, old)
        await asyncio.sleep(12)
        assert selector.elected is None
        await asyncio.sleep(8)
    assert sorted(story[2:]) == [
        (11, "block", "flushed", old),
        (14, "block", "starts", new),
        (14, "job", "flushed", old),
        (14, "job", "starts", new),
        (21, "block", "flushed", new),
        (24, "job", "flushed", new),
    ]
    await user


async def test_work_that_swallows_cancels_is_cancelled_again_after_the_grace(selector, caplog):
    cancels = []
    async with selector:
        with pytest.raises(UpstreamLost):
            async with selector.use() as upstream:
                upstream.fault = refuse
                for _ in range(3):
                    await hang_and_swallow()
                    cancels.append(now())
        assert cancels == [10, 15, 15.1]
        assert asyncio.current_task().cancelling() == 0
        assert "hang_and_swallow" in caplog.text
        await asyncio.sleep(1)


@pytest.mark.parametrize("fault", [refuse, await_something_cancelled])
async def test_a_job_that_raises_is_run_again_and_one_that_returns_is_done(selector, fault, caplog):
    runs = []
    async with selector:
        first = await elected(selector)

        @selector.job
        async def flaky(upstream):
            runs.append((now(), upstream))
            if len(runs) < 4:
                await fault()

        await asyncio.sleep(100)
    assert runs == [(0, first), (1, first), (3, first), (7, first)]
    assert caplog.text.count("flaky raised") == 3


async def test_a_blocks_own_error_and_an_outer_timeout_come_out_as_themselves(selector):
    async with selector:
        first = await elected(selector)
        with pytest.raises(ConnectionError):
            async with selector.use():
                await refuse()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1), selector.use():
                await hang()
        assert selector.elected is first


async def test_stopping_ends_the_wait_for_an_upstream():
    selector = UpstreamSelector([Hub("east", refuse)], member="edge")
    async with selector:
        waiter = asyncio.create_task(elected(selector))
        await asyncio.sleep(1)
    with pytest.raises(UpstreamLost, match="stopped before"):
        await waiter
    with pytest.raises(RuntimeError, match="not running"):
        await elected(selector)


async def test_a_cancelled_exit_still_waits_for_the_cleanup(selector):
    flushed = []

    @selector.job
    async def work(upstream):
        try:
            await hang()
        finally:
            await asyncio.sleep(3)
            flushed.append(now())

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(2), selector:
            await asyncio.sleep(1)
    assert (flushed, now()) == ([4], 4)


async def test_a_cluster_upstream_takes_a_new_connection_after_a_hung_announcement(link):
    async with UpstreamSelector([ClusterUpstream("east", link)], member="edge") as selector:
        await elected(selector)
        link.calls, link.fault = [], lambda call: 1000.0 if call.time == 10 else None
        await asyncio.sleep(35)
        assert selector.elected
    sent = [(call.time, call.method, call.fresh) for call in link.calls]
    assert sent == [(10, "PUT", False), (20, "GET", True), (20, "PUT", False), (30, "PUT", False)]


async def test_a_cluster_upstream_gives_up_on_endless_conflicts(link):
    link.fault = lambda call: 409 if call.method == "PUT" else None
    with pytest.raises(BackendError, match="give each member its own name"):
        await ClusterUpstream("east", link).announce("edge", None)


async def test_having_no_upstream_is_warned_of_each_time(hubs, selector, caplog):
    async with selector:
        await asyncio.sleep(5)
        for times in (1, 2):
            for fault in (refuse, None):
                hubs[0].fault = hubs[1].fault = fault
                await asyncio.sleep(60)
            assert caplog.text.count("edge: no upstream is connected") == times


async def test_each_new_cause_of_failure_is_named(hubs, selector, caplog):
    async with selector:
        for hubs[0].fault in (refuse, hang):
            await asyncio.sleep(65)
    assert caplog.messages == [
        "an announcement to upstream east failed, and it is not connected: ConnectionError",
        "an announcement to upstream east failed, and it is not connected: "
        "the announcement took more than 10 s",
    ]


async def test_a_custom_upstream_gets_the_callers_context_variables_and_our_requests_do_not(link):
    trace, seen = contextvars.ContextVar("trace", default=None), set()

    async def note():
        seen.add(("custom", trace.get()))

    link.fault = lambda call: seen.add(("cluster", trace.get()))
    trace.set("entry")
    async with UpstreamSelector([Hub("east", note), ClusterUpstream("west", link)], member="edge"):
        await asyncio.sleep(25)
    assert seen == {("custom", "entry"), ("cluster", None)}
