"""Replies that no healthy API server gives, from a gateway in front of a real one."""

import asyncio
import time

import pytest

from aioleader._kube.replies import SIZE_LIMIT
from tests.support.front import RESET, reply
from tests.support.ports import HOST
from tests.support.probes import follows, leads, logged, renews
from tests.support.replicas import LEASE
from tests.support.waiting import eventually

BAD_REPLIES = {
    "HTML 502": (reply(502, "<html><h1>Bad Gateway</h1></html>", "text/html"), "answered 502"),
    "empty 503": (reply(503), "answered 503"),
    "plain 429": (reply(429, "Too many requests", "text/plain"), "answered 429"),
    "cut-off 200": (reply(200, '{"kind": "Lea', length=900), "cannot reach"),
    "HTML 200": (reply(200, "<html>Sign in</html>", "text/html"), "not JSON"),
    "200 of another kind": (reply(200, {"kind": "Status"}), "not a Lease"),
    "reset": (RESET, "cannot reach"),
    "not HTTP": (b"SSH-2.0-OpenSSH\r\n\r\n", "cannot reach"),
    "a proxy's 404": (reply(404, "404 page not found", "text/plain"), "answered 404"),
    "too large": (reply(200, " " * (SIZE_LIMIT + 1)), "more than 4 MiB"),
}


def event(kind, subject):
    return reply(200, {"type": kind, "object": subject})


def forbidden():
    return reply(403, {"kind": "Status", "reason": "Forbidden", "message": "not ready"})


@pytest.mark.parametrize("kind", BAD_REPLIES)
async def test_a_bad_reply_is_reported_and_retried_with_back_off(front, candidate, caplog, kind):
    answer, complaint = BAD_REPLIES[kind]
    async with candidate(front.backend()).running() as election:
        term = await leads(election)
        front.answers = dict.fromkeys(["GET", "PUT"], answer)
        await eventually(lambda: len(front.scripted("GET", "PUT")) >= 10)
        report = election.report()
        front.answers = {}
        await renews(term)
        await eventually(lambda: election.report().error is None)

    assert complaint in str(report.error)
    assert report.healthy
    assert not logged(caplog, "unexpected")
    tries = front.scripted("GET", "PUT")
    # aiohttp itself may repeat a reset request, so these span four pauses at the least: 0.33 s.
    assert tries[9].time - tries[0].time > 0.25


async def test_a_proxys_404_does_not_pass_for_a_deleted_lease(front, candidate, cluster, namespace):
    cluster.create_lease(namespace, LEASE, {"holderIdentity": "other", "leaseDurationSeconds": 90})
    front.answers = dict.fromkeys(["GET", "WATCH"], BAD_REPLIES["a proxy's 404"][0])
    async with candidate(front.backend()).running() as election:
        await eventually(lambda: len(front.scripted("GET")) >= 3)
        front.answers = {}
        await follows(election, "other")
    assert not [call for call in front.calls if call.verb == "PUT"]


@pytest.mark.parametrize("status", [302, 307])
async def test_no_redirect_is_followed(front, candidate, status):
    visits = []

    def visited(reader, writer):
        visits.append(writer)
        writer.close()

    async with await asyncio.start_server(visited, HOST, 0) as other:
        where = f"{HOST}:{other.sockets[0].getsockname()[1]}/there"
        redirect = reply(status, headers=[f"Location: http://me:s3cret@{where}?token=s3cret"])
        front.answers = dict.fromkeys(["PUT", "WATCH"], redirect)
        async with candidate(front.backend()).running() as election:
            error = await eventually(lambda: election.report().error)
            await eventually(lambda: len(front.scripted("WATCH")) >= 2)
            assert not election.is_leader
            front.answers = {}
    assert f"a redirect to '{where}'" in str(error)
    assert "s3cret" not in str(error)
    assert error.refused
    assert not visits


async def test_retry_after_is_obeyed(front, candidate):
    front.answers["GET"] = reply(429, "Too many requests", "text/plain", headers=["Retry-After: 1"])
    async with candidate(front.backend(), retry_period=10).running():
        await eventually(lambda: len(front.scripted("GET")) >= 2)
    first, second, *_ = front.scripted("GET")
    assert second.time - first.time >= 1


BAD_WATCHES = {
    "410": event("ERROR", {"code": 410, "reason": "Expired"}),
    "plain 429": BAD_REPLIES["plain 429"][0],
    "ends at once": reply(200),
    "not JSON": reply(200, "<html>\n"),
    "not a Lease": event("MODIFIED", {"metadata": {"name": LEASE}}),
    "odd metadata": event("MODIFIED", {"metadata": {"name": [LEASE]}}),
    "bookmark": event(
        "BOOKMARK", {"metadata": {"name": LEASE, "uid": "", "resourceVersion": "9" * 9}, "spec": {}}
    ),
}


@pytest.mark.parametrize("kind", BAD_WATCHES)
async def test_a_bad_watch_is_reopened_with_back_off_and_frees_nothing(
    front, account, candidate, caplog, kind
):
    leader, follower = candidate(account.backend(), identity="a"), candidate(front.backend())
    async with leader.running():
        await leads(leader)
        async with follower.running():
            await follows(follower, "a")
            front.answers["WATCH"] = BAD_WATCHES[kind]
            front.end_watches()
            await eventually(lambda: len(front.scripted("WATCH")) >= 4)
            assert follower.report().holder == "a"
            assert not [call for call in front.calls if call.verb == "PUT"]

            front.answers = {}
            await leader.resign()
            await leads(follower)
    tries = front.scripted("WATCH")
    assert tries[3].time - tries[0].time > 0.15
    assert not logged(caplog, "unexpected")


async def test_a_follower_with_only_410s_takes_over_once_the_holder_has_gone_silent(
    front, candidate, cluster, namespace
):
    cluster.create_lease(namespace, LEASE, {"holderIdentity": "dead", "leaseDurationSeconds": 2})
    front.answers["WATCH"] = BAD_WATCHES["410"]
    began = time.monotonic()
    async with candidate(front.backend()).running() as election:
        await leads(election)
        assert time.monotonic() - began >= 2


async def test_a_watch_line_over_the_limit_is_refused(front, candidate, cluster, namespace, caplog):
    caplog.set_level("DEBUG", "aioleader")
    async with candidate(front.backend()).running() as election:
        term = await leads(election)
        lease = cluster.lease(namespace, LEASE)
        # Were it read, this would end the term.
        lease["metadata"]["resourceVersion"] = "9" * 9
        lease["spec"]["holderIdentity"] = "x" * SIZE_LIMIT
        front.answers["WATCH"] = event("MODIFIED", lease)
        front.end_watches()
        await eventually(lambda: logged(caplog, "more than 4 MiB") or not term.valid)
        await renews(term)


async def test_a_watch_comes_back_after_a_brief_403_from_a_starting_server(
    front, candidate, caplog
):
    def watches():
        return [call for call in front.calls if call.verb == "WATCH" and not call.scripted]

    async with candidate(front.backend()).running() as election:
        await renews(await leads(election))
        before = await eventually(watches)
        front.answers["WATCH"] = forbidden()
        front.end_watches()
        await eventually(lambda: front.scripted("WATCH"))
        front.answers = {}
        await eventually(lambda: len(watches()) > len(before))
    assert not logged(caplog, "no right to watch")
