"""`aioleader schedule`, and what `aioleader state` shows of its effects."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

from aioleader import Election
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from tests.support.waiting import eventually

DECADE = 10 * 365 * 86400
LONG_AGO = datetime(2020, 3, 1, 1, 30, tzinfo=UTC)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def election(local_or_postgres, runs):
    election = Election("billing", lease_duration=60, retry_period=0.2, shutdown_grace=0)

    @election.schedule(every=DECADE, attempts=1)
    async def invoice(run):
        runs.append(run.due)
        if run.due == LONG_AGO:
            raise KeyError("a secret")
        await asyncio.sleep(DECADE)

    return election


def lines(result):
    assert result.status == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


async def is_recorded(replica, name):
    await eventually(lambda: replica.report().jobs[name].state == "waiting")


async def test_each_action_takes_effect_and_state_shows_the_pause_and_the_tries(
    run, election, runs
):
    async with election.running():
        await is_recorded(election, "invoice")
        assert lines(await run("schedule", "pause", "billing", "invoice")) == [
            "Paused the schedule 'invoice' of billing."
        ]
        assert (
            "nothing was cancelled"
            in (await run("schedule", "cancel", "billing", "invoice")).stdout
        )
        for due in (["--due", " 2020-03-01 02:30+01:00\r"], []):
            lines(await run("schedule", "trigger", "billing", "invoice", *due))
        await eventually(lambda: len(runs) == 2)
        _, schedule, _, _, running, last, failure = lines(await run("state", "billing"))
        assert ("paused since 20" in schedule, runs[0]) == (True, LONG_AGO)
        assert running.startswith("invoice running 20")
        assert last.startswith("invoice last 2020-03-01T01:30:00+00:00 (triggered) 20")
        assert failure.endswith(f"s failed (KeyError) {election.identity}")
        for action in ("cancel", "resume"):
            lines(await run("schedule", action, "billing", "invoice"))
        await is_recorded(election, "invoice")
    result = await run("state", "billing", "-ojson")
    shown = json.loads(result.stdout)["schedules"]["invoice"]
    assert (shown["paused"], shown["lastOutcome"], shown["running"]) == (False, "cancelled", None)
    assert "secret" not in result.stdout


async def test_with_no_leader_a_request_stands_until_it_is_cleared(run, election, runs):
    async with election.running():
        await is_recorded(election, "invoice")
    result = await run("schedule", "trigger", "billing", "invoice", "--timeout", "1s")
    assert (result.status, "It is still queued" in result.stderr) == (1, True)
    assert lines(await run("state", "billing"))[-1].startswith("invoice trigger 20")
    lines(await run("state", "billing", "--clear", "requests"))
    async with election.running():
        await election.schedules["invoice"].pause()
    assert runs == []


async def test_removing_a_record_does_not_repeat_a_request_that_was_left_in_the_queue(
    run, election, runs
):
    async with election.running():
        await is_recorded(election, "invoice")
    await run("schedule", "trigger", "billing", "invoice", f"--due={LONG_AGO}", "--timeout=1s")
    async with election.running():
        await eventually(lambda: election.report().jobs["invoice"].last_outcome)
    lines(await run("state", "billing", "--remove-schedule", "invoice"))
    async with election.running():
        await election.schedules["invoice"].pause()
    assert runs == [LONG_AGO]


async def test_wrong_arguments_are_refused_with_the_remedy(run, election, runs):
    async with election.running():
        await is_recorded(election, "invoice")
        for arguments, remedy in [
            ("trigger billing invoices", "no schedule 'invoices': its schedules are 'invoice'"),
            ("trigger biling invoice", "there is no Lease 'biling'"),
            ("trigger billing invoice --due 2020-03-01", "has no time zone"),
            ("trigger billing invoice --due 2999-03-01T00:00Z", "is in the future"),
            ("trigger billing invoice --due yesterday", "write it like 2026-03-01T02:30+01:00"),
            ("pause billing invoice --due 2020-03-01T00:00Z", "only for trigger"),
            ("cancel billing invoice --shard 0", "billing is an election"),
            ("pause billing invoice --key acme", "A pause is for all shards and keys"),
            ("stop billing invoice", "'trigger', 'pause', 'resume', 'cancel'"),
        ]:
            result = await run("schedule", *arguments.split())
            assert (result.status > 0, remedy in result.stderr) == (True, True), result.stderr
    assert runs == []


async def test_the_schedules_of_shards_are_operated_under_the_printed_role(run, account, runs):
    kubeconfig = (await asyncio.to_thread(account, "mail", "--shards"))()
    backend, where = KubernetesBackend(kubeconfig=kubeconfig), ["--kubeconfig", kubeconfig]
    shards = Shards("mail", 2, backend=backend, lease_duration=60)

    @shards.schedule(every=DECADE)
    async def sync(shard, run):
        runs.append(shard)
        await asyncio.sleep(DECADE)

    async def has_record(shard):
        return "sync" in (await run("state", "mail", "--shard", shard, *where)).stdout

    async with shards.running():
        await is_recorded(shards, "sync")
        while not await has_record(1):
            await asyncio.sleep(0.05)
        for arguments in ("pause mail sync", "trigger mail sync --shard 1"):
            lines(await run("schedule", *arguments.split(), *where))
        await eventually(lambda: runs == [1])
        assert shards.report().jobs["sync"].paused
        assert lines(await run("state", "mail", *where))[-2] == "SCHEDULE PAUSED SINCE"
        assert "paused since" in (await run("state", "mail", "--shard", 1, *where)).stdout
        assert "requests" not in (await run("status", *where)).stdout
        lines(await run("schedule", "cancel", "mail", "sync", "--shard", 1, *where))
        await eventually(lambda: shards.report().jobs["sync"].last_outcome == "cancelled")
        for arguments, remedy in [
            ("trigger mail sync", "with --key KEY or --shard NUMBER"),
            ("trigger mail sync --shard 2", "shards in use is 2"),
            ("trigger mail sync --key acme", "the key 'acme' has no schedules"),
            ("pause mail snyc", "its schedules are 'sync'"),
            ("pause mail.shards sync", "a Lease of the shards mail"),
        ]:
            assert remedy in (await run("schedule", *arguments.split(), *where)).stderr
