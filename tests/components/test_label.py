import asyncio

import pytest

from aioleader import BackendError, Election
from aioleader.labels import LeaderLabel
from tests.components.labelled import LEASE, hold, on_pods, replica, story
from tests.components.virtual import PODS, Link, now

pytestmark = pytest.mark.looptime


@pytest.fixture(autouse=True)
def pods(server):
    for name in ("a", "b", "c"):
        server.set_label(name, None)


async def test_stale_labels_are_removed_ten_at_a_time_before_the_new_one_is_set(server, link):
    for number in range(25):
        server.set_label(f"old-{number}", "true")
    link.fault = on_pods(1.0)
    async with replica(link, "a"):
        await asyncio.sleep(5)
        assert server.labelled() == {"a"}
        assert link.most_in_flight == 10
        assert link.times("PATCH", "pods") == [0] * 10 + [1] * 10 + [2] * 5 + [3]


async def test_a_refused_patch_is_retried_with_back_off_and_delays_no_other_pod(server, link):
    server.set_label("b", "true")
    link.fault = on_pods(500, "b")
    async with replica(link, "a"):
        await asyncio.sleep(20)
        assert link.times("PATCH", "pods")[:8] == [0, 0.1, 0.3, 0.7, 1.5, 3.1, 6.3, 11.3]
        server.set_label("c", "true")
        await asyncio.sleep(0.01)
        assert server.labelled() == {"b"}
        link.fault = on_pods(None)
        await asyncio.sleep(6)
        assert server.labelled() == {"a"}


async def test_a_pod_that_vanished_unseen_is_no_error(server, link, caplog):
    server.set_label("b", "true")
    link.deaf, link.fault = {"pods"}, on_pods(1.0)
    async with replica(link, "a"):
        server.delete(f"{PODS}/b")
        await asyncio.sleep(3)
        assert server.labelled() == {"a"}
    assert not caplog.records


async def test_a_conflict_replaces_a_watch_that_has_gone_silent(server, link):
    link.deaf, link.fault = {"pods"}, on_pods(1.0)
    async with replica(link, "a"):
        server.set_label("a", None)
        await asyncio.sleep(0.1)
        link.deaf = set()
        await asyncio.sleep(10)
        assert server.labelled() == {"a"}


async def test_a_controller_that_undoes_each_patch_causes_no_tight_loop(server, link):
    def undo(kind, path, subject):
        if "b" not in server.labelled():
            server.set_label("b", "true")

    rival = asyncio.create_task(server.follow(0, undo))
    async with replica(link, "a"):
        await asyncio.sleep(60)
    rival.cancel()
    assert 10 < len(link.times("PATCH", "pods")) < 25


async def test_a_watch_that_ends_resumes_without_a_list(server, link):
    async with replica(link, "a"):
        lists, patches = link.lists, link.times("PATCH", "pods")
        await asyncio.sleep(700)
        assert (link.lists, link.times("PATCH", "pods")) == (lists, patches)
        server.set_label("b", "true")
        await asyncio.sleep(1)
        assert server.labelled() == {"a"}


async def resign_and_leave_at_once(election):
    task = asyncio.create_task(election.resign())
    await asyncio.sleep(0.1)
    return task


@pytest.mark.parametrize(
    "step_down", [lambda election: asyncio.sleep(0), Election.resign, resign_and_leave_at_once]
)
async def test_the_label_is_removed_before_the_release_though_three_tries_fail(
    server, link, step_down
):
    async with replica(link, "a") as election:
        since, faults = len(server.events), [500, 429, 404]
        link.fault = lambda call: faults.pop() if faults and call.resource == "pods" else None
        await step_down(election)
    assert story(server, since) == ["-a", "release"]


async def test_a_label_that_spans_several_runs_of_its_election_is_removed_before_each_release(
    server, link
):
    election, since = Election("web", backend=link), len(server.events)
    link.fault = on_pods(0.5)
    async with LeaderLabel(election, selector="app=web", pod="a"):
        for _ in range(2):
            async with election.running():
                await asyncio.sleep(1)
    assert story(server, since) == ["+a", "-a", "release"] * 2


async def test_leaving_the_label_block_removes_the_label_and_keeps_the_term(server, link):
    election = Election("web", backend=link)
    async with election.running():
        async with LeaderLabel(election, selector="app=web", pod="a"):
            await asyncio.sleep(1)
            assert server.labelled() == {"a"}
        assert (server.labelled(), election.is_leader) == (set(), True)


async def test_a_label_removal_that_hangs_delays_the_release_by_3_s_and_is_retried_later(
    server, link
):
    async with replica(link, "a") as election:
        link.fault, began = on_pods(1000.0), now()
        await election.resign()
        assert now() - began == pytest.approx(3, abs=0.01)
        assert server.labelled() == {"a"}
        link.fault = on_pods(None)
        await asyncio.sleep(6)
        assert (server.labelled(), election.is_leader) == (set(), False)


@pytest.mark.parametrize("resigns", [False, True])
async def test_a_cut_off_leader_does_not_overrun_and_clears_its_label_when_it_is_back(
    server, link, caplog, resigns
):
    timing = {"lease_duration": 3, "renew_deadline": 2, "retry_period": 1}
    async with replica(link, "a", **timing) as election:
        link.deaf, link.fault = {"leases", "pods"}, lambda call: 1000.0
        await asyncio.sleep(1.9)
        if resigns:
            await election.resign()
        await asyncio.sleep(30)
        assert "overrun" not in caplog.text
        assert all(time < 2 for time in link.times("PATCH", "pods"))
        assert server.labelled() == {"a"}
        hold(server, "elsewhere")
        link.deaf, link.fault = set(), lambda call: None
        await asyncio.sleep(10)
        assert server.labelled() == set()


async def test_no_pod_is_patched_after_the_term_though_patches_were_waiting(server, link):
    for number in range(50):
        server.set_label(f"old-{number}", "true")
    link.fault = on_pods(1.0)
    async with replica(link, "a"):
        await asyncio.sleep(1.5)
        hold(server, "elsewhere")
        await asyncio.sleep(30)
        assert link.times("PATCH", "pods") == [0] * 10 + [1] * 10


async def test_no_pod_is_patched_by_a_leader_that_wakes_after_its_deadline(
    server, link, monkeypatch
):
    async with replica(link, "a"):
        patches = link.times("PATCH", "pods")
        link.fault = lambda call: 1000.0
        monkeypatch.setattr("aioleader._runtime.clock._time_suspended", lambda: 1e6)
        server.set_label("b", "true")
        await asyncio.sleep(1)
        assert link.times("PATCH", "pods") == patches


async def test_a_label_that_lands_after_demotion_is_removed(server, link):
    async with replica(link, "a"):
        hold(server, "elsewhere")
        await asyncio.sleep(5)
        assert server.labelled() == set()
        server.set_label("a", "true")
        await asyncio.sleep(1)
        assert server.labelled() == set()


async def test_a_follower_worker_that_has_not_heard_of_the_winner_leaves_its_label(server, link):
    hold(server, "elsewhere")
    follower = Link(server)
    async with replica(follower, "a", identity="one") as election:
        follower.deaf = {"leases"}
        server.store(LEASE, {}, spec={"holderIdentity": "", "leaseDurationSeconds": 1})
        async with replica(link, "a", identity="two"):
            await asyncio.sleep(1)
            assert election.report().holder == "elsewhere"
            assert server.labelled() == {"a"}
            assert follower.times("PATCH", "pods") == []


async def test_a_label_stays_while_the_holder_is_named_after_the_pod(server, link):
    hold(server, "a_1f2e")
    server.set_label("a", "true")
    server.set_label("b", "true")
    async with replica(link, "a"):
        await asyncio.sleep(5)
        assert server.labelled() == {"a", "b"}
        hold(server, "ab_1f2e")
        await asyncio.sleep(1)
        assert server.labelled() == {"b"}


async def test_a_leader_without_a_matching_pod_says_so_and_labels_the_pod_once_it_comes(
    server, link, caplog
):
    async with replica(link, "late"):
        assert "no pod default/late matches 'app=web'" in caplog.text
        server.set_label("late", None)
        await asyncio.sleep(0.01)
        assert server.labelled() == {"late"}


async def test_a_slow_patch_does_not_label_a_pod_that_has_begun_to_terminate(server, link):
    link.fault = on_pods(1.0)
    async with replica(link, "a"):
        since, pod = len(server.events), server.objects[f"{PODS}/a"]["metadata"]
        server.store(f"{PODS}/a", pod | {"deletionTimestamp": "2030-01-01T00:00:00Z"})
        await asyncio.sleep(5)
        assert "+a" not in story(server, since)
        assert link.times("PATCH", "pods") == [0]


@pytest.mark.parametrize(
    ("holder", "warning"),
    [(None, "no pod default/a matches 'app=web'"), ("elsewhere", "there is no pod default/a")],
)
async def test_a_missing_pod_is_warned_of_each_time_it_goes(server, link, caplog, holder, warning):
    if holder:
        hold(server, holder)
    async with replica(link, "a"):
        for times in (1, 2):
            server.delete(f"{PODS}/a")
            server.set_label("b", None)
            await asyncio.sleep(30)
            assert caplog.text.count(warning) == times
            server.set_label("a", None)
            await asyncio.sleep(1)


async def test_an_election_that_is_not_running_is_warned_of_each_time(link, caplog):
    election = Election("web", backend=link)
    async with LeaderLabel(election, selector="app=web", pod="a"):
        await asyncio.sleep(3)
        assert not caplog.records
        for times in (1, 2):
            await asyncio.sleep(30)
            async with election.running():
                await asyncio.sleep(30)
            assert caplog.text.count("web: the election is not running") == times


async def test_a_label_that_is_undone_again_and_again_is_warned_of(server, link, caplog):
    def undo(kind, path, subject):
        if server.labelled():
            server.set_label("a", None)

    rival = asyncio.create_task(server.follow(0, undo))
    async with replica(link, "a"):
        await asyncio.sleep(60)
    rival.cancel()
    assert caplog.text.count("on pod a is still wrong after several patches") == 1


async def test_a_refusal_is_warned_of_though_a_conflict_and_an_outage_came_first(link, caplog):
    faults = [409, 500]
    link.fault = lambda call: (
        (call.resource == "pods" and (faults.pop(0) if faults else 403)) or None
    )
    async with replica(link, "a"):
        await asyncio.sleep(60)
        assert [caplog.text.count(f"answered {status}") for status in (500, 403)] == [1, 1]


async def test_a_watch_that_fails_after_an_expired_version_is_warned_of(link, caplog):
    statuses = [410, 403]

    async def refuse(path, *args, **options):
        if path == PODS and statuses:
            raise BackendError(f"status {statuses[0]}", status=statuses.pop(0))
        await Link.stream(link, path, *args, **options)

    hold(link.server, "elsewhere")
    link.stream = refuse
    async with replica(link, "a"):
        await asyncio.sleep(10)
    assert caplog.messages[1:] == [
        "cannot watch which pods have the label 'leader': status 403"
    ]  # The first is about the long wait.


async def test_correcting_a_label_continues_after_an_unexpected_error(server, link, caplog):
    link.fault = lambda call: 1 / 0 if call.resource == "pods" and call.time < 1 else None
    async with replica(link, "a"):
        await asyncio.sleep(5)
        assert server.labelled() == {"a"}
    assert "ZeroDivisionError" in caplog.text


async def test_labelling_continues_after_an_unexpected_error_while_stepping_down(
    server, link, caplog
):
    async with replica(link, "a") as election:
        await asyncio.sleep(1)
        link.fault = lambda call: 1 / 0 if call.resource == "pods" else None
        await election.resign()
        link.fault = on_pods(None)
        server.set_label("b", "true")
        await asyncio.sleep(60)
        assert server.labelled() == {"a"}
    assert "ZeroDivisionError" in caplog.text


async def test_a_stray_label_behind_a_silently_dead_watch_goes_within_a_minute(server, link):
    async with replica(link, "a"):
        await asyncio.sleep(1)
        link.deaf = {"pods"}
        server.set_label("b", "true")
        await asyncio.sleep(1)
        link.deaf = set()  # The event is lost for the open watch, and a new one works.
        assert server.labelled() == {"a", "b"}
        await asyncio.sleep(59)
        assert server.labelled() == {"a"}
